#include "core/snapshot/causes.hpp"

#include <algorithm>
#include <cstdint>

#include "core/allocators/torch/settings.hpp"

namespace allocsim::snapshot {
namespace {

enum class Cause : std::uint8_t { Program, Allocator, Unknown };

template <class Test>
bool any_from(const std::vector<Clue>& clues, std::size_t first, Test test) {
  return std::any_of(clues.begin() + static_cast<std::ptrdiff_t>(first), clues.end(), test);
}

// A retry's releases carry the stack of the allocation that they make room for.
Cause cause_by_stack(const Clue& release, const Event& allocation,
                     const Circumstances& circumstances, const Stacks& stacks) {
  const StackId stack = release.event.stack;
  if (stacks.empties_cache[stack]) return Cause::Program;
  const bool is_own =
      circumstances.all_events_have_stacks && circumstances.hints.releases_have_own_stacks
          ? stack != kNoStack || allocation.stack == kNoStack
          : stack != kNoStack && release.birth != kNoStack && stack != release.birth;
  if (!is_own) return Cause::Unknown;
  return stack == allocation.stack ? Cause::Allocator : Cause::Program;
}

// For releases whose stacks say nothing: could the allocator have had any reason to make room?
Cause cause_by_need(const std::vector<Clue>& clues, std::size_t first, const Event& allocation,
                    const Circumstances& circumstances) {
  const Hints& hints = circumstances.hints;
  const Clue& last = clues.back();
  const bool failed = allocation.what == Happening::Oom;
  if (!failed && !last.event.grows()) return Cause::Program;
  if (circumstances.in_capture && clues[first].event.pool == kDefaultPool) return Cause::Program;
  if (failed || (circumstances.cache_still_idle && clues[first].event.pool == kDefaultPool)) {
    return Cause::Allocator;
  }

  const Bytes needed =
      last.event.expandable()
          ? std::max(last.event.size, torch::Settings{}.segment_for(allocation.size))
          : last.event.size;
  if (!hints.collects_garbage &&
      clues[first].reserved_before + needed <= circumstances.highest_reserved) {
    return Cause::Program;
  }
  const bool would_have_served = any_from(clues, first, [&](const Clue& clue) {
    return clue.event.shrinks() && clue.event.stream == allocation.stream &&
           clue.event.pool == last.event.pool && clue.small == last.small &&
           clue.event.size >= std::max(needed, allocation.size) &&
           clue.event.size < hints.max_split;
  });
  const bool any_completed = any_from(clues, 0, [](const Clue& c) { return c.is_completion(); });
  return would_have_served && !any_completed ? Cause::Program : Cause::Unknown;
}

// A full retry waits for all streams and leaves nothing idle. Releasing oversize blocks doesn't
// wait.
bool is_full_retry(const std::vector<Clue>& clues, std::size_t first, const Event& allocation,
                   const Circumstances& circumstances) {
  if (circumstances.frees_still_pending || circumstances.cache_still_idle) return false;
  if (circumstances.in_capture) return false;
  const Hints& hints = circumstances.hints;
  return allocation.what == Happening::Oom || any_from(clues, first, [&](const Clue& clue) {
           const Event& event = clue.event;
           const bool oversize = event.stream == allocation.stream && event.size >= hints.max_split;
           return event.shrinks() && (clue.small || event.expandable() || !oversize);
         });
}

}  // namespace

Attribution attribute(const std::vector<Clue>& clues, const Event& allocation,
                      const Circumstances& circumstances, const Stacks& stacks) {
  Attribution result;
  const std::size_t none = clues.size();
  std::size_t first_unknown = none;
  std::size_t after_unknown = 0;
  for (std::size_t i = 0; i < clues.size(); ++i) {
    if (!clues[i].event.shrinks()) continue;
    const Cause cause = cause_by_stack(clues[i], allocation, circumstances, stacks);
    if (cause == Cause::Program) result.allocator_from = i + 1;
    if (cause == Cause::Unknown) {
      first_unknown = std::min(first_unknown, i);
      after_unknown = i + 1;
    } else {
      first_unknown = none;
    }
  }
  if (first_unknown != none) {
    const Cause cause = cause_by_need(clues, first_unknown, allocation, circumstances);
    if (cause == Cause::Program) result.allocator_from = after_unknown;
    result.guessed = cause == Cause::Unknown;
  }

  // The allocator polls for completions before all else, so any later one was forced. Where a
  // retry's follow the polled ones without a break, all of them count as forced.
  std::size_t end_of_polled = result.allocator_from;
  while (end_of_polled < clues.size() && clues[end_of_polled].is_completion()) ++end_of_polled;
  const bool forced_later =
      any_from(clues, end_of_polled, [](const Clue& clue) { return clue.is_completion(); });
  const bool merged =
      !forced_later && is_full_retry(clues, end_of_polled, allocation, circumstances);
  result.forced_from = merged ? result.allocator_from : end_of_polled;
  return result;
}

}  // namespace allocsim::snapshot
