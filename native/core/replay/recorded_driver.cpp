#include "core/replay/recorded_driver.hpp"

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
  if (call.action == Action::ForceCompletion) complete_(call.block);
  charge({call.action, call.address, call.size});
  made_[index] = true;
  while (next_ < calls_.size() && made_[next_]) ++next_;
}

void RecordedDriver::adopt(const Segment& segment) {
  charge({segment.expandable ? Action::Map : Action::NewSegment, segment.address, segment.size});
}

void RecordedDriver::charge(const Step& step) {
  if (step.action == Action::NewSegment) {
    const auto account = accounts_.malloc(step.size);
    if (!account) reject("the segments add up to more than any GPU can address");
    account_of_[step.address] = *account;
  } else if (step.action == Action::Release) {
    const auto account = account_of_.extract(step.address);
    if (account) accounts_.free(account.mapped());
  } else if (step.action == Action::Map) {
    accounts_.map(step.address, step.size);
  } else if (step.action == Action::Unmap) {
    accounts_.unmap(step.address, step.size);
  }
}

bool RecordedDriver::at_limit() const {
  const RecordedCall* call = pending();
  if (call == nullptr) return fails_;
  return call->action != Action::NewSegment && call->action != Action::Map;
}

std::optional<Address> RecordedDriver::malloc(Bytes size) {
  const RecordedCall* call = pending();
  if (call == nullptr || call->action != Action::NewSegment || call->size != size) {
    throw Unrecorded({Action::NewSegment, 0, size});
  }
  skip();
  return call->address;
}

// A reservation leaves no event. Its address shows when its first pages are mapped.
std::optional<Address> RecordedDriver::reserve(Bytes /*size*/) {
  const RecordedCall* call = pending();
  if (call == nullptr || call->action != Action::Map) throw Unrecorded({Action::Map, 0, 0});
  return call->address;
}

bool RecordedDriver::map(Address address, Bytes size) {
  if (at_limit()) return false;
  const RecordedCall* call = pending();
  if (call == nullptr || call->action != Action::Map || call->address != address ||
      call->size != size) {
    throw Unrecorded({Action::Map, address, size});
  }
  skip();
  return true;
}

void RecordedDriver::free(Address address) { give_back({Action::Release, address, 0}); }

void RecordedDriver::unmap(Address address, Bytes size) {
  give_back({Action::Unmap, address, size});
}

void RecordedDriver::give_back(const Step& step) {
  if (pending() == nullptr) throw Unrecorded(step);
  for (auto [entry, end] = releases_.equal_range(step.address); entry != end; ++entry) {
    const std::size_t index = entry->second;
    const RecordedCall& call = calls_[index];
    if (!made_[index] && call.action == step.action &&
        (step.action == Action::Release || call.size == step.size)) {
      make(index);
      return;
    }
  }
  throw Unrecorded(step);
}

void RecordedDriver::synchronize() {
  for (std::size_t i = next_; i < calls_.size(); ++i) {
    if (!made_[i] && calls_[i].action == Action::ForceCompletion) make(i);
  }
}

}  // namespace allocsim
