#include "guard/calls.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

#include "guard/resolve.hpp"
#include "guard/watched.hpp"

namespace allocsim::guard {
namespace {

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

void divert(Tracee& call, Shadow& shadow) {
  if (forms().count(call.number()) == 0) return call.answer(-ENOSYS);
  try {
    Diversion(call, shadow).carry_out();
  } catch (const Refusal& refusal) {
    call.answer(-refusal.error);
  }
}

}  // namespace allocsim::guard
