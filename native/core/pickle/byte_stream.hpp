#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/errors.hpp"

namespace allocsim::pickle {

// Fills a buffer with the file's next bytes and returns how many, or 0 at the end.
using Source = std::function<std::size_t(char* buffer, std::size_t size)>;

// Reads a source piece by piece. A length in the file never sizes a buffer: memory grows only as
// the bytes really arrive.
class ByteStream {
 public:
  explicit ByteStream(Source source) : source_(std::move(source)) {}

  std::size_t position() const { return delivered_ - available(); }
  bool at_end() { return next_ == end_ && !refill(); }

  std::uint8_t byte() {
    if (next_ == end_) need_more();
    return static_cast<std::uint8_t>(*next_++);
  }

  // Lasts until the next read.
  std::string_view bytes(std::uint64_t count) {
    if (count > available()) return bytes_across_buffers(count);
    next_ += count;
    return {next_ - count, static_cast<std::size_t>(count)};
  }

  std::uint64_t little_endian(unsigned width) {
    const std::string_view digits = bytes(width);
    std::uint64_t number = 0;
    for (unsigned i = 0; i < width; ++i) {
      number |= std::uint64_t{static_cast<std::uint8_t>(digits[i])} << (8 * i);
    }
    return number;
  }

 private:
  std::size_t available() const { return static_cast<std::size_t>(end_ - next_); }

  bool refill() {
    const std::size_t count = source_(buffer_.data(), buffer_.size());
    next_ = buffer_.data();
    end_ = next_ + count;
    delivered_ += count;
    return count > 0;
  }

  void need_more() {
    if (!refill()) reject("the file is cut off: its pickle stops short at byte ", delivered_);
  }

  std::string_view bytes_across_buffers(std::uint64_t count) {
    joined_.clear();
    while (joined_.size() < count) {
      if (next_ == end_) need_more();
      const std::size_t piece = std::min<std::uint64_t>(count - joined_.size(), available());
      joined_.append(next_, piece);
      next_ += piece;
    }
    return joined_;
  }

  Source source_;
  std::vector<char> buffer_ = std::vector<char>(std::size_t{1} << 18);
  const char* next_ = nullptr;
  const char* end_ = nullptr;
  std::size_t delivered_ = 0;
  std::string joined_;
};

}  // namespace allocsim::pickle
