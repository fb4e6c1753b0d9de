// Hashing for keys that come from a file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <unordered_map>

namespace allocsim {

// Spreads every bit of the input over the whole result.
constexpr std::uint64_t scramble(std::uint64_t value) {
  value = (value ^ (value >> 32)) * 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 29)) * 0xD6E8FEB86659FD93;
  return value ^ (value >> 32);
}

// The standard hash of an integer is the integer, so a crafted file could send every key to one
// bucket. Results must never depend on a map's order, which this makes differ from run to run.
class SaltedHash {
 public:
  std::size_t operator()(std::uint64_t key) const noexcept { return scramble(key + salt_); }

 private:
  static std::uint64_t process_salt() {
    static const std::uint64_t salt = scramble(std::random_device{}());
    return salt;
  }

  std::uint64_t salt_ = process_salt();
};

template <class Value>
using IntegerMap = std::unordered_map<std::uint64_t, Value, SaltedHash>;

constexpr std::uint64_t pair_key(std::uint32_t first, std::uint32_t second) {
  return (std::uint64_t{first} << 32) | second;
}

}  // namespace allocsim
