// PYTORCH_CUDA_ALLOC_CONF and the release's rules, and the sizes that follow from them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/bytes.hpp"

namespace allocsim::torch {

inline constexpr Bytes kSmallestBlock = 512;
inline constexpr Bytes kSmallLimit = kMiB;
inline constexpr Bytes kSmallSegment = 2 * kMiB;
inline constexpr Bytes kOwnSegmentFrom = 10 * kMiB;
inline constexpr Bytes kSegmentStep = 2 * kMiB;

// What decides between free blocks of one size, before their addresses do.
enum class TieBreak : std::uint8_t { AddressOnly, OldestBlock, OldestSegment };

struct Settings {
  Bytes max_split = kUnlimited;
  Bytes oversize_slack = 20 * kMiB;
  Bytes large_segment = 20 * kMiB;
  std::array<Bytes, 16> divisions{};  // For each power of two from 1 MiB.
  Bytes bypass_rounding_above = kUnlimited;
  double collection_threshold = 0;
  double memory_fraction = 1;
  bool expandable = false;
  bool reject_early = false;

  TieBreak tie_break = TieBreak::OldestSegment;
  bool rounds_fraction = true;
  bool retries_in_pools = true;

  Bytes rounded(Bytes size) const {
    const unsigned magnitude = highest_bit(size);
    const Bytes parts = divisions[std::clamp(magnitude, 20U, 35U) - 20];
    const bool divided =
        parts > 1 && (size - 1) / kSmallestBlock >= parts && size <= bypass_rounding_above;
    const Bytes step = divided ? (Bytes{1} << magnitude) >> highest_bit(parts) : kSmallestBlock;
    return (size + step - 1) & ~(step - 1);
  }

  Bytes segment_for(Bytes rounded_size) const {
    if (rounded_size <= kSmallLimit) return kSmallSegment;
    return rounded_size < kOwnSegmentFrom ? large_segment : round_up(rounded_size, kSegmentStep);
  }

  // Whether max_split_size_mb lets a cached block serve a request.
  bool may_serve(Bytes block, Bytes rounded_size) const {
    return rounded_size < max_split ? block < max_split : block < rounded_size + oversize_slack;
  }
};

}  // namespace allocsim::torch
