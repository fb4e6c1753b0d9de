// The scratch memory that libraries ask their caller for. Its size is modelled and not known, so
// each is noted, and the result can say how much depends on them.
#pragma once

#include "core/bytes.hpp"

namespace allocsim::virtual_gpu {

// About `size`, changed a little so that a trace's tensors are most unlikely to share it.
// `is_optional` says that the caller falls back on a slower plan if it can't have it.
// The result is a multiple of `unit`.
Bytes modelled_workspace(Bytes size, bool is_optional = false, Bytes unit = 1);

}  // namespace allocsim::virtual_gpu
