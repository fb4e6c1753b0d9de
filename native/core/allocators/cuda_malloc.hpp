// No allocator at all: each request is a cudaMalloc, and each free a cudaFree.
#pragma once

#include "core/allocators/allocator.hpp"
#include "core/allocators/block_table.hpp"
#include "core/allocators/counters.hpp"
#include "core/driver/upstream.hpp"

namespace allocsim {

class CudaMalloc final : public Allocator {
 public:
  CudaMalloc(Upstream& upstream, Bytes alignment) : upstream_(upstream), alignment_(alignment) {}

  Address allocate(const Request& request) override {
    if (request.size == 0) return 0;
    const auto address = upstream_.malloc(request.size);
    if (!address) {
      ++counts_.ooms;
      return kOutOfMemory;
    }
    ++counts_.device_allocs;
    blocks_.set(request.block, {*address, request.size});
    usage_.requested += request.size;
    usage_.allocated += round_up(request.size, alignment_);
    settle();
    return *address;
  }

  void free(BlockId id) override {
    const auto [address, requested] = blocks_.get(id);
    if (requested == 0) return;
    upstream_.free(address);
    ++counts_.device_frees;
    blocks_.set(id, {});
    usage_.requested -= requested;
    usage_.allocated -= round_up(requested, alignment_);
    settle();
  }

  Counters counters() const override { return counts_.named(*this); }

 private:
  struct Held {
    Address address = 0;
    Bytes requested = 0;
  };

  void settle() {
    usage_.reserved = usage_.allocated;
    usage_.committed = upstream_.committed();
    peaks_.observe(usage_);
  }

  Upstream& upstream_;
  Bytes alignment_;
  BlockTable<Held> blocks_;
  CallCounts counts_;
};

}  // namespace allocsim
