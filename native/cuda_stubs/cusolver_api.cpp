// libcusolver's dense routines. Those that only compute are covered by a rule in
// unsupported_calls.cpp.
//
// NVIDIA doesn't publish their workspaces. The guess is one copy of the matrix for a factorisation,
// and three for eigenvalues or singular values.
#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <limits>
#include <vector>

#include "cuda_stubs/entry_points.hpp"
#include "cuda_stubs/workspaces.hpp"

namespace allocsim::virtual_gpu {
namespace {

constexpr Bytes kFactorising = 1, kSpectral = 3;
constexpr std::size_t kAbsent = 0;
constexpr int kAllocationFailed = 2;

// Where a query has each argument. The handle is at place 0.
struct Query {
  std::size_t rows, columns, batch, result;
  Bytes copies;
  std::size_t type = kAbsent;  // The routines named with an X take one, and answer in bytes.
};

Bytes element_size(std::uint32_t data_type) {
  enum : std::uint8_t { kFloat = 0, kComplexDouble = 5 };
  if (data_type == kFloat) return 4;
  return data_type == kComplexDouble ? 16 : 8;
}

// Every argument is an integer or a pointer, so each takes one word.
int answer_query(const Query& query, Bytes element, va_list given) {
  std::vector<std::uint64_t> words(
      std::max(query.result + (query.type == kAbsent ? 0 : 1), query.batch) + 1, 1);
  for (std::size_t place = 1; place < words.size(); ++place)
    words[place] = va_arg(given, std::uint64_t);
  const auto number = [&](std::size_t place) { return static_cast<std::uint32_t>(words[place]); };
  const Bytes elements =
      query.copies * number(query.rows) * number(query.columns) * number(query.batch);
  // NOLINTBEGIN(performance-no-int-to-ptr)
  if (query.type == kAbsent) {
    const Bytes most = std::numeric_limits<int>::max() - 512;
    const Bytes size = guessed_workspace(std::min(elements, most) * element, element);
    return answer(reinterpret_cast<int*>(words[query.result]), size / element);
  }
  const Bytes size = guessed_workspace(elements * element_size(number(query.type)));
  answer(reinterpret_cast<Bytes*>(words[query.result + 1]), 0);  // On the host.
  return answer(reinterpret_cast<Bytes*>(words[query.result]), size);
  // NOLINTEND(performance-no-int-to-ptr)
}

}  // namespace

// NOLINTBEGIN(modernize-avoid-variadic-functions)
#define ALLOCSIM_QUERY(routine, element, ...)                                \
  ALLOCSIM_EXPORT int cusolverDn##routine##_bufferSize(Handle handle, ...) { \
    va_list given;                                                           \
    va_start(given, handle);                                                 \
    const int status = answer_query({__VA_ARGS__}, element, given);          \
    va_end(given);                                                           \
    return status;                                                           \
  }
#define ALLOCSIM_QUERIES(real, complex, ...) \
  ALLOCSIM_QUERY(S##real, 4, __VA_ARGS__)    \
  ALLOCSIM_QUERY(D##real, 8, __VA_ARGS__)    \
  ALLOCSIM_QUERY(C##complex, 8, __VA_ARGS__) \
  ALLOCSIM_QUERY(Z##complex, 16, __VA_ARGS__)

ALLOCSIM_QUERIES(geqrf, geqrf, 1, 2, kAbsent, 5, kFactorising)
ALLOCSIM_QUERIES(getrf, getrf, 1, 2, kAbsent, 5, kFactorising)
ALLOCSIM_QUERIES(orgqr, ungqr, 1, 2, kAbsent, 7, kFactorising)
ALLOCSIM_QUERIES(ormqr, unmqr, 3, 4, kAbsent, 11, kFactorising)
ALLOCSIM_QUERIES(potrf, potrf, 2, 2, kAbsent, 5, kFactorising)
ALLOCSIM_QUERIES(sytrf, sytrf, 1, 1, kAbsent, 4, kFactorising)
ALLOCSIM_QUERIES(gesvd, gesvd, 1, 2, kAbsent, 3, kSpectral)
ALLOCSIM_QUERIES(gesvdj, gesvdj, 3, 4, kAbsent, 12, kSpectral)
ALLOCSIM_QUERIES(gesvdjBatched, gesvdjBatched, 2, 3, 13, 11, kSpectral)
ALLOCSIM_QUERIES(gesvdaStridedBatched, gesvdaStridedBatched, 3, 4, 17, 16, kSpectral)
ALLOCSIM_QUERIES(syevd, heevd, 3, 3, kAbsent, 7, kSpectral)
ALLOCSIM_QUERIES(syevj, heevj, 3, 3, kAbsent, 7, kSpectral)
ALLOCSIM_QUERIES(syevjBatched, heevjBatched, 3, 3, 9, 7, kSpectral)
ALLOCSIM_QUERY(Xgeqrf, 0, 2, 3, kAbsent, 10, kFactorising, 4)
ALLOCSIM_QUERY(Xpotrf, 0, 3, 3, kAbsent, 8, kFactorising, 4)
ALLOCSIM_QUERY(Xsytrs, 0, 2, 3, kAbsent, 11, kFactorising, 4)
ALLOCSIM_QUERY(Xgeev, 0, 4, 4, kAbsent, 17, kSpectral, 5)
ALLOCSIM_QUERY(Xsyevd, 0, 4, 4, kAbsent, 11, kSpectral, 5)
ALLOCSIM_QUERY(XsyevBatched, 0, 4, 4, 13, 11, kSpectral, 5)
// NOLINTEND(modernize-avoid-variadic-functions)

ALLOCSIM_EXPORT int cusolverDnCreate(Handle* handle) {
  if (cublasCreate_v2(handle) != kSuccess) return kAllocationFailed;
  if (Context::get().add(kCusolver) == kSuccess) return kSuccess;
  cublasDestroy_v2(*handle);
  return kAllocationFailed;
}

ALLOCSIM_EXPORT int cusolverDnDestroy(Handle handle) {
  Context::owning(handle).release(kCusolver);
  return cublasDestroy_v2(handle);
}

ALLOCSIM_CREATES(cusolverDnCreateParams)
ALLOCSIM_CREATES(cusolverDnCreateGesvdjInfo)
ALLOCSIM_CREATES(cusolverDnCreateSyevjInfo)

}  // namespace allocsim::virtual_gpu
