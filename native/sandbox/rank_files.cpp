#include "sandbox/rank_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <utility>

namespace allocsim::sandbox {

namespace fs = std::filesystem;

RankFiles::RankFiles(Shadow& shadow, std::string folder)
    : shadow_(shadow), folder_(std::move(folder)) {
  if (folder_.empty()) return;
  read_others();
  written_.open(folder_ + "/written");
  shadow.on_write = [this](const Path& path) {
    if (path.rfind("/dev/", 0) != 0 && path.find("/__pycache__") == Path::npos)
      touched_.insert(path);
  };
  shadow.on_look = [this](const Path& path, bool is_missing) {
    if (now_ > 0 && (is_missing || received_.count(path) > 0)) sought_['P' + path] = now_;
  };
  shadow.on_list = [this](const Path& path) {
    if (now_ > 0) sought_['L' + path] = now_;
  };
}

void RankFiles::read_others() {
  for (const fs::path other : fs::directory_iterator(fs::path(folder_).parent_path())) {
    std::ifstream list(other / "written");
    Write write{};
    std::uint64_t time = 0;
    for (int number = 0; list >> time >> write.kind && getline(list, write.path, '\0');) {
      write.link = other / std::to_string(number++);
      due_.emplace(time, write);
    }
  }
}

void RankFiles::tick(unsigned bit) {
  if (folder_.empty() || bit >= 64) return;
  publish();
  now_ = ((now_ >> bit) + 1) << bit;
  for (; !due_.empty() && due_.begin()->first < now_; due_.erase(due_.begin())) {
    try {
      receive(due_.begin()->second);
    } catch (const Refusal&) {  // NOLINT(bugprone-empty-catch): its folder is gone here.
    }
  }
  touched_.clear();
}

void RankFiles::note_open(const Path& path, int flags) {
  if (folder_.empty()) return;
  if ((flags & O_APPEND) != 0) appended_.insert(path);
  if ((flags & O_ACCMODE) == O_RDONLY && own_.count(path) + received_.count(path) > 0)
    sought_['O' + path] = now_;
}

void RankFiles::publish() {
  for (const Path& path : std::exchange(touched_, {})) {
    const std::string place = shadow_.to_walk_through(path);
    const std::uint32_t type = type_of(place);
    if (type != 0 && shadow_.is_real(place)) continue;
    const bool is_file = type == S_IFREG || type == S_IFLNK;
    if (is_file && link(place.c_str(), (folder_ + "/" + std::to_string(count_)).c_str()) != 0)
      continue;
    char kind = type == S_IFDIR ? 'F' : 'D';
    if (is_file) kind = appended_.count(path) > 0 ? 'A' : 'R';
    written_ << now_ << ' ' << kind << path << '\0';
    ++count_;
    if (type == 0) own_.erase(path);
    if (type != 0) own_.insert(path);
  }
}

// Where two ranks write one file, each keeps its own.
void RankFiles::receive(const Write& write) {
  const std::uint32_t type = type_of(shadow_.to_walk_through(write.path));
  if (own_.count(write.path) > 0 || type == S_IFDIR) return;
  if (type != 0 && (write.kind != 'D' || received_.erase(write.path) > 0))
    shadow_.remove(write.path, 0);
  if (write.kind == 'D') return;
  const std::string place = shadow_.to_create(write.path);
  must(write.kind == 'F' ? mkdir(place.c_str(), ACCESSPERMS)
                         : link(write.link.c_str(), place.c_str()));
  received_.insert(write.path);
}

void RankFiles::finish() {
  if (folder_.empty()) return;
  publish();
  written_.close();
  std::ofstream list(folder_ + "/sought");
  for (const auto& [what, time] : sought_) list << time << ' ' << what << '\0';
}

}  // namespace allocsim::sandbox
