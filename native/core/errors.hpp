#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace allocsim {

// Input that can't be used. The message names the cause and the place, for the user.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Hex {
  std::uint64_t value;
};

inline std::ostream& operator<<(std::ostream& out, Hex number) {
  return out << "0x" << std::hex << number.value << std::dec;
}

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw InputError(message.str());
}

}  // namespace allocsim
