#include "core/replay/what_if.hpp"

namespace allocsim {

Outcome run_requests(Allocator& allocator, Span<Request> requests, bool keep_timeline) {
  Outcome outcome;
  if (keep_timeline) outcome.open_timeline(allocator, requests.size());
  for (std::size_t i = 0; i < requests.size() && !outcome.failure; ++i) {
    const auto address = perform(allocator, requests[i]);
    if (keep_timeline) outcome.timeline.push_back({allocator.usage(), address.value_or(0)});
    if (!address) outcome.failure = {i, allocator.usage()};
  }
  outcome.close(allocator);
  return outcome;
}

}  // namespace allocsim
