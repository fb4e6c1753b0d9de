#include "core/allocators/torch/verify/recorded_driver.hpp"

#include <utility>

#include "core/errors.hpp"

namespace allocsim {

RecordedDriver::RecordedDriver(const DriverRules& rules, Bytes total,
                               std::function<void(BlockId)> complete)
    : accounts_(Card{rules, kUnlimited, total}), complete_(std::move(complete)) {}

void RecordedDriver::index_calls() {
  made_.assign(calls_.size(), false);
  releases_.clear();
  for (std::size_t i = 0; i < calls_.size(); ++i) {
    if (gives_back(calls_[i].action)) releases_.emplace(calls_[i].address, i);
  }
}

void RecordedDriver::skip() { make(next_); }

void RecordedDriver::make(std::size_t index) {
  const RecordedCall& call = calls_[index];
  if (call.action == AllocatorAction::ForceCompletion) complete_(call.block);
  charge({call.action, call.address, call.size});
  made_[index] = true;
  while (next_ < calls_.size() && made_[next_]) ++next_;
}

void RecordedDriver::adopt(const Segment& segment) {
  charge({segment.expandable ? AllocatorAction::Map : AllocatorAction::NewSegment, segment.address,
          segment.size});
}

void RecordedDriver::charge(const Choice& step) {
  if (step.action == AllocatorAction::NewSegment) {
    const auto account = accounts_.malloc(step.size);
    if (!account) reject("the segments add up to more than any GPU can address");
    account_of_[step.address] = *account;
  } else if (step.action == AllocatorAction::Release) {
    const auto account = account_of_.extract(step.address);
    if (account) accounts_.free(account.mapped());
  } else if (step.action == AllocatorAction::Map) {
    accounts_.map(step.address, step.size);
  } else if (step.action == AllocatorAction::Unmap) {
    accounts_.unmap(step.address, step.size);
  }
}

bool RecordedDriver::at_limit() const {
  const RecordedCall* call = pending();
  if (call == nullptr) return fails_;
  return call->action != AllocatorAction::NewSegment && call->action != AllocatorAction::Map;
}

std::optional<Address> RecordedDriver::malloc(Bytes size) {
  const RecordedCall* call = pending();
  if (call == nullptr || call->action != AllocatorAction::NewSegment || call->size != size) {
    throw UnrecordedCall({AllocatorAction::NewSegment, 0, size});
  }
  skip();
  return call->address;
}

// A reservation leaves no event. Its address shows when its first pages are mapped.
std::optional<Address> RecordedDriver::reserve(Bytes /*size*/) {
  const RecordedCall* call = pending();
  if (call == nullptr || call->action != AllocatorAction::Map)
    throw UnrecordedCall({AllocatorAction::Map, 0, 0});
  return call->address;
}

bool RecordedDriver::map(Address address, Bytes size) {
  if (at_limit()) return false;
  const RecordedCall* call = pending();
  if (call == nullptr || call->action != AllocatorAction::Map || call->address != address ||
      call->size != size) {
    throw UnrecordedCall({AllocatorAction::Map, address, size});
  }
  skip();
  return true;
}

void RecordedDriver::free(Address address) { give_back({AllocatorAction::Release, address, 0}); }

void RecordedDriver::unmap(Address address, Bytes size) {
  give_back({AllocatorAction::Unmap, address, size});
}

void RecordedDriver::give_back(const Choice& step) {
  if (pending() == nullptr) throw UnrecordedCall(step);
  for (auto [entry, end] = releases_.equal_range(step.address); entry != end; ++entry) {
    const std::size_t index = entry->second;
    const RecordedCall& call = calls_[index];
    if (!made_[index] && call.action == step.action &&
        (step.action == AllocatorAction::Release || call.size == step.size)) {
      make(index);
      return;
    }
  }
  throw UnrecordedCall(step);
}

void RecordedDriver::synchronize() {
  for (std::size_t i = next_; i < calls_.size(); ++i) {
    if (!made_[i] && calls_[i].action == AllocatorAction::ForceCompletion) make(i);
  }
}

}  // namespace allocsim
