// A reader for pickles of plain data, in protocols 2 to 5. It has no way to look up a name or call
// anything, so a file can't make it run code.
#pragma once

#include <cstddef>
#include <stdexcept>

#include "core/pickle/byte_stream.hpp"
#include "core/pickle/document.hpp"

namespace allocsim::pickle {

// The pickle asks for a Python class or function. The message is its dotted name.
class NeedsCode : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Refuses a pickle whose data would take more than `memory_limit` bytes. `size_hint` is the
// file's own size, never a figure from inside it, and only saves time.
Document parse(Source source, std::size_t memory_limit, std::size_t size_hint = 0);

}  // namespace allocsim::pickle
