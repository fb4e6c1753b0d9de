// Call stacks, each distinct one stored once.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/hashing.hpp"
#include "core/pickle/document.hpp"
#include "core/trace.hpp"

namespace allocsim::snapshot {

struct Frame {
  std::int64_t line = 0;
  std::uint32_t filename = 0;  // Both index Stacks::strings.
  std::uint32_t name = 0;
};

struct Stacks {
  std::vector<std::string> strings;
  std::vector<Frame> frames;
  std::vector<std::uint32_t> members;       // Frame indices, innermost first, stack after stack.
  std::vector<std::uint64_t> bounds{0, 0};  // Stack i is members[bounds[i]:bounds[i + 1]].
  std::vector<bool> empties_cache{false};   // By stack: it passes through empty_cache().
};

class StackInterner {
 public:
  StackInterner(const pickle::Document& document, Stacks& stacks)
      : document_(document), stacks_(stacks) {}

  StackId intern(pickle::Value frames);

 private:
  std::uint32_t intern_frame(pickle::Value value);
  std::uint32_t intern_text(pickle::Value value);
  bool empties_cache(const std::vector<std::uint32_t>& members) const;

  const pickle::Document& document_;
  Stacks& stacks_;

  // Each thing is looked up by identity first, so that its content is read only once.
  IntegerMap<StackId> stack_of_run_;
  IntegerMap<std::uint32_t> frame_of_value_;
  IntegerMap<std::uint32_t> string_of_value_;
  std::map<std::vector<std::uint32_t>, StackId> stack_ids_;
  std::map<std::tuple<std::int64_t, std::uint32_t, std::uint32_t>, std::uint32_t> frame_ids_;
  std::map<std::string_view, std::uint32_t> string_ids_;
  std::vector<bool> names_empty_cache_;  // By string.
};

}  // namespace allocsim::snapshot
