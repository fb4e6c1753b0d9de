#pragma once

#include "core/allocators/torch/verify/follow.hpp"

namespace allocsim {

// Works out, from the choices that the recorded allocator made, what the snapshot doesn't say:
// the true size of starting blocks, the ages that break ties, which pools never split, and where
// expandable reservations end.
// Only values that the allocator could really have had are tried, so this can't hide a wrong rule.
HiddenState infer_hidden_state(const RecordedRun& run);

}  // namespace allocsim
