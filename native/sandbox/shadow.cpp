#include "sandbox/shadow.hpp"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "sandbox/copy.hpp"

namespace allocsim::sandbox {
namespace {

namespace fs = std::filesystem;

constexpr unsigned kExchange = 2;
constexpr std::uintmax_t kLeastFreeSpace = 1 << 20;

void must(const std::error_code& error) {
  if (error) throw Refusal{error.value()};
}

std::string joined(const std::string& folder, const std::string& rest) {
  return folder == "/" && !rest.empty() ? rest : folder + rest;
}

mode_t mode_of(const std::string& place) {
  struct stat status{};
  return stat(place.c_str(), &status) == 0 ? status.st_mode & ALLPERMS : 0;
}

// Where the file can't have all its room, the marks stay private and every call is traced.
FileMarks* new_marks(const std::string& place) {
  rlimit largest{};
  getrlimit(RLIMIT_FSIZE, &largest);
  const int file = open(place.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR);
  const bool is_shared =
      largest.rlim_cur >= sizeof(FileMarks) && posix_fallocate(file, 0, sizeof(FileMarks)) == 0;
  if (!is_shared) unlink(place.c_str());
  void* memory = mmap(nullptr, sizeof(FileMarks), PROT_READ | PROT_WRITE,
                      is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, file, 0);
  close(file);
  if (memory == MAP_FAILED) throw Refusal{errno};
  auto* marks = static_cast<FileMarks*>(memory);
  struct stat proc{};
  stat("/proc/self", &proc);
  marks->proc = proc.st_dev;
  return marks;
}

bool look_alike(const std::string& one, const std::string& other) {
  std::error_code error;
  return mode_of(one) == mode_of(other) &&
         fs::file_size(one, error) == fs::file_size(other, error) &&
         fs::last_write_time(one, error) == fs::last_write_time(other, error);
}

}  // namespace

void must(long result) {
  if (result < 0) throw Refusal{errno};
}

std::uint32_t type_of(const std::string& place) {
  struct stat status{};
  return lstat(place.c_str(), &status) == 0 ? status.st_mode & S_IFMT : 0;
}

std::string target_of(const std::string& place) {
  std::error_code ignored;
  return fs::read_symlink(place, ignored);
}

Shadow::Shadow(std::string folder, std::vector<std::string> passing)
    : folder_(std::move(folder)), passing_(std::move(passing)), marks_(new_marks(marks_file())) {
  mark("/", FileMarks::kChanged);
  mark(folder_, FileMarks::kChanged);
}

void Shadow::mark(const std::string& place, FileMarks::Mark mark) {
  struct stat status{};
  if (lstat(place.c_str(), &status) == 0) marks_->set(status, mark);
}

bool Shadow::has_mark(const std::string& place, FileMarks::Mark mark) const {
  struct stat status{};
  return lstat(place.c_str(), &status) == 0 && marks_->has(status, mark);
}

// Before the command changes what a path names, or with `moves_children` what lies below it.
void Shadow::mark_replaced(const Path& path, bool moves_children) {
  mark(path, FileMarks::kChanged);
  const std::uint32_t type = type_of(path);
  if (type == S_IFLNK || (type == S_IFDIR && moves_children)) marks_->has_new_paths = true;
}

bool Shadow::passes(const Path& path) const {
  return path == marks_file() ||
         std::any_of(passing_.begin(), passing_.end(), [&](const std::string& pattern) {
           return fnmatch(pattern.c_str(), path.c_str(), 0) == 0;
         });
}

Path Shadow::seen_as(const std::string& place) const {
  if (place == folder_ || place == "/") return "";
  return place.rfind(folder_ + "/", 0) == 0 ? place.substr(folder_.size()) : place;
}

Path Shadow::name_of(const std::string& place) const {
  for (std::size_t end = place.size(); end != 0 && end != std::string::npos && !renamed_.empty();
       end = place.rfind('/', end - 1)) {
    const auto found = renamed_.find(place.substr(0, end));
    if (found != renamed_.end() && is_real(place)) return found->second + place.substr(end);
  }
  return seen_as(place);
}

bool Shadow::is_real(const std::string& place) const {
  return place[0] == '/' && seen_as(place) == place && !passes(place);
}

Shadow::Found Shadow::find(const Path& path) const {
  const Node* node = &root_;
  std::size_t start = 0;
  while (start < path.size()) {
    const std::size_t end = std::min(path.find('/', start + 1), path.size());
    const auto child = node->children.find(path.substr(start + 1, end - start - 1));
    if (child == node->children.end()) break;
    node = &child->second;
    start = end;
  }
  return {node, path.substr(start)};
}

std::string Shadow::to_walk_through(const Path& path) const {
  const auto [node, rest] = find(path);
  return node->real.empty() ? folder_ + path : joined(node->real, rest);
}

// Picks the real file or its copy. A changed folder must show new times, as Python finds new
// modules by them. A moved file must keep its identity.
std::string Shadow::to_read(const Path& path) {
  const auto [node, rest] = find(path);
  const bool has_changed =
      rest.empty() && (!node->children.empty() || node->has_own_mode) && !passes(path);
  if (has_changed) return folder_ + path;
  const std::string place = to_walk_through(path);
  return place != path && type_of(place) == S_IFDIR ? to_enter(path) : place;
}

// Picks the file for access(). A folder's stand-in is always writable, so the real folder is used
// until its mode changes.
std::string Shadow::to_check_access(const Path& path) const {
  const auto [node, rest] = find(path);
  return rest.empty() && node->has_own_mode ? folder_ + path : to_walk_through(path);
}

// Picks the folder for chdir(). It must reveal the path that led to it, as later calls are relative
// to that.
std::string Shadow::to_enter(const Path& path) {
  const std::string place = to_walk_through(path);
  return seen_as(place) == path ? place : to_create(path);
}

std::string Shadow::to_list(const Path& path) {
  on_list(path);
  if (to_read(path) == path || passes(path)) return path;
  settle_all_in(path);
  return folder_ + path;
}

void Shadow::settle_all_in(const Path& path) {
  Node& node = settle(path);
  std::error_code error;
  for (fs::directory_iterator entry(node.real, error), end; entry != end; entry.increment(error)) {
    settle_child(node, path, entry->path().filename());
  }
  if (!node.real.empty()) must(error);
}

std::string Shadow::to_create(const Path& path) {
  if (passes(path)) return path;
  on_write(path);
  settle(path);
  return folder_ + path;
}

std::string Shadow::to_change(const Path& path, bool keeps_content) {
  if (passes(path)) return path;
  on_write(path);
  Node& node = settle(path);
  std::string own = folder_ + path;
  if (node.real.empty()) return own;
  mark_replaced(node.real, true);
  if (type_of(own) == S_IFDIR) {
    // Once it is read-only, no stand-in could be added to it.
    settle_all_in(path);
    node.has_own_mode = true;
    return own;
  }
  try {
    if (keeps_content && type_of(node.real) == S_IFREG) copy_content(node.real, own);
  } catch (const Refusal& refusal) {
    ran_out_of_space_ |= refusal.error == ENOSPC || refusal.error == EDQUOT;
    throw;
  }
  chmod(own.c_str(), mode_of(node.real));
  node.copied_from = std::exchange(node.real, "");
  has_linked_copies_ |= link(own.c_str(), shared_copy_of(node.copied_from).c_str()) == 0;
  on_copy(node.copied_from, own);
  return own;
}

// Where the copy of a file with several names is found, beside the shadow's folder.
std::string Shadow::shared_copy_of(const std::string& real) const {
  struct stat status{};
  if (lstat(real.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_nlink < 2)
    return "";
  return folder_ + "-" + std::to_string(status.st_dev) + "-" + std::to_string(status.st_ino);
}

void Shadow::follow_hard_link(const Path& path) {
  if (!has_linked_copies_ || passes(path)) return;
  const std::string real = to_walk_through(path);
  const std::string copy = is_real(real) ? shared_copy_of(real) : "";
  if (type_of(copy) == 0) return;
  Node& node = settle(path);
  const std::string own = folder_ + path;
  must(unlink(own.c_str()));
  must(link(copy.c_str(), own.c_str()));
  node.copied_from = std::exchange(node.real, "");
  on_copy(node.copied_from, own);
}

void Shadow::remove(const Path& path, int flags) {
  // A program that finds no space often removes what it wrote, and so hides the cause.
  std::error_code ignored;
  ran_out_of_space_ |= fs::space(folder_, ignored).available < kLeastFreeSpace;
  if (passes(path)) return must(unlinkat(AT_FDCWD, path.c_str(), flags));
  on_write(path);
  Node& node = settle(path);
  mark_replaced(path, false);
  if ((flags & AT_REMOVEDIR) != 0 && type_of(folder_ + path) == S_IFDIR) settle_all_in(path);
  must(unlinkat(AT_FDCWD, (folder_ + path).c_str(), flags));
  node = {};
}

void Shadow::rename(const Path& from, const Path& to, unsigned flags) {
  if (passes(from) != passes(to)) throw Refusal{EXDEV};
  const std::string source = to_create(from);
  const std::string target = to_create(to);
  if (!passes(to) && type_of(target) == S_IFDIR) settle_all_in(to);
  for (const Path& path : {from, to}) {
    if (!passes(path)) mark_replaced(path, true);
  }
  must(syscall(SYS_renameat2, AT_FDCWD, source.c_str(), AT_FDCWD, target.c_str(), flags));
  if (passes(from)) return;
  std::swap(settle(from), settle(to));
  if ((flags & kExchange) == 0 && from != to) settle(from) = {};
  for (const Path& path : {from, to}) note_names(settle(path), path);
}

void Shadow::note_names(const Node& node, const Path& path) {
  const std::string& real = node.real.empty() ? node.copied_from : node.real;
  if (!real.empty()) renamed_[real] = path;
  on_write(path);
  for (const auto& [name, child] : node.children) note_names(child, fs::path(path) / name);
}

Shadow::Node& Shadow::settle(const Path& path) {
  Node* node = &root_;
  for (std::size_t start = 0; start < path.size();) {
    const std::size_t end = std::min(path.find('/', start + 1), path.size());
    node = &settle_child(*node, path.substr(0, start), path.substr(start + 1, end - start - 1));
    start = end;
  }
  return *node;
}

Shadow::Node& Shadow::settle_child(Node& parent, const Path& parent_path, const std::string& name) {
  if (const auto known = parent.children.find(name); known != parent.children.end())
    return known->second;
  const std::string own = folder_ + parent_path + "/" + name;
  std::string real = joined(parent.real, "/" + name);
  const std::uint32_t type = parent.real.empty() ? 0 : type_of(real);
  if (type == S_IFLNK) must(symlink(target_of(real).c_str(), own.c_str()));
  if (type == 0 || type == S_IFLNK) return parent.children[name];
  must(type == S_IFDIR ? mkdir(own.c_str(), 0700) : mknod(own.c_str(), S_IFREG | 0600, 0));
  if (type == S_IFDIR) chmod(own.c_str(), mode_of(real) | S_IRWXU);
  // A stand-in is empty, and a folder with a node lists other names than the real one.
  mark(own, FileMarks::kChanged);
  if (type == S_IFDIR) mark(real, FileMarks::kChanged);
  return parent.children[name] = {std::move(real), {}, "", false};
}

void Shadow::list_changes(std::ostream& out) const {
  if (ran_out_of_space_) out << 'F' << '\0';
  list_changes(out, root_, "");
}

void Shadow::list_changes(std::ostream& out, const Node& node, const Path& path) const {
  for (const auto& [name, child] : node.children) {
    const Path inner = fs::path(path + '/') / name;
    const std::uint32_t before = type_of(inner);
    const std::uint32_t after = type_of(folder_ + inner);
    if (child.copied_from == inner && look_alike(inner, folder_ + inner)) continue;
    if (child.real == inner) {
      const bool has_new_mode = (mode_of(inner) | S_IRWXU) != mode_of(folder_ + inner);
      if (child.has_own_mode && has_new_mode) out << 'M' << inner << '\0';
      list_changes(out, child, inner);
    } else if (before != after ||
               (after != 0 &&
                (after != S_IFLNK || target_of(inner) != target_of(folder_ + inner)))) {
      const char change = before == 0 ? 'A' : 'M';
      out << (after == 0 ? 'D' : change) << inner << '\0';
    }
  }
}

}  // namespace allocsim::sandbox
