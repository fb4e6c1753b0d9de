// The models that have no settings. A row here is all that Python needs to offer one.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/allocators/direct.hpp"

namespace allocsim {

struct PlainModel {
  std::string description;
  std::unique_ptr<Allocator> (*build)(Upstream& upstream, Bytes driver_alignment);
};

template <typename Model>
std::unique_ptr<Allocator> build_plain(Upstream& upstream, Bytes driver_alignment) {
  return std::make_unique<Model>(upstream, driver_alignment);
}

// By the name that --allocator takes.
inline std::map<std::string, PlainModel> plain_models() {
  return {
      {"none", {"plain cudaMalloc", build_plain<DirectAllocator>}},
  };
}

}  // namespace allocsim
