#include "cuda_stubs/process_table.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "cuda_stubs/settings.hpp"

namespace allocsim::virtual_gpu {
namespace {

struct Slot {
  std::atomic<int> pid;
  std::atomic<int> device;
  std::atomic<Bytes> held;
};
using Slots = std::array<Slot, 256>;

Slots* map_board() {
  const int file = open(settings().board.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  void* memory = file < 0 || ftruncate(file, sizeof(Slots)) != 0
                     ? MAP_FAILED
                     : mmap(nullptr, sizeof(Slots), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) {
    std::perror("allocsim's virtual GPU can't share its card");
    std::_Exit(2);
  }
  close(file);
  return static_cast<Slots*>(memory);
}

Slots& slots() {
  static Slots* const the = map_board();
  return *the;
}

// The process that owns a slot. A slot whose process has ended is cleared.
int owner_of(Slot& slot) {
  int pid = slot.pid;
  if (pid == 0 || getpgid(pid) >= 0) return pid;  // Unlike kill(), the sandbox doesn't stop at it.
  slot.pid.compare_exchange_strong(pid, 0);
  return 0;
}

}  // namespace

void publish_usage(int device, Bytes held_by_this_process) {
  static auto* const own = new std::map<int, Slot*>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const int pid = getpid();
  Slot*& mine = (*own)[device];
  for (Slot& slot : slots()) {
    if (mine != nullptr && mine->pid == pid) break;
    int vacant = 0;
    if (owner_of(slot) == 0 && slot.pid.compare_exchange_strong(vacant, pid)) mine = &slot;
  }
  if (mine == nullptr || mine->pid != pid) return;
  mine->device = device;
  mine->held = held_by_this_process;
}

std::vector<ProcessUsage> process_table(int device) {
  std::vector<ProcessUsage> found;
  for (Slot& slot : slots()) {
    if (slot.device != device) continue;
    if (const int pid = owner_of(slot); pid != 0) found.push_back({pid, slot.held});
  }
  return found;
}

}  // namespace allocsim::virtual_gpu
