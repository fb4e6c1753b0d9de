// The rows of a trace. Python sees each struct as a NumPy record with the same fields.
#pragma once

#include <cstdint>

#include "core/bytes.hpp"
#include "core/span.hpp"

namespace allocsim {

using BlockId = std::uint32_t;  // Counts up from 0: the starting blocks, then each allocation.
using StreamId = std::uint32_t;
using PoolId = std::uint32_t;
using StackId = std::uint32_t;

inline constexpr BlockId kNoBlock = ~BlockId{0};
inline constexpr PoolId kDefaultPool = 0;
inline constexpr StackId kNoStack = 0;

enum class Op : std::uint8_t {
  Alloc,
  Attempt,    // An allocation that failed in the recording, so the program never held it.
  Free,       // The block can be reused at once.
  FreeLater,  // Freed, but another stream may still be using it.
  Complete,   // That other stream has finished.
  EmptyCache,
  Sync,
  BeginCapture,  // A CUDA graph's capture, during which the cache can't be emptied.
  EndCapture,
  ReleasePool,  // The last graph that used a private pool is gone.
  DestroyPool,  // A MemPool is gone: as above, and its unused segments go back at once.
  Configure,    // The program changed the allocator's settings, to the next that the model has.
  // The next allocation restores a private pool's checkpoint, and goes where `block` once was. With
  // kNoBlock it only fills a gap between such allocations, and is freed at once.
  Restore,
};

// What becomes of the program if an allocation fails.
enum class OnFailure : std::uint8_t {
  Stop,
  Catch,     // The recording shows that the program catches the error and goes on.
  FallBack,  // It is a convolution's workspace, and PyTorch picks a plan that needs less.
};

// One thing that the program did.
struct Request {
  Bytes size = 0;
  BlockId block = 0;
  StreamId stream = 0;
  PoolId pool = kDefaultPool;
  StackId stack = kNoStack;
  std::uint32_t event = 0;  // Its position among the file's events.
  Op op = Op::Sync;
};

struct PoolTraits {
  bool no_split = false;
  bool use_on_oom = false;
  bool own_allocator = false;  // Such a pool never expands.
};

// A segment, or a mapped range of an expandable one.
struct Segment {
  Address address = 0;
  Address origin = 0;  // Where an expandable segment's addresses begin.
  Bytes size = 0;
  StreamId stream = 0;
  PoolId pool = kDefaultPool;
  bool small = false;
  bool expandable = false;
};

// A block that was in use when the recording began.
struct StartBlock {
  Address address = 0;
  Bytes size = 0;  // 0 when it was freed during the recording, which shows only `requested`.
  Bytes requested = 0;
  std::uint32_t segment = 0;
  StackId stack = kNoStack;
  bool awaiting = false;
};

enum class AllocatorAction : std::uint8_t {
  NewSegment,
  Map,
  Release,
  Unmap,
  ForceCompletion,  // A retry waited for a delayed free.
  // The rest only describe a difference between the model and a recording.
  Place,
  Fail,
  Keep,
  EndWithBlock,
};

constexpr bool gives_back(AllocatorAction action) {
  return action == AllocatorAction::Release || action == AllocatorAction::Unmap;
}

// One thing that the recorded allocator did while it served a request.
struct RecordedCall {
  Address address = 0;
  Bytes size = 0;
  std::uint32_t request = 0;
  std::uint32_t event = 0;
  BlockId block = 0;  // Of a forced completion.
  StreamId stream = 0;
  PoolId pool = kDefaultPool;
  AllocatorAction action = AllocatorAction::NewSegment;
  bool small = false;
  bool guessed = false;  // It is put down to a retry, and may have been an empty_cache().
};

// A block that was in use when the snapshot was taken.
struct FinalBlock {
  Bytes size = 0;
  BlockId block = 0;
};

// What the program did on one GPU.
struct Program {
  Span<Request> requests;
  Span<PoolTraits> pools;
  Span<Segment> start_segments;   // By address.
  Span<StartBlock> start_blocks;  // By address.
};

// What the allocator made of it.
struct Recording {
  Span<Address> addresses;  // One for each request.
  Span<RecordedCall> calls;
  Span<FinalBlock> final_blocks;
};

}  // namespace allocsim
