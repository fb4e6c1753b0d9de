#pragma once

#include "check.hpp"
#include "core/allocators/torch/settings.hpp"
#include "core/driver/driver.hpp"

namespace allocsim {

inline DriverRules modern_rules() { return {512, kMiB, 2 * kMiB, 2 * kMiB, {}}; }

inline torch::Settings random_settings(Dice& dice) {
  torch::Settings settings;
  settings.expandable_segments = dice.one_in(3);
  settings.tie_break = static_cast<torch::TieBreak>(dice.below(3));
  if (dice.one_in(3))
    settings.large_segment_size = settings.max_non_split_rounding_size = 12 * kMiB;
  if (dice.one_in(3)) settings.max_split_size = (21 + dice.below(100)) * kMiB;
  if (dice.one_in(3)) settings.roundup_power2_divisions.fill(Bytes{1} << dice.below(6));
  if (dice.one_in(3)) settings.memory_fraction = 0.8;
  if (dice.one_in(3)) settings.garbage_collection_threshold = 0.5;
  return settings;
}

}  // namespace allocsim
