// The sandbox maps a large file read-only until its first write, which it sees as a fault. The
// kernel's own writes raise none, and tracing every read would be slow. So a read that fails for
// its buffer tells the sandbox, and is tried again.
#include <dlfcn.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>

#include "cuda_stubs/entry_points.hpp"

namespace {

bool became_writable(const void* buffer) {
  std::array<char, 64> question{};
  std::snprintf(question.data(), question.size(), "/proc/allocsim/write %ju",
                static_cast<std::uintmax_t>(reinterpret_cast<std::uintptr_t>(buffer)));
  const bool has_changed = syscall(SYS_access, question.data(), F_OK) == 0;
  errno = EFAULT;
  return has_changed;
}

bool became_writable(const iovec* buffers) { return became_writable(buffers->iov_base); }

template <auto kOwn, class Buffer, class... Rest>
ssize_t read_with(const char* name, int descriptor, Buffer buffer, Rest... rest) {
  static const auto real = reinterpret_cast<decltype(kOwn)>(dlsym(RTLD_NEXT, name));
  const ssize_t size = real(descriptor, buffer, rest...);
  const bool may_retry = size < 0 && errno == EFAULT && buffer != nullptr;
  return may_retry && became_writable(buffer) ? real(descriptor, buffer, rest...) : size;
}

}  // namespace

// The C library's headers may define these names inline, so they are given to the linker alone.
#define ALLOCSIM_READ(name, parameters, ...)                    \
  ALLOCSIM_EXPORT ssize_t own_##name parameters __asm__(#name); \
  ssize_t own_##name parameters { return read_with<own_##name>(#name, __VA_ARGS__); }

ALLOCSIM_READ(read, (int from, void* to, size_t size), from, to, size)
ALLOCSIM_READ(pread, (int from, void* to, size_t size, off_t at), from, to, size, at)
ALLOCSIM_READ(pread64, (int from, void* to, size_t size, off_t at), from, to, size, at)
ALLOCSIM_READ(recv, (int from, void* to, size_t size, int flags), from, to, size, flags)
ALLOCSIM_READ(readv, (int from, const iovec* to, int count), from, to, count)
ALLOCSIM_READ(preadv64v2, (int from, const iovec* to, int count, off_t at, int flags), from, to,
              count, at, flags)
