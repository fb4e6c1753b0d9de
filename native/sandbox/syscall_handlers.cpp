#include "sandbox/syscall_handlers.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>
#include <fstream>
#include <regex>
#include <sstream>

#include "sandbox/proc.hpp"
#include "sandbox/resolve.hpp"
#include "sandbox/syscall_table.hpp"

namespace allocsim::sandbox {
namespace {

constexpr std::streamsize kLongestShebang = 256;
constexpr int kIoprioProcess = 1;

class Diversion {
 public:
  Diversion(Tracee& call, const Sandbox& sandbox)
      : call_(call),
        shadow_(sandbox.shadow),
        files_(sandbox.files),
        network_(sandbox.network),
        neighbours_(sandbox.neighbours),
        ipc_(sandbox.ipc),
        rank_files_(sandbox.rank_files),
        form_(forms().at(call.number())),
        flags_(form_.flags < 0 ? 0 : call.flags(form_.flags)) {}

  void carry_out() {
    switch (form_.use) {
      case Use::Read: return static_cast<void>(read());
      case Use::ReadLink: return read_link();
      case Use::Execute: return execute();
      case Use::Stat: return stat();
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
      case Use::Write: return static_cast<void>(copy_if_deferred());
      case Use::Map: return map();
      case Use::Control: return control();
      case Use::Ioctl: return ioctl();
      case Use::Bind: return address(1, &Network::to_bind);
      case Use::Connect: return address(1, &Network::to_connect);
      case Use::SendTo: return address(4, &Network::to_send);
      case Use::SendMessage: return send_messages(1);
      case Use::SendMessages: return send_messages(static_cast<unsigned>(call_.flags(2)));
      case Use::WorkingFolder: return tell_working_folder();
      case Use::Signal: return signal(call_.flags(0));
      case Use::SignalByDescriptor: return signal_by_descriptor();
      case Use::Schedule: return schedule();
      case Use::Prioritize: return prioritize();
      case Use::Intrude: return intrude();
      case Use::GetIpc: return call_.answer(ipc_.get(call_));
      case Use::UseIpc: return ipc_.use(call_, form_.flags == kNone ? kNone : flags_);
      case Use::NameQueue: return call_.replace(0, ipc_.queue_for(text(0)));
      case Use::ChangeMachine:
        neighbours_.note_refusal("a change to the machine's power, clock, name or swap");
        throw Refusal{EPERM};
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
    Resolved found = resolve(shadow_, {call_.thread(), folder, name,
                                       follows_link || (name.back() == '/' && !writes), writes});
    if (neighbours_.hides(found.path)) throw Refusal{ENOENT};
    shadow_.follow_hard_link(found.path);
    return found;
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

  // Gives the path that was read, or an empty one if the call names no file.
  Path read() {
    if (names_nothing()) return "";
    if (const std::string name = text(form_.name); name.rfind(Network::kQuestions, 0) == 0) {
      call_.answer(answer(name.substr(std::strlen(Network::kQuestions))) ? 0 : -ENOENT);
      return "";
    }
    const Resolved found = first(follows(), false);
    point(found, shadow_.to_read(found.path));
    return found.path;
  }

  // "write ADDRESS" stands for a fault there, and "tick BIT" moves the ranks' clock. The network
  // has the other questions.
  bool answer(const std::string& question) {
    std::istringstream words(question);
    std::string kind;
    std::uint64_t number = 0;
    words >> kind >> number;
    if (kind == "write") return files_.handle_fault(call_.thread(), number);
    if (kind == "tick") {
      rank_files_.tick(static_cast<unsigned>(number));
      return true;
    }
    return network_.answer(call_.thread(), question);
  }

  // The links under /proc name the place of a copy.
  void read_link() {
    const Path path = read();
    if (path.rfind("/proc/", 0) != 0) return;
    static const std::regex own("^/proc/+(thread-)?self");
    const std::string place =
        target_of(std::regex_replace(path, own, proc_file(call_.thread(), "")));
    const Path seen = place[0] == '/' ? shadow_.name_of(place) : place;
    if (seen == place) return;
    const std::string shown = (seen.empty() ? "/" : seen).substr(0, call_.argument(form_.name + 2));
    call_.write(call_.argument(form_.name + 1), shown);
    call_.answer(static_cast<long>(shown.size()));
  }

  // The kernel would give a script's interpreter the place of the copy, to be its $0.
  void execute() {
    const Resolved found = first(true, false);
    const std::string place = shadow_.to_read(found.path);
    point(found, place);
    if (found.kernel_agrees && place == found.path) return;
    if (type_of(place) != S_IFREG || access(place.c_str(), X_OK) != 0) return;
    std::string start(kLongestShebang, '\0');
    std::ifstream(place).read(start.data(), kLongestShebang);
    static const std::regex shebang("^#![ \t]*([^ \t\n]+)[ \t]*([^\n]*?)[ \t]*\n");
    std::smatch words;
    if (!std::regex_search(start, words, shebang) || call_.argument(1) == 0) return;
    std::string list = bytes_of(call_.put(words[1]));
    if (words[2].length() > 0) list += bytes_of(call_.put(words[2]));
    list += bytes_of(call_.argument(0));
    for (Word at = call_.argument(1); call_.read<Word>(at) != 0;)
      list += call_.read(at += sizeof(Word), sizeof(Word));
    call_.replace(1, list + bytes_of(Word{0}));
    const Path interpreter =
        resolve(shadow_, {call_.thread(), AT_FDCWD, words[1], true, false}).path;
    call_.replace(0, shadow_.to_read(interpreter));
  }

  void stat() {
    if (call_.number() != SYS_fstat) read();
    if (!files_.has_aliases()) return;
    call_.on_success([&files = files_, place = call_.argument(form_.name + 1)](const Tracee& call) {
      auto status = call.read<struct stat>(place);
      files.disguise(status);
      call.write(place, bytes_of(status));
    });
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
      require_writable(shadow_.to_check_access(path.substr(0, path.rfind('/'))));
    }
    point(form_.name, shadow_.to_create(path));
  }

  // Whether what is written there goes to the kernel or to another process, and not into a file.
  bool is_shared(const std::string& place, std::uint32_t type) const {
    if (place.rfind("/proc/", 0) == 0 || place.rfind("/sys/", 0) == 0) return true;
    return (type == S_IFIFO || type == S_IFCHR || type == S_IFBLK) && shadow_.is_real(place);
  }

  void open(int flags) {
    const bool must_be_new = (flags & O_CREAT) != 0 && (flags & O_EXCL) != 0;
    const bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC) != 0;
    const Resolved found =
        first((flags & O_NOFOLLOW) == 0 && !must_be_new, writes || (flags & O_CREAT) != 0);
    const std::string place = shadow_.to_walk_through(found.path);
    const std::uint32_t type = type_of(place);
    rank_files_.note_open(found.path, flags);
    if (writes && !must_be_new && is_shared(place, type) && !neighbours_.may_write(place))
      return point(form_.name, "/dev/null");
    if (must_be_new || (type == 0 && (flags & O_CREAT) != 0) || (type == S_IFDIR && writes)) {
      return create(found.path);
    }
    if (type == S_IFDIR) return point(found, shadow_.to_list(found.path));
    if (type == 0 && writes && !shadow_.passes(found.path)) throw Refusal{errno};
    if (type == S_IFREG && !writes) files_.note_opened(place);
    if (type != S_IFREG || !writes) return point(found, place);
    require_writable(place);
    if ((flags & (O_ACCMODE | O_TRUNC)) == O_RDWR && shadow_.is_real(place) &&
        files_.defer(place)) {
      const int read_only = (flags & ~(O_ACCMODE | O_CREAT)) | O_RDONLY | kDeferred;
      call_.replace(form_.flags, static_cast<Word>(read_only));
      return point(found, place);
    }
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

  int descriptor() const { return call_.flags(form_.folder == kNone ? form_.name : form_.folder); }
  std::string opened() const { return place_of(call_.thread(), descriptor()); }

  bool copy_if_deferred() {
    const auto real = files_.deferred_file(call_.thread(), descriptor());
    if (real) {
      files_.copy_now(*real);
      call_.repeat();
    }
    return real.has_value();
  }

  // A real file can only have been opened for reading.
  void change_opened() {
    if (!copy_if_deferred() && shadow_.is_real(opened())) call_.answer(0);
  }

  // Some change a file through a read-only descriptor, as FS_IOC_SETFLAGS does.
  void ioctl() {
    if (_IOC_DIR(static_cast<unsigned>(call_.flags(1))) != _IOC_WRITE || copy_if_deferred()) return;
    const std::string place = opened();
    const std::uint32_t type = shadow_.is_real(place) ? type_of(place) : 0;
    if (type == S_IFREG || type == S_IFDIR) throw Refusal{EOPNOTSUPP};
  }

  // A deferred file is mapped read-only, and the first write shows as a fault.
  void map() {
    const std::string place = opened();
    if (!shadow_.is_real(place)) return;
    Sharing& sharing = files_.sharing_of(place);
    sharing.is_mapped = true;
    if ((call_.flags(2) & PROT_WRITE) != 0 && files_.deferred_file(call_.thread(), descriptor())) {
      sharing.is_mapped_to_write = true;
      call_.replace(2, Word{PROT_READ});
    }
  }

  // SQLite takes write locks also where it writes nothing. While only one process does, a read
  // lock stands in for each.
  void control() {
    const auto real = files_.deferred_file(call_.thread(), descriptor());
    if (!real) return;
    if (call_.flags(1) == F_GETFL) {
      const int flags = info_of(call_.thread(), descriptor()).flags;
      return call_.answer((flags & ~(kDeferred | O_CLOEXEC)) | O_RDWR);
    }
    auto lock = call_.read<struct flock>(call_.argument(2));
    if (lock.l_type != F_WRLCK) return;
    pid_t& locker = files_.sharing_of(*real).locker;
    const pid_t process = process_of(call_.thread());
    const bool is_taken =
        locker != 0 && locker != process && !descriptors_of(locker, *real).empty();
    if (is_taken) return static_cast<void>(copy_if_deferred());
    locker = process;
    lock.l_type = F_RDLCK;
    call_.replace(2, bytes_of(lock));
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

  Socket socket() const { return {call_.thread(), call_.flags(0)}; }

  std::string read_address(Word place, unsigned size) const {
    return call_.read(place, std::min<std::size_t>(size, sizeof(sockaddr_storage)));
  }

  void address(int index, std::string (Network::*choose)(Socket, const std::string&)) {
    if (call_.argument(index) == 0) return;
    const std::string given =
        read_address(call_.argument(index), static_cast<unsigned>(call_.flags(index + 1)));
    const std::string chosen = (network_.*choose)(socket(), given);
    if (chosen == given) return;
    call_.replace(index, chosen);
    call_.replace(index + 1, Word{chosen.size()});
  }

  void send_messages(unsigned count) {
    for (unsigned index = 0; index < std::min<unsigned>(count, IOV_MAX); ++index) {
      const auto message = call_.read<msghdr>(call_.argument(1) + (index * sizeof(mmsghdr)));
      if (message.msg_name == nullptr || message.msg_namelen == 0) continue;
      network_.to_send(socket(),
                       read_address(reinterpret_cast<Word>(message.msg_name), message.msg_namelen));
    }
  }

  void tell_working_folder() {
    const std::string place = place_of(call_.thread(), AT_FDCWD);
    const Path seen = shadow_.name_of(place);
    if (seen == place || seen.empty()) return;
    if (seen.size() >= call_.argument(1)) throw Refusal{ERANGE};
    call_.write(call_.argument(0), seen + '\0');
    call_.answer(static_cast<long>(seen.size()) + 1);
  }

  void signal(pid_t target) {
    if (!neighbours_.may_signal(call_.thread(), target, flags_)) call_.answer(0);
  }

  void signal_by_descriptor() {
    const pid_t target = info_of(call_.thread(), descriptor()).process;
    if (target == 0) throw Refusal{EBADF};
    if (target > 0) signal(target);
  }

  void schedule() {
    const bool only_reads = call_.number() == SYS_prlimit64 && call_.argument(2) == 0;
    if (!only_reads && !neighbours_.may_change(call_.flags(form_.name))) call_.answer(0);
  }

  // These can also name a process group, or all of a user's processes.
  void prioritize() {
    if (call_.flags(0) == (call_.number() == SYS_setpriority ? PRIO_PROCESS : kIoprioProcess))
      return schedule();
    neighbours_.note_refusal("a change to the priority of a group of processes");
    call_.answer(0);
  }

  void intrude() {
    if (!neighbours_.may_change(call_.flags(form_.name))) throw Refusal{EPERM};
  }

  Tracee& call_;
  Shadow& shadow_;
  OpenFiles& files_;
  Network& network_;
  Neighbours& neighbours_;
  Ipc& ipc_;
  RankFiles& rank_files_;
  SyscallForm form_;
  int flags_;
};

}  // namespace

void divert(Tracee& call, const Sandbox& sandbox) {
  if (forms().count(call.number()) == 0) return call.answer(-ENOSYS);
  try {
    Diversion(call, sandbox).carry_out();
  } catch (const Refusal& refusal) {
    call.answer(-refusal.error);
  }
}

}  // namespace allocsim::sandbox
