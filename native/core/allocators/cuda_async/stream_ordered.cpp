#include "core/allocators/cuda_async/stream_ordered.hpp"

#include <algorithm>

namespace allocsim {
namespace {

constexpr Bytes kAddressSpace = Bytes{1} << 60;

}  // namespace

StreamOrderedPool::StreamOrderedPool(Upstream& upstream, const StreamOrderedSettings& settings)
    : ExactPool(upstream, settings.alignment),
      settings_(settings),
      base_(round_up(upstream.reserve(kAddressSpace + settings.step).value_or(1), settings.step)),
      top_(base_) {}

Address StreamOrderedPool::allocate(const Request& request) {
  if (usage_.requested + request.size <= settings_.live_limit) return ExactPool::allocate(request);
  ++counts_.ooms;
  return kOutOfMemory;
}

std::optional<Address> StreamOrderedPool::place(Bytes size, StreamId stream) {
  leave_top_page_to_its_owner(stream);
  const FreeRanges::Range range = find_range(size, stream);
  if (range.address + size > base_ + kAddressSpace) return std::nullopt;
  if (!claim_pages(count_users(range.address, size, 1), stream)) {
    count_users(range.address, size, -1);
    return std::nullopt;
  }
  if (range.size > 0) free_.take(range, size);
  top_ = std::max(top_, range.address + size);
  return range.address;
}

// Keeps a block from beginning in another stream's idle page, which would cost one page more.
void StreamOrderedPool::leave_top_page_to_its_owner(StreamId stream) {
  const auto last = free_.ending_at(top_);
  if (!last || last->owner == stream || last->owner == kAnyStream) return;
  if (users_.count(top_ / settings_.step) > 0) return;
  top_ = round_up(top_, settings_.step);
  free_.remove(*last);
  free_.add({last->address, top_ - last->address, last->owner});
}

// The free range for a block. One that is too small is the topmost, which the pool can extend.
FreeRanges::Range StreamOrderedPool::find_range(Bytes size, StreamId stream) const {
  if (const auto own = free_.best_fit(stream, size)) return *own;
  if (const auto common = free_.best_fit(kAnyStream, size)) return *common;
  const auto last = free_.ending_at(top_);
  if (last && (last->owner == stream || last->owner == kAnyStream)) return *last;
  return {top_, 0, stream};
}

bool StreamOrderedPool::claim_pages(Bytes amount, StreamId stream) {
  Bytes& own = idle_by_stream_[stream];
  const Bytes from_own = std::min(amount, own);
  const Bytes reused = std::min(amount, from_own + idle_for_all_);
  if (reused < amount) {
    if (!upstream_.map(base_, amount - reused)) return false;
    ++counts_.device_allocs;
  }
  own -= from_own;
  idle_for_all_ -= reused - from_own;
  usage_.releasable -= reused;
  usage_.reserved += amount - reused;
  return true;
}

void StreamOrderedPool::take_back(Address address, Bytes size, StreamId stream) {
  const Bytes vacated = count_users(address, size, -1);
  idle_by_stream_[stream] += vacated;
  usage_.releasable += vacated;
  free_.add_joined({address, size, stream}, [stream](const FreeRanges::Range& neighbour) {
    return neighbour.owner == stream || neighbour.owner == kAnyStream;
  });
}

Bytes StreamOrderedPool::count_users(Address address, Bytes size, std::int64_t change) {
  const auto is_sole_user = [&](Bytes page) {
    const std::int64_t before = users_[page];
    const std::int64_t after = users_[page] = before + change;
    if (after == 0) users_.erase(page);
    return before == 0 || after == 0;
  };
  const Bytes first = address / settings_.step;
  const Bytes last = (address + size - 1) / settings_.step;
  Bytes pages = last - first + 1;
  if (!is_sole_user(first)) --pages;
  if (last != first && !is_sole_user(last)) --pages;
  return pages * settings_.step;
}

void StreamOrderedPool::synchronize() {
  ExactPool::synchronize();
  for (auto range = free_.of_lowest_owner(); range && range->owner != kAnyStream;
       range = free_.of_lowest_owner()) {
    free_.remove(*range);
    free_.add_joined({range->address, range->size, kAnyStream}, [](const auto&) { return true; });
  }
  idle_by_stream_.clear();
  idle_for_all_ = usage_.releasable;
  trim_to(settings_.release_threshold);
}

void StreamOrderedPool::trim_to(Bytes kept) {
  const Bytes excess = usage_.reserved - std::min(usage_.reserved, kept);
  const Bytes released = std::min(idle_for_all_, round_down(excess, settings_.step));
  if (released == 0) return;
  upstream_.unmap(base_, released);
  ++counts_.device_frees;
  idle_for_all_ -= released;
  usage_.releasable -= released;
  usage_.reserved -= released;
  settle();
}

}  // namespace allocsim
