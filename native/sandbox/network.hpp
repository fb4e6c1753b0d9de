// Which sockets the command may reach: its own processes', the name service's, and those whose
// requests allocsim/_inject/virtual reads before they are sent.
#pragma once

#include <netinet/in.h>
#include <sys/types.h>

#include <cstdint>
#include <map>
#include <ostream>
#include <set>
#include <string>

#include "sandbox/shadow.hpp"

namespace allocsim::sandbox {

struct Socket {
  pid_t thread;
  int descriptor;
};

class Network {
 public:
  Network(Shadow& shadow, bool is_open) : shadow_(shadow), is_open_(is_open) {}

  // Each takes a sockaddr, and gives the one to use in its place. They throw Refusal.
  std::string to_bind(Socket socket, const std::string& address);
  std::string to_connect(Socket socket, const std::string& address);
  std::string to_send(Socket socket, const std::string& address);

  // Python asks through access() of a path under kQuestions, and this gives the answer.
  static constexpr const char* kQuestions = "/proc/allocsim/";
  bool answer(pid_t thread, const std::string& question);

  // The letter N and a destination for each that was refused, with a NUL after each.
  void list_refusals(std::ostream& out) const;

 private:
  struct Peer {
    in6_addr host;  // One of IPv4 is mapped.
    std::uint16_t port;
  };
  enum class Owner : std::uint8_t { Job, Other, Nobody };

  std::string reach(Socket socket, const std::string& address, bool connects);
  std::string reach_file(Socket socket, const std::string& address, bool is_exempt);
  std::string reach_host(Socket socket, const std::string& address, bool connects);
  std::string file_address(const std::string& place);
  std::string sink_for(const std::string& name, sa_family_t family);
  Owner owner_of(const Peer& peer, bool is_udp) const;
  Owner owner_of_abstract(const std::string& name) const;
  [[noreturn]] void refuse(const std::string& name);

  Shadow& shadow_;
  bool is_open_;
  std::set<std::string> own_, vetted_;  // Sockets, by the targets of their descriptors.
  std::set<std::string> refused_;
  std::map<std::string, int> sinks_;    // By the destination that each stands for.
  std::map<std::string, int> folders_;  // Held open, to give their sockets short names.
};

}  // namespace allocsim::sandbox
