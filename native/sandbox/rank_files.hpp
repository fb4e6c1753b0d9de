// The ranks of a job run one after another, but see each other's files as if they ran at once.
//
// They share a clock, which ticks wherever real ranks would wait for each other. What one rank has
// written by a tick appears for the others at that tick. Each rank has a folder, with a hard link
// to each such file and two lists. Their entries are a time, a space, a letter and a path.
//
// - "written": R for the file whose link has the entry's number, or A if the rank appended to it.
//   F for a folder, and D for a removal.
// - "sought": P for a path that was missing or another rank's, L for a folder that was listed, and
//   O for a file that some rank wrote and this one opened to read.
#pragma once

#include <cstdint>
#include <fstream>
#include <map>
#include <set>
#include <string>

#include "sandbox/shadow.hpp"

namespace allocsim::sandbox {

class RankFiles {
 public:
  // The other ranks' folders lie beside this one's. With no folder, it does nothing.
  RankFiles(Shadow& shadow, std::string folder);

  // Adds one at this bit of the clock, and clears those below. So ranks that took unequal numbers
  // of steps agree again at a barrier.
  void tick(unsigned bit);
  void note_open(const Path& path, int flags);
  void finish();

 private:
  struct Write {
    char kind;
    Path path;
    std::string link;
  };

  void read_others();
  void publish();
  void receive(const Write& write);

  Shadow& shadow_;
  std::string folder_;
  std::uint64_t now_ = 0;
  std::multimap<std::uint64_t, Write> due_;
  std::set<Path> touched_, own_, received_, appended_;
  std::map<std::string, std::uint64_t> sought_;
  std::ofstream written_;
  std::size_t count_ = 0;
};

}  // namespace allocsim::sandbox
