// System V's objects and POSIX's message queues. The job has its own under each key or name, and
// they end with it. POSIX's shared memory and semaphores are files, which the shadow covers.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "sandbox/neighbours.hpp"
#include "sandbox/tracee.hpp"

namespace allocsim::sandbox {

class Ipc {
 public:
  explicit Ipc(Neighbours& neighbours) : neighbours_(neighbours) {}
  Ipc(const Ipc&) = delete;
  Ipc& operator=(const Ipc&) = delete;
  ~Ipc();

  // Stands in for shmget, semget or msgget, and gives the object's id.
  long get(const Tracee& call);
  // For a call that takes an id first, and perhaps a command. It throws Refusal.
  void use(const Tracee& call, int command);
  std::string queue_for(const std::string& name);

 private:
  enum class Kind : std::uint8_t { Memory, Semaphores, Queue };
  using Object = std::pair<Kind, int>;

  static Kind kind_of(const Tracee& call);
  static int open(Kind kind, int key, Word size, int flags);
  void note_refusal(Kind kind);

  Neighbours& neighbours_;
  std::map<Object, int> keys_;  // Of those that the job has made and not removed, by id.
  std::set<Object> made_;       // Memory can still be attached after its removal.
  std::set<std::string> queues_;
};

}  // namespace allocsim::sandbox
