// What the files for libcudnn share.
#pragma once

#include <cstdint>

#include "core/bytes.hpp"

namespace allocsim::virtual_gpu {

// For a cudnnDataType_t.
inline Bytes element_size(std::int64_t type) {
  enum : std::uint8_t { kFloat = 0, kDouble = 1, kHalf = 2, kInt32 = 4, kBfloat16 = 9 };
  if (type == kDouble) return 8;
  if (type == kFloat || type == kInt32) return 4;
  return type == kHalf || type == kBfloat16 ? 2 : 1;
}

}  // namespace allocsim::virtual_gpu
