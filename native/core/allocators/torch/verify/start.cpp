#include "core/allocators/torch/verify/start.hpp"

#include <cstddef>
#include <map>
#include <numeric>

#include "core/allocators/torch/state_editor.hpp"
#include "core/errors.hpp"

namespace allocsim {
namespace {

using torch::Block;
using torch::State;
using torch::TieBreak;

void place_blocks(torch::CachingAllocator& allocator, const Program& program,
                  const HiddenState& hidden, const std::vector<Segment>& located) {
  torch::StateEditor editor(allocator);
  const torch::Settings& settings = allocator.settings();
  for (BlockId id = 0; id < program.start_blocks.size(); ++id) {
    const StartBlock& start = program.start_blocks[id];
    const Segment& segment = located.at(start.segment);
    Bytes size = hidden.block_sizes[id];
    if (size == 0) {
      size =
          allocator.size_after_split(editor.pool_of(segment), limit_of(program, id) - start.address,
                                     settings.round_size(start.requested));
    }
    const Bytes offset = start.address - program.start_segments[start.segment].address;
    Request request;
    request.size = start.requested;
    request.block = id;
    Block* block = editor.place(request, segment.address + offset, size);
    if (block == nullptr) reject("the block at ", Hex{start.address}, " overlaps another");
    if (start.awaiting) allocator.free_later(id);
    if (settings.tie_break != TieBreak::OldestBlock) continue;

    const std::size_t piece = located.size() + (2 * std::size_t{id});
    editor.set_serial(block, hidden.serials[piece]);
    if (is(block->next, State::Free)) editor.set_serial(block->next, hidden.serials[piece + 1]);
  }
}

}  // namespace

HiddenState::HiddenState(const Program& program)
    : pools(program.pools.begin(), program.pools.end()),
      serials(program.start_segments.size() + (2 * program.start_blocks.size())) {
  for (const StartBlock& block : program.start_blocks) block_sizes.push_back(block.size);
  // Addresses mostly fall, so the highest is most likely the oldest.
  std::iota(serials.rbegin(), serials.rend(), 1);
}

Address limit_of(const Program& program, BlockId start_block) {
  const std::uint32_t index = program.start_blocks[start_block].segment;
  const std::size_t next = std::size_t{start_block} + 1;
  if (next < program.start_blocks.size() && program.start_blocks[next].segment == index) {
    return program.start_blocks[next].address;
  }
  return program.start_segments[index].address + program.start_segments[index].size;
}

bool restore_start(torch::CachingAllocator& allocator, const Program& program,
                   const HiddenState& hidden, const Locator& locate) {
  for (PoolId pool = 0; pool < hidden.pools.size(); ++pool) {
    allocator.describe_pool(pool, hidden.pools[pool]);
  }
  torch::StateEditor editor(allocator);
  const bool has_serials = allocator.settings().tie_break != TieBreak::AddressOnly;
  std::vector<Segment> located(program.start_segments.size());
  for (std::size_t i = located.size(); i-- > 0;) {
    const auto segment = locate(program.start_segments[i]);
    if (!segment || !editor.add(*segment, has_serials ? hidden.serials[i] : 0)) return false;
    located[i] = *segment;
  }
  place_blocks(allocator, program, hidden, located);
  editor.begin_run(hidden.serials.size() + 1);
  return true;
}

bool restore_start(torch::CachingAllocator& allocator, const Program& program,
                   const HiddenState& hidden, Driver& driver) {
  std::map<Address, std::optional<Address>> moved_origins;
  const auto locate = [&](Segment segment) -> std::optional<Segment> {
    const auto [entry, is_new] = moved_origins.try_emplace(segment.origin);
    std::optional<Address>& origin = entry->second;
    if (!segment.expandable) {
      origin = driver.malloc(segment.size);
    } else if (is_new) {
      const torch::BlockPool& pool = torch::StateEditor(allocator).pool_of(segment);
      origin = driver.reserve(allocator.reservation_size(pool));
    }
    if (!origin) return std::nullopt;
    segment.address = *origin + (segment.address - segment.origin);
    segment.origin = *origin;
    if (segment.expandable && !driver.map(segment.address, segment.size)) return std::nullopt;
    return segment;
  };
  return restore_start(allocator, program, hidden, locate);
}

}  // namespace allocsim
