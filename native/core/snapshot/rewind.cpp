#include "core/snapshot/rewind.hpp"

#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>
#include <tuple>
#include <unordered_set>

#include "core/allocators/torch/settings.hpp"
#include "core/errors.hpp"
#include "core/snapshot/ranges.hpp"

namespace allocsim::snapshot {
namespace {

// Pages that were unmapped during the recording don't say whether their pool was small or large.
struct Range : Segment {
  bool size_class_known = true;
};

Range released_range(const Event& event, Ranges<Range>& ranges, const Hints& hints) {
  Range range;
  range.address = range.origin = event.address;
  range.size = event.size;
  range.stream = event.stream;
  range.pool = event.pool;
  range.expandable = event.expandable();
  range.small = range.expandable ? event.size % torch::Settings{}.large_segment_size != 0
                                 : event.size == torch::kSmallBuffer;
  range.size_class_known = !range.expandable;
  if (!range.expandable) return range;
  for (const Range* neighbour :
       {ranges.at(event.address - 1), ranges.at(event.address + event.size)}) {
    if (neighbour == nullptr || !neighbour->expandable) continue;
    if (!hints.events_name_pools) range.pool = neighbour->pool;
    if (neighbour->size_class_known) {
      range.small = neighbour->small;
      range.size_class_known = true;
    }
  }
  return range;
}

Ranges<Range> undo_segment_events(RawDevice& device, const Hints& hints) {
  Ranges<Range> ranges;
  for (const Segment& segment : device.segments) {
    if (!ranges.add({segment}))
      reject("the segment at ", Hex{segment.address}, " overlaps another");
  }
  for (auto event = device.events.rbegin(); event != device.events.rend(); ++event) {
    if (!event->grows() && !event->shrinks()) continue;
    const Range* range = ranges.at(event->address);
    if (range != nullptr && !hints.events_name_pools) event->pool = range->pool;
    // Events can run on past the segments, which PyTorch lists a moment earlier. So a range may be
    // missing here, or there already.
    ranges.cut(event->address, event->size);
    if (event->shrinks()) ranges.add(released_range(*event, ranges, hints));
  }
  return ranges;
}

// The first block that covers any of a range tells its size class.
void learn_size_classes(Ranges<Range>& ranges, const std::vector<Event>& events) {
  std::map<Address, Range*> unknown;  // By where each ends.
  for (auto& [address, range] : ranges) {
    if (!range.size_class_known) unknown[address + range.size] = &range;
  }
  for (const Event& event : events) {
    if (!event.concerns_block()) continue;
    for (auto entry = unknown.upper_bound(event.address);
         entry != unknown.end() && entry->second->address < event.address + event.size;
         entry = unknown.erase(entry)) {
      Range& range = *entry->second;
      range.size_class_known = range.stream == event.stream;
      if (range.size_class_known) range.small = event.size <= torch::kSmallSize;
    }
  }
}

std::vector<Segment> joined(Ranges<Range>& ranges) {
  std::vector<Range> whole;
  for (const auto& [address, range] : ranges) {
    Range* last = whole.empty() ? nullptr : &whole.back();
    if (last == nullptr || !last->expandable || !range.expandable ||
        last->address + last->size != address || last->stream != range.stream) {
      whole.push_back(range);
      whole.back().origin = address;
      continue;
    }
    last->size += range.size;
    if (!last->size_class_known) last->small = range.small;
    last->size_class_known |= range.size_class_known;
  }
  return {whole.begin(), whole.end()};
}

// For each event, whether the next request for memory is a small one.
std::vector<bool> leads_to_small(const std::vector<Event>& events) {
  std::vector<bool> answers(events.size());
  bool small = false;
  for (std::size_t i = events.size(); i-- > 0;) {
    if (events[i].action == Action::Alloc || events[i].action == Action::Oom) {
      small = events[i].size <= torch::kSmallSize;
    }
    answers[i] = small;
  }
  return answers;
}

// Divides the size of large pages. It starts from the default, since a few ranges alone could
// suggest a multiple of the true size, which would tear one reservation apart.
Bytes large_page_of(const std::vector<Segment>& segments, const std::vector<Event>& events,
                    const std::vector<bool>& serves_small) {
  Bytes page = torch::Settings{}.large_segment_size;
  for (const Segment& segment : segments) {
    if (segment.expandable && !segment.small) page = std::gcd(page, segment.size);
  }
  for (std::size_t i = 0; i < events.size(); ++i) {
    if (events[i].action == Action::SegmentMap && !serves_small[i])
      page = std::gcd(page, events[i].size);
  }
  return page;
}

// A pool's expandable ranges share one reservation, if their pages line up. It begins at the lowest
// address that is seen in use before the pool gives back all its pages, and the reservation too.
void find_origins(std::vector<Segment>& segments, const std::vector<Event>& events) {
  const auto expands = [](const Segment& segment) { return segment.expandable; };
  if (std::none_of(segments.begin(), segments.end(), expands)) return;
  const std::vector<bool> serves_small = leads_to_small(events);
  const Bytes page = large_page_of(segments, events, serves_small);

  struct Reservation {
    Address origin = 0;
    Bytes mapped = 0;
  };
  const auto key_of = [&](const Segment& range) {
    const Bytes phase = range.small ? 0 : range.address % page;
    return std::tuple(range.stream, range.pool, range.small, phase);
  };
  std::map<std::tuple<StreamId, PoolId, bool, Bytes>, Reservation> reservations;
  Ranges<Segment> mapped;
  for (const Segment& segment : segments) {
    if (!segment.expandable) continue;
    const auto entry = reservations.try_emplace(key_of(segment), Reservation{segment.address});
    entry.first->second.mapped += segment.size;
    mapped.add(segment);
  }
  for (std::size_t i = 0; i < events.size(); ++i) {
    const Event& event = events[i];
    if (!event.expandable()) continue;
    Segment range{event.address, 0, event.size, event.stream, event.pool, serves_small[i], true};
    if (const Segment* known = mapped.at(event.address)) range = *known;
    const auto entry = reservations.find(key_of(range));
    if (entry == reservations.end() || entry->second.mapped == 0) continue;
    Reservation& reservation = entry->second;
    if (event.shrinks()) {
      reservation.mapped -= std::min(reservation.mapped, mapped.cut(event.address, event.size));
    } else if (mapped.add(range)) {
      reservation.mapped += event.size;
      reservation.origin = std::min(reservation.origin, event.address);
    }
  }
  for (Segment& segment : segments) {
    if (!segment.expandable) continue;
    segment.origin = reservations.at(key_of(segment)).origin;
  }
}

// A block was there at the start if its address is first heard of in a free, or never.
std::vector<StartBlock> starting_blocks(const RawDevice& device) {
  const bool frees_are_announced =
      std::any_of(device.events.begin(), device.events.end(),
                  [](const Event& event) { return event.action == Action::FreeRequested; });
  std::vector<StartBlock> blocks;
  std::unordered_set<Address, SaltedHash> seen;
  for (const Event& event : device.events) {
    if (!event.concerns_block() || !seen.insert(event.address).second) continue;
    if (event.action == Action::Alloc) continue;
    StartBlock block;
    block.address = event.address;
    block.requested = event.size;
    block.awaiting = frees_are_announced && event.action == Action::FreeCompleted;
    blocks.push_back(block);
  }
  for (const StartBlock& block : device.blocks) {
    if (seen.count(block.address) == 0) blocks.push_back(block);
  }
  std::sort(blocks.begin(), blocks.end(),
            [](const StartBlock& a, const StartBlock& b) { return a.address < b.address; });
  return blocks;
}

// Drops the blocks that have no place: the interpreter reports the free that names one.
void assign_segments(Start& start) {
  std::vector<StartBlock> placed;
  std::uint32_t index = 0;
  Address taken_to = 0;
  for (StartBlock block : start.blocks) {
    const auto end_of = [&](std::size_t i) {
      return start.segments[i].address + start.segments[i].size;
    };
    while (index < start.segments.size() && end_of(index) <= block.address) ++index;
    const Address end = block.address + std::max(block.size, block.requested);
    const bool fits = index < start.segments.size() && end <= end_of(index) &&
                      block.address >= std::max(taken_to, start.segments[index].address);
    if (!fits && block.size > 0) {
      reject("the block at ", Hex{block.address}, " is in use at the end, but the events neither ",
             "allocate it nor leave room for it");
    }
    if (!fits) continue;
    block.segment = index;
    taken_to = end;
    placed.push_back(block);
  }
  start.blocks = std::move(placed);
}

}  // namespace

Start rewind(RawDevice& device, const Hints& hints) {
  Ranges<Range> ranges = undo_segment_events(device, hints);
  learn_size_classes(ranges, device.events);
  Start start;
  start.segments = joined(ranges);
  find_origins(start.segments, device.events);
  start.blocks = starting_blocks(device);
  assign_segments(start);
  return start;
}

}  // namespace allocsim::snapshot
