#pragma once

#include <optional>

#include "core/bytes.hpp"

namespace allocsim {

// All that an allocator model knows of the driver beneath it. A refusal changes nothing.
class Upstream {
 public:
  Upstream() = default;
  Upstream(const Upstream&) = delete;
  Upstream& operator=(const Upstream&) = delete;
  virtual ~Upstream() = default;

  // cudaMalloc and cudaFree.
  virtual std::optional<Address> malloc(Bytes size) = 0;
  virtual void free(Address address) = 0;

  // Virtual memory: addresses cost nothing until pages are mapped to them.
  virtual std::optional<Address> reserve(Bytes size) = 0;
  virtual void unreserve(Address address, Bytes size) = 0;
  virtual bool map(Address address, Bytes size) = 0;
  virtual void unmap(Address address, Bytes size) = 0;

  // Whether the upstream forbids any growth just now. A recording's memory fraction shows so.
  virtual bool at_limit() const { return false; }

  // Waits for all streams.
  virtual void synchronize() {}

  // What cudaMemGetInfo's free figure has lost.
  virtual Bytes committed() const = 0;

  // The card's size as CUDA reports it, or kUnlimited when there is no card to speak of.
  virtual Bytes total() const = 0;
};

}  // namespace allocsim
