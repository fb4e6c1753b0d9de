#include "sandbox/ipc.hpp"

#include <fcntl.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>

namespace allocsim::sandbox {

Ipc::~Ipc() {
  for (const auto& [object, key] : keys_) {
    const auto [kind, id] = object;
    if (kind == Kind::Memory) shmctl(id, IPC_RMID, nullptr);
    if (kind == Kind::Semaphores) semctl(id, 0, IPC_RMID);
    if (kind == Kind::Queue) msgctl(id, IPC_RMID, nullptr);
  }
  for (const std::string& name : queues_) syscall(SYS_mq_unlink, name.c_str());
}

Ipc::Kind Ipc::kind_of(const Tracee& call) {
  switch (call.number()) {
    case SYS_shmget:
    case SYS_shmat:
    case SYS_shmctl: return Kind::Memory;
    case SYS_semget:
    case SYS_semop:
    case SYS_semtimedop:
    case SYS_semctl: return Kind::Semaphores;
    default: return Kind::Queue;
  }
}

int Ipc::open(Kind kind, int key, Word size, int flags) {
  if (kind == Kind::Queue) return msgget(key, flags);
  return kind == Kind::Memory ? shmget(key, size, flags)
                              : semget(key, static_cast<int>(size), flags);
}

long Ipc::get(const Tracee& call) {
  const Kind kind = kind_of(call);
  const int key = call.flags(0);
  const int flags = call.flags(kind == Kind::Queue ? 1 : 2);
  if (key != IPC_PRIVATE) {
    for (const auto& [object, known] : keys_) {
      if (object.first != kind || known != key) continue;
      if ((flags & (IPC_CREAT | IPC_EXCL)) == (IPC_CREAT | IPC_EXCL)) throw Refusal{EEXIST};
      return object.second;
    }
    if (open(kind, key, 0, 0) >= 0) note_refusal(kind);
    if ((flags & IPC_CREAT) == 0) throw Refusal{ENOENT};
  }
  const int id = open(kind, IPC_PRIVATE, call.argument(1), flags);
  must(id);
  made_.insert({kind, id});
  keys_[{kind, id}] = key;
  return id;
}

void Ipc::use(const Tracee& call, int command) {
  const Object object{kind_of(call), call.flags(0)};
  if (command == IPC_RMID) keys_.erase(object);
  if (made_.count(object) > 0 || command == IPC_STAT || command == IPC_INFO) return;
  if (object.second >= 0) note_refusal(object.first);
  throw Refusal{EINVAL};  // As for an id that doesn't exist.
}

std::string Ipc::queue_for(const std::string& name) {
  if (const long real = syscall(SYS_mq_open, name.c_str(), O_WRONLY, 0, nullptr); real >= 0) {
    close(static_cast<int>(real));
    neighbours_.note_refusal("a use of the message queue /" + name);
  }
  return *queues_.insert("allocsim-" + std::to_string(getpid()) + "-" + name).first;
}

void Ipc::note_refusal(Kind kind) {
  static constexpr std::array kNames = {"shared memory", "semaphores", "message queue"};
  neighbours_.note_refusal(std::string("a use of another program's System V ") +
                           kNames.at(static_cast<std::size_t>(kind)));
}

}  // namespace allocsim::sandbox
