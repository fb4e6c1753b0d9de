#include "cuda_stubs/own_device.hpp"

#include <atomic>
#include <string>

#include "cuda_stubs/unsupported_calls.hpp"

namespace allocsim::virtual_gpu {
namespace {

constexpr int kNone = -1;
std::atomic<int> claimed = kNone;

}  // namespace

int own_device() { return claimed == kNone ? current_device : claimed.load(); }

void claim_device() {
  int before = kNone;
  if (claimed.compare_exchange_strong(before, current_device) || before == current_device) return;
  stop_run("it allocated on GPU " + std::to_string(current_device) + " after GPU " +
           std::to_string(before) + ", and the virtual GPU gives each process one");
}

}  // namespace allocsim::virtual_gpu
