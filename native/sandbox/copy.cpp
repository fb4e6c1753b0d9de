#include "sandbox/copy.hpp"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>

#include "sandbox/shadow.hpp"

namespace allocsim::sandbox {

volatile std::sig_atomic_t interruption = 0;

namespace {

constexpr off_t kPiece = 16 << 20;
constexpr off_t kGibibyte = 1 << 30;

class File {
 public:
  File(const std::string& place, int flags) : descriptor_(open(place.c_str(), flags | O_CLOEXEC)) {
    if (descriptor_ < 0) throw Refusal{errno};
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }
  int operator*() const { return descriptor_; }

 private:
  int descriptor_;
};

void copy_data(int from, int to) {
  interruption = 0;
  for (off_t at = 0; (at = lseek(from, at, SEEK_DATA)) >= 0;) {
    const off_t size = std::min(lseek(from, at, SEEK_HOLE) - at, kPiece);
    must(lseek(to, at, SEEK_SET));
    const ssize_t sent = sendfile(to, from, &at, static_cast<std::size_t>(size));
    must(sent);
    if (sent == 0) return;
    if (interruption != 0) throw Refusal{EINTR};
  }
  if (errno != ENXIO) throw Refusal{errno};
}

}  // namespace

void copy_content(const std::string& from, const std::string& to) {
  const File source(from, O_RDONLY);
  const File target(to, O_WRONLY);
  struct stat status{};
  must(fstat(*source, &status));
  try {
    if (ioctl(*target, FICLONE, *source) != 0) {
      if (const off_t gibibytes = status.st_blocks * 512 / kGibibyte; gibibytes > 0) {
        std::fprintf(stderr, "allocsim: the command changes a file of %ld GiB, so it gets a copy\n",
                     gibibytes);
      }
      copy_data(*source, *target);
      must(ftruncate(*target, status.st_size));
    }
  } catch (const Refusal&) {
    must(ftruncate(*target, 0));
    throw;
  }
  const std::array times = {status.st_atim, status.st_mtim};
  futimens(*target, times.data());
}

}  // namespace allocsim::sandbox
