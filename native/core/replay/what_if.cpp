#include "core/replay/what_if.hpp"

namespace allocsim {

Outcome run_requests(Allocator& allocator, Span<Request> requests, bool keep_timeline) {
  Outcome outcome;
  if (keep_timeline) outcome.open_timeline(allocator, requests.size());
  for (std::size_t i = 0; i < requests.size() && !outcome.failure; ++i) {
    const Address address = perform(allocator, requests[i]);
    const bool failed = address == kOutOfMemory;
    if (keep_timeline) outcome.timeline.push_back({allocator.usage(), failed ? 0 : address});
    if (failed) outcome.failure = {i, allocator.usage()};
    if (requests[i].op == Op::Attempt) allocator.free(requests[i].block);
  }
  outcome.close(allocator);
  return outcome;
}

}  // namespace allocsim
