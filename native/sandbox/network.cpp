#include "sandbox/network.hpp"

#include <arpa/inet.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ifaddrs.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

#include "sandbox/proc.hpp"
#include "sandbox/resolve.hpp"
#include "sandbox/tracee.hpp"

namespace allocsim::sandbox {
namespace {

constexpr std::size_t kPathOffset = offsetof(sockaddr_un, sun_path);
constexpr std::uint16_t kDnsPort = 53;
constexpr const char* kListening = "0A";
// The C library asks these for the names of hosts and users.
constexpr std::array kNameServices = {"*/run/nscd/socket",       "*/run/nslcd/socket",
                                      "*/run/systemd/resolve/*", "*/run/systemd/userdb/*",
                                      "*/sss/pipes/nss",         "*/run/avahi-daemon/socket"};

template <class Address>
Address parsed(const std::string& bytes) {
  Address address{};
  std::memcpy(&address, bytes.data(), std::min(bytes.size(), sizeof address));
  return address;
}

in6_addr mapped(in_addr host) {
  in6_addr wide{};
  wide.s6_addr16[5] = 0xffff;
  wide.s6_addr32[3] = host.s_addr;
  return wide;
}

in6_addr host_of(const std::string& address) {
  return parsed<sa_family_t>(address) == AF_INET ? mapped(parsed<sockaddr_in>(address).sin_addr)
                                                 : parsed<sockaddr_in6>(address).sin6_addr;
}

std::string text_of(const in6_addr& host) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  const bool is_narrow = IN6_IS_ADDR_V4MAPPED(&host);
  inet_ntop(is_narrow ? AF_INET : AF_INET6, &host.s6_addr[is_narrow ? 12 : 0], text.data(),
            text.size());
  return text.data();
}

bool is_this_machine(const in6_addr& host) {
  const std::string text = text_of(host);
  bool found = text.rfind("127.", 0) == 0 || text == "0.0.0.0" || text == "::";
  ifaddrs* all = nullptr;
  if (found || getifaddrs(&all) != 0) return found;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    const sockaddr* own = each->ifa_addr;
    if (own == nullptr || (own->sa_family != AF_INET && own->sa_family != AF_INET6)) continue;
    const std::size_t size = own->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    found |= text_of(host_of({reinterpret_cast<const char*>(own), size})) == text;
  }
  freeifaddrs(all);
  return found;
}

std::vector<std::vector<std::string>> rows_of(const std::string& table) {
  std::vector<std::vector<std::string>> rows;
  std::ifstream file("/proc/net/" + table);
  std::string line;
  for (std::getline(file, line); std::getline(file, line);) {
    std::istringstream words(line);
    rows.emplace_back(std::istream_iterator<std::string>(words),
                      std::istream_iterator<std::string>());
  }
  return rows;
}

bool is_udp(Socket socket) {
  std::array<char, 32> name{};
  const std::string link = proc_file(socket.thread, "fd/" + std::to_string(socket.descriptor));
  getxattr(link.c_str(), "system.sockprotoname", name.data(), name.size() - 1);
  return std::strncmp(name.data(), "UDP", 3) == 0;
}

// hf_xet, the hub's download client, is written in Rust and names its threads.
bool is_hubs_client(pid_t thread) {
  std::string name;
  std::ifstream(proc_file(thread, "comm")) >> name;
  return name.rfind("hf-xet", 0) == 0;
}

// A Unix socket's path, which is empty for an abstract or unnamed socket.
std::string path_in(const std::string& address) {
  if (parsed<sa_family_t>(address) != AF_UNIX || address.size() <= kPathOffset) return "";
  return address.substr(kPathOffset, address.find('\0', kPathOffset) - kPathOffset);
}

}  // namespace

std::string Network::to_bind(Socket socket, const std::string& address) {
  own_.insert(place_of(socket.thread, socket.descriptor));
  const std::string name = path_in(address);
  if (name.empty()) return address;
  const Path path = resolve(shadow_, {socket.thread, AT_FDCWD, name, false, true}).path;
  return file_address(shadow_.to_create(path));
}

std::string Network::to_connect(Socket socket, const std::string& address) {
  return reach(socket, address, true);
}

std::string Network::to_send(Socket socket, const std::string& address) {
  return reach(socket, address, false);
}

std::string Network::reach(Socket socket, const std::string& address, bool connects) {
  const std::string identity = place_of(socket.thread, socket.descriptor);
  own_.insert(identity);
  const bool is_exempt = is_open_ || vetted_.count(identity) > 0;
  const auto family = parsed<sa_family_t>(address);
  if (family == AF_UNIX) return reach_file(socket, address, is_exempt);
  if (is_exempt || family == AF_NETLINK || (family == AF_UNSPEC && connects)) return address;
  if (family != AF_INET && family != AF_INET6)
    refuse("a socket of family " + std::to_string(family));
  return reach_host(socket, address, connects);
}

std::string Network::reach_file(Socket socket, const std::string& address, bool is_exempt) {
  const std::string name = path_in(address);
  if (name.empty()) {
    std::string abstract = address.substr(std::min(kPathOffset, address.size()));
    std::replace(abstract.begin(), abstract.end(), '\0', '@');
    if (!is_exempt && owner_of_abstract(abstract) == Owner::Other) refuse(abstract);
    return address;
  }
  const Path path = resolve(shadow_, {socket.thread, AT_FDCWD, name, true, false}).path;
  const std::string place = shadow_.to_read(path);
  const auto matches = [&](const char* pattern) { return fnmatch(pattern, place.c_str(), 0) == 0; };
  if (!is_exempt && shadow_.is_real(place) && type_of(place) == S_IFSOCK &&
      std::none_of(kNameServices.begin(), kNameServices.end(), matches)) {
    refuse(path);
  }
  return file_address(place);
}

std::string Network::reach_host(Socket socket, const std::string& address, bool connects) {
  const Peer peer{host_of(address), ntohs(parsed<sockaddr_in>(address).sin_port)};
  if (peer.port == kDnsPort || is_hubs_client(socket.thread)) return address;
  const bool sends_datagrams = is_udp(socket);
  const Owner owner = owner_of(peer, sends_datagrams);
  if (owner == Owner::Job) return address;
  const std::string name = text_of(peer.host) + ", port " + std::to_string(peer.port);
  if (sends_datagrams && connects) return sink_for(name, parsed<sa_family_t>(address));
  if (owner == Owner::Nobody && !sends_datagrams) throw Refusal{ECONNREFUSED};
  refuse(name);
}

// A sockaddr has room for only 107 characters, and a place in the shadow is often longer.
std::string Network::file_address(const std::string& place) {
  std::string name = place;
  if (kPathOffset + name.size() >= sizeof(sockaddr_un)) {
    const std::string folder = place.substr(0, place.rfind('/'));
    const int opened = open(folder.c_str(), O_PATH | O_CLOEXEC);
    must(opened);
    // The folder may have been made anew, and getsockname() may have given out the old number.
    const auto [entry, is_new] = folders_.try_emplace(folder, opened);
    if (!is_new) {
      dup3(opened, entry->second, O_CLOEXEC);
      close(opened);
    }
    name = proc_file(getpid(), "fd/" + std::to_string(entry->second)) + place.substr(folder.size());
  }
  if (kPathOffset + name.size() >= sizeof(sockaddr_un)) throw Refusal{ENAMETOOLONG};
  return bytes_of(sa_family_t{AF_UNIX}) + name + '\0';
}

// Programs connect a UDP socket just to learn their own address, so that must succeed. It is led
// to a socket of ours, and counts as refused only if something arrives there.
std::string Network::sink_for(const std::string& name, sa_family_t family) {
  sockaddr_in sink{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* generic = reinterpret_cast<sockaddr*>(&sink);
  socklen_t size = sizeof sink;
  if (sinks_.count(name) == 0) {
    const int made = ::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (made < 0 || bind(made, generic, size) != 0) refuse(name);
    sinks_[name] = made;
  }
  must(getsockname(sinks_[name], generic, &size));
  if (family == AF_INET) return bytes_of(sink);
  return bytes_of(sockaddr_in6{AF_INET6, sink.sin_port, 0, mapped(sink.sin_addr), 0});
}

Network::Owner Network::owner_of(const Peer& peer, bool is_udp) const {
  if (!is_this_machine(peer.host)) return Owner::Other;
  Owner owner = Owner::Nobody;
  for (const char* table : {is_udp ? "udp" : "tcp", is_udp ? "udp6" : "tcp6"}) {
    // The columns are a number, the local address and port, the remote ones, the state, and
    // in the tenth place the inode.
    for (const auto& row : rows_of(table)) {
      const int port = std::stoi(row.at(1).substr(row.at(1).find(':') + 1), nullptr, 16);
      if (port != peer.port || !(is_udp || row.at(3) == kListening)) continue;
      if (own_.count("socket:[" + row.at(9) + "]") == 0) return Owner::Other;
      owner = Owner::Job;
    }
  }
  return owner;
}

// Connections that a server has accepted carry its name too, so one socket of the job's is enough.
Network::Owner Network::owner_of_abstract(const std::string& name) const {
  Owner owner = Owner::Nobody;
  for (const auto& row : rows_of("unix")) {
    if (row.size() < 8 || row[7] != name.substr(0, name.find(' '))) continue;
    if (own_.count("socket:[" + row[6] + "]") > 0) return Owner::Job;
    owner = Owner::Other;
  }
  return owner;
}

// "vet DESCRIPTOR" exempts a socket, and "own HOST PORT" asks whether the job itself listens there.
// "refused" asks whether a connection has been refused.
bool Network::answer(pid_t thread, const std::string& question) {
  if (question == "refused") return !refused_.empty();
  std::istringstream words(question);
  std::string kind;
  words >> kind;
  if (int descriptor = 0; kind == "vet" && words >> descriptor) {
    vetted_.insert(place_of(thread, descriptor));
    return true;
  }
  std::string host;
  Peer peer{};
  if (kind != "own" || !(words >> host >> peer.port)) return false;
  if (host.find(':') == std::string::npos) host.insert(0, "::ffff:");
  return inet_pton(AF_INET6, host.c_str(), &peer.host) == 1 && owner_of(peer, false) == Owner::Job;
}

void Network::refuse(const std::string& name) {
  refused_.insert(name);
  throw Refusal{ECONNREFUSED};  // As if the server were down, which scripts are ready for.
}

void Network::list_refusals(std::ostream& out) const {
  std::set<std::string> names = refused_;
  for (const auto& [name, sink] : sinks_) {
    if (recv(sink, nullptr, 0, MSG_DONTWAIT) >= 0) names.insert(name);
  }
  for (const std::string& name : names) out << 'N' << name << '\0';
}

}  // namespace allocsim::sandbox
