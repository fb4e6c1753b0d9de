#include "sandbox/proc.hpp"

#include <fcntl.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "sandbox/shadow.hpp"

namespace allocsim::sandbox {

std::string proc_file(pid_t thread, const std::string& name) {
  return "/proc/" + std::to_string(thread) + "/" + name;
}

std::string place_of(pid_t thread, int descriptor) {
  const std::string entry = descriptor == AT_FDCWD ? "cwd" : "fd/" + std::to_string(descriptor);
  return target_of(proc_file(thread, entry));
}

std::string status_of(pid_t thread, const std::string& field) {
  std::ifstream status(proc_file(thread, "status"));
  for (std::string line; std::getline(status, line);) {
    if (line.rfind(field + ":\t", 0) == 0) return line.substr(field.size() + 2);
  }
  return "";
}

pid_t process_of(pid_t thread) {
  const std::string process = status_of(thread, "Tgid");
  return process.empty() ? thread : std::stoi(process);
}

std::vector<int> descriptors_of(pid_t thread, const std::string& place) {
  std::vector<int> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(proc_file(thread, "fd"), error), end; entry != end;
       entry.increment(error)) {
    if (target_of(entry->path()) == place) found.push_back(std::stoi(entry->path().filename()));
  }
  return found;
}

DescriptorInfo info_of(pid_t thread, int descriptor) {
  DescriptorInfo info;
  std::ifstream file(proc_file(thread, "fdinfo/" + std::to_string(descriptor)));
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string key;
    words >> key;
    if (key == "pos:") words >> info.position;
    if (key == "Pid:") words >> info.process;
    if (key == "flags:") words >> std::oct >> info.flags;
    // Such as "lock: 1: POSIX ADVISORY READ 4711 fe:00:1234 0 EOF".
    std::string other;
    std::string access;
    std::string last;
    if (Lock lock{}; key == "lock:" && words >> other >> lock.kind >> other >> access >> other >>
                                           other >> lock.start >> last) {
      lock.is_exclusive = access == "WRITE";
      lock.length = last == "EOF" ? 0 : std::stol(last) - lock.start + 1;
      info.locks.push_back(lock);
    }
  }
  return info;
}

std::vector<Mapping> mappings_of(pid_t thread) {
  std::vector<Mapping> found;
  std::ifstream file(proc_file(thread, "maps"));
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    Mapping& mapping = found.emplace_back();
    char dash = 0;
    std::string access;
    std::string other;
    words >> std::hex >> mapping.start >> dash >> mapping.end >> access >> mapping.offset >>
        other >> other >> std::ws;
    std::getline(words, mapping.place);
    mapping.is_writable = access.find('w') != std::string::npos;
    mapping.is_shared = access.find('s') != std::string::npos;
  }
  return found;
}

}  // namespace allocsim::sandbox
