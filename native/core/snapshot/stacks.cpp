#include "core/snapshot/stacks.hpp"

#include <algorithm>
#include <utility>

#include "core/snapshot/record.hpp"

namespace allocsim::snapshot {

using pickle::Kind;
using pickle::Value;

StackId StackInterner::intern(Value frames) {
  const Span<Value> items = list_of(document_, frames, "frames");
  if (items.empty()) return kNoStack;
  const auto [known, is_new] =
      stack_of_run_.try_emplace(reinterpret_cast<std::uintptr_t>(items.begin()));
  if (!is_new) return known->second;

  std::vector<std::uint32_t> members;
  members.reserve(items.size());
  for (const Value frame : items) members.push_back(intern_frame(frame));
  const auto [entry, is_distinct] =
      stack_ids_.try_emplace(std::move(members), static_cast<StackId>(stacks_.bounds.size() - 1));
  if (is_distinct) {
    stacks_.members.insert(stacks_.members.end(), entry->first.begin(), entry->first.end());
    stacks_.bounds.push_back(stacks_.members.size());
    stacks_.empties_cache.push_back(empties_cache(entry->first));
  }
  return known->second = entry->second;
}

bool StackInterner::empties_cache(const std::vector<std::uint32_t>& members) const {
  return std::any_of(members.begin(), members.end(), [this](std::uint32_t frame) {
    return names_empty_cache_[stacks_.frames[frame].name];
  });
}

std::uint32_t StackInterner::intern_frame(Value value) {
  if (const auto known = frame_of_value_.find(value.id()); known != frame_of_value_.end()) {
    return known->second;
  }
  const Record record(document_, value, "a frame");
  // PyTorch writes the -1 of an instruction with no line as an unsigned number.
  const auto line = record.find("line");
  const bool has_none = line && document_.kind(*line) == Kind::BigInt;
  const Frame frame{has_none ? 0 : record.integer(line, "line", 0),
                    intern_text(record.need("filename", Kind::Text)),
                    intern_text(record.need("name", Kind::Text))};
  const auto [entry, is_new] = frame_ids_.try_emplace(
      {frame.line, frame.filename, frame.name}, static_cast<std::uint32_t>(stacks_.frames.size()));
  if (is_new) stacks_.frames.push_back(frame);
  return frame_of_value_[value.id()] = entry->second;
}

std::uint32_t StackInterner::intern_text(Value value) {
  const auto [known, is_new] = string_of_value_.try_emplace(value.id());
  if (!is_new) return known->second;
  const std::string_view text = document_.bytes(value);
  const auto [entry, is_distinct] =
      string_ids_.try_emplace(text, static_cast<std::uint32_t>(stacks_.strings.size()));
  if (is_distinct) {
    stacks_.strings.emplace_back(text);
    names_empty_cache_.push_back(text == "empty_cache" ||
                                 text.find("THCPModule_emptyCache") != std::string_view::npos);
  }
  return known->second = entry->second;
}

}  // namespace allocsim::snapshot
