// Rows cross between C++ and NumPy as bytes, without a copy. rows.cpp describes their layout.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "core/span.hpp"

namespace allocsim::bindings {

namespace nb = nanobind;

using BytesIn = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using BytesOut = nb::ndarray<nb::numpy, const std::uint8_t, nb::ndim<1>>;

template <class Row>
Span<Row> rows_of(const BytesIn& bytes) {
  if (bytes.size() == 0) return {};
  if (bytes.size() % sizeof(Row) != 0 ||
      reinterpret_cast<std::uintptr_t>(bytes.data()) % alignof(Row) != 0) {
    throw nb::type_error("the array doesn't hold whole, aligned rows");
  }
  return {reinterpret_cast<const Row*>(bytes.data()), bytes.size() / sizeof(Row)};
}

// Hands the rows to NumPy, which frees them in the end.
template <class Row>
nb::object to_numpy(std::vector<Row> rows) {
  auto owned = std::make_unique<std::vector<Row>>(std::move(rows));
  owned->reserve(1);  // NumPy wants an address even for nothing.
  const auto* data = reinterpret_cast<const std::uint8_t*>(owned->data());
  const std::size_t size = owned->size() * sizeof(Row);
  const nb::capsule owner(owned.release(), [](void* pointer) noexcept {
    const std::unique_ptr<std::vector<Row>> doomed(static_cast<std::vector<Row>*>(pointer));
  });
  return nb::cast(BytesOut(data, {size}, owner));
}

void bind_rows(nb::module_& module);
void bind_snapshot(nb::module_& module);
void bind_models(nb::module_& module);
void bind_replay(nb::module_& module);

}  // namespace allocsim::bindings
