#include "guard/calls.hpp"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <map>
#include <vector>

#include "guard/resolve.hpp"

namespace allocsim::guard {
namespace {

enum class Use : std::uint8_t {
  Read,
  Enter,
  Open,
  Truncate,
  Create,
  Change,
  ChangeOpened,
  Unlink,
  RemoveFolder,
  Rename,
  Link,
  Bind,
  Connect,
  WorkingFolder,
  Unavailable,
};

constexpr int kNone = -1;
constexpr int kNeverFollows = -2;
// Headers older than the kernel lack these.
constexpr long kIoUringSetup = 425, kOpenat2 = 437, kFaccessat2 = 439, kFchmodat2 = 452;
// A later call may change files in a way that isn't known here.
constexpr std::uint32_t kFirstUnknown = 463;

// Which arguments hold what.
struct Form {
  Use use;
  int name = 0;
  int folder = kNone;
  int flags = kNone;
  int second_name = kNone;
  int second_folder = kNone;
};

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

class Diversion {
 public:
  Diversion(Tracee& call, Shadow& shadow)
      : call_(call),
        shadow_(shadow),
        form_(forms().at(call.number())),
        flags_(form_.flags < 0 ? 0 : call.flags(form_.flags)) {}

  void carry_out() {
    switch (form_.use) {
      case Use::Read: return read();
      case Use::Enter: return enter();
      case Use::Open: return open(flags_);
      case Use::Truncate: return open(O_CREAT | O_WRONLY | O_TRUNC);
      case Use::Create: return create(first(false, true).path);
      case Use::Change: return change();
      case Use::ChangeOpened: return change_opened();
      case Use::Unlink: return remove(flags_);
      case Use::RemoveFolder: return remove(AT_REMOVEDIR);
      case Use::Rename: return rename();
      case Use::Link: return link();
      case Use::Bind: return name_socket(true);
      case Use::Connect: return name_socket(false);
      case Use::WorkingFolder: return tell_working_folder();
      case Use::Unavailable: throw Refusal{ENOSYS};
    }
  }

 private:
  std::string text(int index) const { return call_.read_text(call_.argument(index)); }
  bool names_nothing() const { return call_.argument(form_.name) == 0 || text(form_.name).empty(); }
  bool follows() const {
    return form_.flags != kNeverFollows && (flags_ & AT_SYMLINK_NOFOLLOW) == 0;
  }

  Resolved look_up(int name_index, int folder_index, bool follows_link, bool writes) const {
    const std::string name = text(name_index);
    if (name.empty()) throw Refusal{ENOENT};
    const int folder = folder_index == kNone ? AT_FDCWD : call_.flags(folder_index);
    return resolve(shadow_, {call_.thread(), folder, name,
                             follows_link || (name.back() == '/' && !writes), writes});
  }

  Resolved first(bool follows_link, bool writes) const {
    return look_up(form_.name, form_.folder, follows_link, writes);
  }
  Path second() const { return look_up(form_.second_name, form_.second_folder, false, true).path; }

  void point(int index, const std::string& place) {
    call_.replace(index, text(index).back() == '/' ? place + '/' : place);
  }

  void point(const Resolved& found, const std::string& place) {
    if (!found.kernel_agrees || place != found.path) point(form_.name, place);
  }

  void read() {
    if (names_nothing()) return;
    const Resolved found = first(follows(), false);
    point(found, shadow_.to_read(found.path));
  }

  void enter() {
    const Resolved found = first(true, false);
    point(found, shadow_.to_enter(found.path));
  }

  // A copy is ours to write, but a script must get the refusal that the real one would give.
  void require_writable(const std::string& place) const {
    if (!shadow_.passes(place) && access(place.c_str(), W_OK) != 0) throw Refusal{errno};
  }

  void create(const Path& path) {
    if (type_of(shadow_.to_walk_through(path)) == 0) {
      require_writable(shadow_.to_walk_through(path.substr(0, path.rfind('/'))));
    }
    point(form_.name, shadow_.to_create(path));
  }

  void open(int flags) {
    const bool must_be_new = (flags & O_CREAT) != 0 && (flags & O_EXCL) != 0;
    const bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC) != 0;
    const Resolved found =
        first((flags & O_NOFOLLOW) == 0 && !must_be_new, writes || (flags & O_CREAT) != 0);
    const std::string place = shadow_.to_walk_through(found.path);
    const std::uint32_t type = type_of(place);
    if (must_be_new || (type == 0 && (flags & O_CREAT) != 0) || (type == S_IFDIR && writes)) {
      return create(found.path);
    }
    if (type == S_IFDIR) return point(found, shadow_.to_list(found.path));
    if (type == 0 && writes && !shadow_.passes(found.path)) throw Refusal{errno};
    if (type != S_IFREG || !writes) return point(found, place);
    require_writable(place);
    point(found, shadow_.to_change(found.path, (flags & O_TRUNC) == 0));
  }

  void change() {
    if (form_.folder != kNone && names_nothing()) return change_opened();
    const Resolved found = first(follows(), true);
    const std::uint32_t type = type_of(shadow_.to_walk_through(found.path));
    // A device or the like has no copy, so it is left as it is.
    if (type != 0 && type != S_IFREG && type != S_IFDIR && type != S_IFLNK) return call_.answer(0);
    point(found, shadow_.to_change(found.path, true));
  }

  // A real file can only have been opened for reading.
  void change_opened() {
    const std::string place = place_of(call_.thread(), call_.flags(0));
    const bool is_real =
        place[0] == '/' && shadow_.seen_as(place) == place && !shadow_.passes(place);
    if (is_real) call_.answer(0);
  }

  void remove(int flags) {
    const std::string name = "/" + text(form_.name);
    if (name.substr(name.rfind('/')) == "/.") throw Refusal{EINVAL};
    shadow_.remove(first(false, true).path, flags);
    call_.answer(0);
  }

  void rename() {
    const Path from = first(false, true).path;
    shadow_.rename(from, second(), static_cast<unsigned>(flags_));
    call_.answer(0);
  }

  // A link to a real file would be a way to change it, so it is made to a copy.
  void link() {
    const Path from = first((flags_ & AT_SYMLINK_FOLLOW) != 0, true).path;
    const Path to = second();
    const bool is_unnamed = from.rfind("/proc/", 0) == 0;
    if (!is_unnamed && shadow_.passes(from) != shadow_.passes(to)) throw Refusal{EXDEV};
    point(form_.name, shadow_.to_change(from, true));
    point(form_.second_name, shadow_.to_create(to));
  }

  void name_socket(bool is_new) {
    constexpr std::size_t kHead = offsetof(sockaddr_un, sun_path);
    const auto size = static_cast<unsigned>(call_.flags(2));
    if (size <= kHead || size > sizeof(sockaddr_un)) return;
    const std::string address = call_.read(call_.argument(1), size) + '\0';
    const std::string name = &address[kHead];
    if (address[0] != AF_UNIX || name.empty()) return;
    const Path path = resolve(shadow_, {call_.thread(), AT_FDCWD, name, !is_new, is_new}).path;
    const std::string place = is_new ? shadow_.to_create(path) : shadow_.to_read(path);
    if (kHead + place.size() >= sizeof(sockaddr_un)) throw Refusal{ENAMETOOLONG};
    call_.replace(1, address.substr(0, kHead) + place);
    call_.replace(2, Word{kHead + place.size() + 1});
  }

  void tell_working_folder() {
    const std::string place = place_of(call_.thread(), AT_FDCWD);
    const Path seen = shadow_.seen_as(place);
    if (seen == place || seen.empty()) return;
    if (seen.size() >= call_.argument(1)) throw Refusal{ERANGE};
    call_.write(call_.argument(0), seen + '\0');
    call_.answer(static_cast<long>(seen.size()) + 1);
  }

  Tracee& call_;
  Shadow& shadow_;
  Form form_;
  int flags_;
};

}  // namespace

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

void divert(Tracee& call, Shadow& shadow) {
  if (forms().count(call.number()) == 0) return call.answer(-ENOSYS);
  try {
    Diversion(call, shadow).carry_out();
  } catch (const Refusal& refusal) {
    call.answer(-refusal.error);
  }
}

}  // namespace allocsim::guard
