#include "core/allocators/cupy/verify.hpp"

#include <algorithm>

#include "core/allocators/cupy/cupy_pool.hpp"

namespace allocsim {
namespace {

// Gives the recorded address, and refuses what would take the pool past its recorded size.
class RecordedSegments final : public Upstream {
 public:
  void expect(const Sample& after) {
    after_ = after;
    granted_ = 0;
  }

  // The size of the segment made since expect(), or 0.
  Bytes granted() const { return granted_; }

  std::optional<Address> malloc(Bytes size) override {
    if (after_.address == 0 || reserved_ + size > after_.usage.reserved) return std::nullopt;
    if (!sizes_.emplace(after_.address, size).second) return std::nullopt;
    reserved_ += size;
    granted_ = size;
    return after_.address;
  }

  void free(Address address) override { reserved_ -= sizes_.extract(address).mapped(); }

  std::optional<Address> reserve(Bytes /*size*/) override { return std::nullopt; }
  void unreserve(Address /*address*/, Bytes /*size*/) override {}
  bool map(Address /*address*/, Bytes /*size*/) override { return false; }
  void unmap(Address /*address*/, Bytes /*size*/) override {}
  Bytes committed() const override { return reserved_; }
  Bytes total() const override { return kUnlimited; }

 private:
  Sample after_;
  Bytes reserved_ = 0;
  Bytes granted_ = 0;
  std::map<Address, Bytes> sizes_;
};

Choice describe(const Request& request, Address address, Bytes new_segment, Bytes reserved) {
  const bool allocates = request.op == Op::Alloc || request.op == Op::Attempt;
  if (allocates && address == 0) return {AllocatorAction::Fail, 0, 0};
  if (allocates && new_segment > 0) return {AllocatorAction::NewSegment, address, new_segment};
  if (allocates) return {AllocatorAction::Place, address, 0};
  return {AllocatorAction::Keep, 0, reserved};
}

}  // namespace

Comparison verify_cupy(Span<Request> requests, Span<Sample> recorded) {
  RecordedSegments driver;
  CupyPool pool(driver, kUnlimited);
  Comparison comparison;
  for (std::size_t i = 0; i < std::min(requests.size(), recorded.size()); ++i) {
    const Request& request = requests[i];
    const std::size_t is_allocation = request.op == Op::Alloc ? 1 : 0;
    const Address wanted = request.op == Op::Alloc ? recorded[i].address : 0;
    const Bytes before = pool.usage().reserved;
    driver.expect({recorded[i].usage, wanted});
    pool.prefer(wanted);
    const Address result = perform(pool, request);
    const Address address = result == kOutOfMemory ? 0 : result;
    comparison.allocations += is_allocation;
    const Bytes reserved = recorded[i].usage.reserved;
    if (address != wanted || pool.usage().reserved != reserved) {
      comparison.differences = 1;
      comparison.first_difference = {
          i, describe(request, address, driver.granted(), pool.usage().reserved),
          describe(request, wanted, std::max(reserved, before) - before, reserved)};
      break;
    }
    comparison.matched += is_allocation;
  }
  return comparison;
}

}  // namespace allocsim
