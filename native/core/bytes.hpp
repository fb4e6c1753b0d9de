// Units and rounding.
#pragma once

#include <cstdint>

namespace allocsim {

using Bytes = std::uint64_t;
using Address = std::uint64_t;

inline constexpr Bytes kMiB = Bytes{1} << 20;

// The largest block that a trace may hold: all that a GPU can address.
inline constexpr Bytes kLargestBlock = Bytes{1} << 48;

// Stands for "no limit". Small enough that sums of a few such figures can't overflow.
inline constexpr Bytes kUnlimited = Bytes{1} << 61;

constexpr Bytes round_down(Bytes size, Bytes step) { return size / step * step; }
constexpr Bytes round_up(Bytes size, Bytes step) { return round_down(size + step - 1, step); }

// The positions of the highest and lowest set bits. The value must be above zero.
constexpr unsigned highest_bit(std::uint64_t value) {
  return 63U - static_cast<unsigned>(__builtin_clzll(value));
}
constexpr unsigned lowest_bit(std::uint64_t value) {
  return static_cast<unsigned>(__builtin_ctzll(value));
}

}  // namespace allocsim
