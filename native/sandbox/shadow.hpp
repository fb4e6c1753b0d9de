// The file system as the command sees it: the real one, with the command's own changes laid over
// it. Those are kept in a folder of the same layout, and nothing outside that folder is ever
// changed.
//
// Three rare things work differently. A folder that is open already lists its old entries after a
// file is added or removed there. fchmod does nothing on a file that was opened only for reading.
// A large file that is opened, deleted and only then written to refuses the write.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <ostream>
#include <string>
#include <vector>

#include "sandbox/file_marks.hpp"

namespace allocsim::sandbox {

// A call that must fail with this errno.
struct Refusal : std::exception {
  explicit Refusal(int number) : error(number) {}
  int error;
};

// Throws a Refusal if a call's result says that it failed.
void must(long result);

// An absolute path as the command sees it, with no dots and no link before its last name. The root
// is the empty one.
using Path = std::string;

class Shadow {
 public:
  // Paths that match one of the patterns are left to the real file system.
  Shadow(std::string folder, std::vector<std::string> passing);

  // The file in which the command's processes find the marks.
  std::string marks_file() const { return folder_ + "-marks"; }
  void mark(const std::string& place, FileMarks::Mark mark);
  bool has_mark(const std::string& place, FileMarks::Mark mark) const;

  bool passes(const Path& path) const;
  Path seen_as(const std::string& place) const;
  // As seen_as, for a place that is held open. A real one may have been renamed since.
  Path name_of(const std::string& place) const;
  bool is_real(const std::string& place) const;

  // Each returns the real location on which the call should act, for a path that the command named.
  std::string to_read(const Path& path);
  std::string to_walk_through(const Path& path) const;
  std::string to_check_access(const Path& path) const;
  std::string to_enter(const Path& path);
  std::string to_list(const Path& path);
  std::string to_create(const Path& path);
  std::string to_change(const Path& path, bool keeps_content);

  // If another name of the same real file has a copy, this one is made a link to that.
  void follow_hard_link(const Path& path);

  void remove(const Path& path, int flags);
  void rename(const Path& from, const Path& to, unsigned flags);

  // A letter and a path for each change, with a NUL after each.
  // The letter F, with no path, says that the folder ran out of space.
  void list_changes(std::ostream& out) const;

  // Called with a real file's place and with that of its new copy.
  std::function<void(const std::string&, const std::string&)> on_copy;
  // Called with each path that the command may change, looks up, or lists.
  std::function<void(const Path&)> on_write = [](const Path&) {};
  std::function<void(const Path&, bool is_missing)> on_look = [](const Path&, bool) {};
  std::function<void(const Path&)> on_list = [](const Path&) {};

 private:
  // A name that has a node exists just if it does in the shadow's folder. It is there as the
  // command's own, or as an empty stand-in for `real`. A folder shows those of `real`'s names that
  // have no node.
  struct Node {
    std::string real;
    std::map<std::string, Node> children;
    std::string copied_from;
    bool has_own_mode = false;  // Of a folder.
  };

  struct Found {
    const Node* node;  // The deepest one on the way.
    std::string rest;
  };

  std::string shared_copy_of(const std::string& real) const;
  void mark_replaced(const Path& path, bool moves_children);
  Found find(const Path& path) const;
  Node& settle(const Path& path);
  void settle_all_in(const Path& path);
  Node& settle_child(Node& parent, const Path& parent_path, const std::string& name);
  void note_names(const Node& node, const Path& path);
  void list_changes(std::ostream& out, const Node& node, const Path& path) const;

  std::string folder_;
  std::vector<std::string> passing_;
  FileMarks* marks_;
  Node root_{"/", {}, "", false};
  std::map<std::string, Path> renamed_;  // By real place.
  bool has_linked_copies_ = false;
  bool ran_out_of_space_ = false;
};

// The file's type as in st_mode, or 0 if it can't be had. A link is not followed.
std::uint32_t type_of(const std::string& place);

// A symbolic link's target, which is empty for any other file.
std::string target_of(const std::string& place);

}  // namespace allocsim::sandbox
