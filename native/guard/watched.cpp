#include "guard/watched.hpp"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cerrno>
#include <cstddef>
#include <vector>

namespace allocsim::guard {
namespace {

// Headers older than the kernel lack these.
constexpr long kIoUringSetup = 425, kOpenat2 = 437, kFaccessat2 = 439, kFchmodat2 = 452;
// A later call may change files in a way that isn't known here.
constexpr std::uint32_t kFirstUnknown = 463;

}  // namespace

const std::map<long, Form>& forms() {
  static const std::map<long, Form> all = {
      {SYS_stat, {Use::Read}},
      {SYS_lstat, {Use::Read, 0, kNone, kNeverFollows}},
      {SYS_newfstatat, {Use::Read, 1, 0, 3}},
      {SYS_statx, {Use::Read, 1, 0, 2}},
      {SYS_statfs, {Use::Read}},
      {SYS_access, {Use::Read}},
      {SYS_faccessat, {Use::Read, 1, 0}},
      {kFaccessat2, {Use::Read, 1, 0, 3}},
      {SYS_readlink, {Use::Read, 0, kNone, kNeverFollows}},
      {SYS_readlinkat, {Use::Read, 1, 0, kNeverFollows}},
      {SYS_getxattr, {Use::Read}},
      {SYS_lgetxattr, {Use::Read, 0, kNone, kNeverFollows}},
      {SYS_listxattr, {Use::Read}},
      {SYS_llistxattr, {Use::Read, 0, kNone, kNeverFollows}},
      {SYS_inotify_add_watch, {Use::Read, 1}},
      {SYS_execve, {Use::Read}},
      {SYS_execveat, {Use::Read, 1, 0, 4}},
      {SYS_chdir, {Use::Enter}},
      {SYS_getcwd, {Use::WorkingFolder}},
      {SYS_open, {Use::Open, 0, kNone, 1}},
      {SYS_openat, {Use::Open, 1, 0, 2}},
      {SYS_creat, {Use::Truncate}},
      {SYS_mkdir, {Use::Create, 0, kNone, kNeverFollows}},
      {SYS_mkdirat, {Use::Create, 1, 0, kNeverFollows}},
      {SYS_mknod, {Use::Create, 0, kNone, kNeverFollows}},
      {SYS_mknodat, {Use::Create, 1, 0, kNeverFollows}},
      {SYS_symlink, {Use::Create, 1, kNone, kNeverFollows}},
      {SYS_symlinkat, {Use::Create, 2, 1, kNeverFollows}},
      {SYS_truncate, {Use::Change}},
      {SYS_chmod, {Use::Change}},
      {SYS_fchmodat, {Use::Change, 1, 0}},
      {kFchmodat2, {Use::Change, 1, 0, 3}},
      {SYS_chown, {Use::Change}},
      {SYS_lchown, {Use::Change, 0, kNone, kNeverFollows}},
      {SYS_fchownat, {Use::Change, 1, 0, 4}},
      {SYS_utime, {Use::Change}},
      {SYS_utimes, {Use::Change}},
      {SYS_futimesat, {Use::Change, 1, 0}},
      {SYS_utimensat, {Use::Change, 1, 0, 3}},
      {SYS_setxattr, {Use::Change}},
      {SYS_lsetxattr, {Use::Change, 0, kNone, kNeverFollows}},
      {SYS_removexattr, {Use::Change}},
      {SYS_lremovexattr, {Use::Change, 0, kNone, kNeverFollows}},
      {SYS_fchmod, {Use::ChangeOpened}},
      {SYS_fchown, {Use::ChangeOpened}},
      {SYS_fsetxattr, {Use::ChangeOpened}},
      {SYS_fremovexattr, {Use::ChangeOpened}},
      {SYS_unlink, {Use::Unlink}},
      {SYS_unlinkat, {Use::Unlink, 1, 0, 2}},
      {SYS_rmdir, {Use::RemoveFolder}},
      {SYS_rename, {Use::Rename, 0, kNone, kNone, 1}},
      {SYS_renameat, {Use::Rename, 1, 0, kNone, 3, 2}},
      {SYS_renameat2, {Use::Rename, 1, 0, 4, 3, 2}},
      {SYS_link, {Use::Link, 0, kNone, kNone, 1}},
      {SYS_linkat, {Use::Link, 1, 0, 4, 3, 2}},
      {SYS_bind, {Use::Bind}},
      {SYS_connect, {Use::Connect}},
      // Programs fall back on older calls where a kernel lacks these.
      {kOpenat2, {Use::Unavailable}},
      {kIoUringSetup, {Use::Unavailable}},
      {SYS_open_by_handle_at, {Use::Unavailable}},
      {SYS_mount, {Use::Unavailable}},
      {SYS_umount2, {Use::Unavailable}},
      {SYS_chroot, {Use::Unavailable}},
      {SYS_pivot_root, {Use::Unavailable}},
  };
  return all;
}

bool watch_calls() {
  const sock_filter unavailable = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS);
  std::vector<sock_filter> steps = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0),
      unavailable,
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, kFirstUnknown, 0, 1),
      unavailable,
  };
  for (const auto& [number, form] : forms()) {
    steps.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<std::uint32_t>(number), 0, 1));
    steps.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRACE));
  }
  steps.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<unsigned short>(steps.size()), steps.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

}  // namespace allocsim::guard
