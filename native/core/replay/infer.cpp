#include "core/replay/infer.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <unordered_set>
#include <utility>
#include <vector>

namespace allocsim {
namespace {

using torch::Block;
using torch::State;

// One thing learnt can uncover the next. Recordings settle in a few rounds or not at all.
constexpr int kMostRounds = 12;

// Bounds the comparisons of ages, which could otherwise grow with the square of the file.
constexpr std::size_t kComparisonsPerRequest = 64;
constexpr std::size_t kComparisonsAllowance = 1'000'000;

// Orders ranks so that each comes after those known to be older, and otherwise as they were.
std::vector<std::uint32_t> reordered(const std::vector<std::vector<std::uint32_t>>& younger) {
  std::vector<std::size_t> elders(younger.size());
  for (const auto& ranks : younger) {
    for (const std::uint32_t rank : ranks) ++elders[rank];
  }
  std::set<std::pair<bool, std::uint32_t>> queue;  // Those with no elder left come first.
  for (std::uint32_t rank = 0; rank < younger.size(); ++rank) queue.emplace(elders[rank] > 0, rank);

  std::vector<std::uint32_t> new_rank(younger.size());
  for (std::uint32_t position = 0; !queue.empty(); ++position) {
    const std::uint32_t rank = queue.begin()->second;
    queue.erase(queue.begin());
    new_rank[rank] = position;
    for (const std::uint32_t next : younger[rank]) {
      if (--elders[next] == 0 && queue.erase({true, next}) > 0) queue.emplace(false, next);
    }
  }
  return new_rank;
}

// Gathers evidence during one pass over the recording.
class Evidence final : public Witness {
 public:
  Evidence(const Subject& subject, const Unknowns& unknowns)
      : subject_(subject),
        learnt_(unknowns),
        younger_(unknowns.ranks.size() + 1),
        misses_(unknowns.pools.size()),
        budget_(kComparisonsAllowance +
                (kComparisonsPerRequest * subject.program.requests.size())) {}

  void see(const Request& request, Address address, const Block* chosen,
           torch::Editor& editor) override {
    const bool same = chosen != nullptr && chosen->address == address;
    const Block* used = same ? chosen : editor.block_at(address);
    if (!is(used, State::Free)) used = nullptr;
    if (used != nullptr && used->address == address) note_ages(*used);
    if (same) return;
    if (request.pool < misses_.size()) ++misses_[request.pool];

    const bool tie = chosen != nullptr && used != nullptr && chosen->size == used->size &&
                     subject_.settings.tie_break != torch::TieBreak::AddressOnly;
    if (used != nullptr && used->address < address) {
      extend(used->below, address);
    } else if (chosen != nullptr && !tie) {
      // The block that the model chose must have been too small.
      const Bytes rounded = subject_.settings.rounded(request.size);
      extend(chosen->below, chosen->end() - rounded + torch::kSmallestBlock);
    }
  }

  Unknowns conclude() const {
    Unknowns unknowns = learnt_;
    const std::vector<std::uint32_t> new_rank = reordered(younger_);
    for (std::uint32_t& rank : unknowns.ranks) rank = new_rank[rank];
    return unknowns;
  }

  std::size_t misses(PoolId pool) const { return misses_[pool]; }

 private:
  // A large block keeps a remainder of up to 1 MiB, which a free event doesn't show.
  void extend(const Block* block, Address end) {
    const Span<StartBlock> starts = subject_.program.start_blocks;
    if (block == nullptr || block->id >= starts.size() || starts[block->id].size != 0) return;
    if (block->pool->small || block->expandable || block->state == State::Free) return;
    const Bytes size = end - block->address;
    if (size <= subject_.settings.rounded(block->requested) + torch::kSmallLimit &&
        end + torch::kSmallLimit < limit_of(subject_.program, block->id)) {
      learnt_.block_sizes[block->id] = std::max(learnt_.block_sizes[block->id], size);
    }
  }

  // The block that was used is older than every other free one of its size.
  void note_ages(const Block& used) {
    if (used.rank == 0 || used.rank >= younger_.size()) return;
    if (is(used.above, State::Unmapped)) return;
    const torch::FreeList& free = used.pool->free;
    for (const Block* other = free.first_from(used.size);
         other != nullptr && other->size == used.size && other->rank < younger_.size();
         other = free.after(other)) {
      if (budget_ == 0) return;
      --budget_;
      if (other->rank == used.rank || is(other->above, State::Unmapped)) continue;
      const auto older = static_cast<std::uint32_t>(used.rank);
      const auto younger = static_cast<std::uint32_t>(other->rank);
      if (noted_.insert(pair_key(older, younger)).second) younger_[older].push_back(younger);
    }
  }

  const Subject& subject_;
  Unknowns learnt_;
  std::vector<std::vector<std::uint32_t>> younger_;  // By rank.
  std::unordered_set<std::uint64_t, SaltedHash> noted_;
  std::vector<std::size_t> misses_;  // By pool.
  std::size_t budget_;
};

// Tries no_split on each private pool that the model gets wrong, and keeps it where it helps.
void infer_no_split(const Subject& subject, Unknowns& unknowns) {
  if (unknowns.pools.size() < 2) return;
  Evidence before(subject, unknowns);
  follow(subject, unknowns, false, &before);
  Unknowns trial = unknowns;
  for (PoolId pool = 1; pool < trial.pools.size(); ++pool) {
    trial.pools[pool].no_split = before.misses(pool) > 0;
  }
  Evidence after(subject, trial);
  follow(subject, trial, false, &after);
  for (PoolId pool = 1; pool < trial.pools.size(); ++pool) {
    unknowns.pools[pool].no_split = after.misses(pool) < before.misses(pool);
  }
}

}  // namespace

Unknowns infer_unknowns(const Subject& subject) {
  Unknowns unknowns(subject.program);
  infer_no_split(subject, unknowns);
  if (subject.program.start_segments.empty()) return unknowns;

  Unknowns best = unknowns;
  std::size_t fewest = SIZE_MAX;
  for (int round = 0; round < kMostRounds && fewest > 0; ++round) {
    Evidence evidence(subject, unknowns);
    const std::size_t differences =
        follow(subject, unknowns, false, &evidence).comparison.differences;
    if (differences < fewest) {
      fewest = differences;
      best = unknowns;
    }
    Unknowns next = evidence.conclude();
    if (next.ranks == unknowns.ranks && next.block_sizes == unknowns.block_sizes) break;
    unknowns = std::move(next);
  }
  return best;
}

}  // namespace allocsim
