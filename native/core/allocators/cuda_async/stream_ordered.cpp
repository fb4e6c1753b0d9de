#include "core/allocators/cuda_async/stream_ordered.hpp"

#include <algorithm>

namespace allocsim {
namespace {

constexpr Bytes kAddressSpace = Bytes{1} << 60;

}  // namespace

StreamOrderedPool::StreamOrderedPool(Upstream& upstream, const StreamOrderedSettings& settings)
    : ExactPool(upstream, settings.alignment),
      settings_(settings),
      space_(round_up(upstream.reserve(kAddressSpace + settings.step).value_or(1), settings.step),
             round_down(kAddressSpace, settings.step), settings.step) {}

Address StreamOrderedPool::allocate(const Request& request) {
  if (usage_.requested + request.size <= settings_.live_limit) return ExactPool::allocate(request);
  ++counts_.ooms;
  return kOutOfMemory;
}

std::optional<Address> StreamOrderedPool::place(Bytes size, StreamId stream) {
  ++now_;
  auto address = find_room(size, stream);
  if (!address && wait_for_gpu()) address = find_room(size, stream);
  if (!address) return std::nullopt;
  space_.take(*address, size);
  usage_.releasable -= count_users(*address, size, 1);
  if (settings_.written_per_call != kUnlimited) {
    busy_until_ = std::max(busy_until_, now_) +
                  (static_cast<double>(size) / static_cast<double>(settings_.written_per_call));
  }
  return address;
}

std::optional<Address> StreamOrderedPool::find_room(Bytes size, StreamId stream) {
  if (const auto address = space_.find_mapped(size, stream, now_)) return address;
  space_.reclaim(now_);
  const auto address = space_.find_common(size);
  const Bytes growth = address ? space_.growth_for(*address, size) : 0;
  if (growth == 0) return address;
  if (!upstream_.map(0, growth)) return std::nullopt;
  ++counts_.device_allocs;
  usage_.reserved += growth;
  usage_.releasable += growth;
  return address;
}

void StreamOrderedPool::take_back(Address address, Bytes size, StreamId stream) {
  ++now_;
  usage_.releasable += count_users(address, size, -1);
  space_.free(address, size, stream, busy_until_);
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

bool StreamOrderedPool::wait_for_gpu() {
  ExactPool::synchronize();
  now_ = std::max(now_, busy_until_);
  return space_.reclaim(now_);
}

void StreamOrderedPool::synchronize() {
  if (wait_for_gpu()) trim_to(settings_.release_threshold);
}

void StreamOrderedPool::trim_to(Bytes kept) {
  space_.reclaim(now_);
  const Bytes excess = usage_.reserved - std::min(usage_.reserved, kept);
  const Bytes released = space_.unmap(round_down(excess, settings_.step));
  if (released == 0) return;
  upstream_.unmap(0, released);
  ++counts_.device_frees;
  usage_.releasable -= released;
  usage_.reserved -= released;
  settle();
}

}  // namespace allocsim
