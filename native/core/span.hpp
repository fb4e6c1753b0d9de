#pragma once

#include <cstddef>
#include <vector>

namespace allocsim {

// A read-only view of an array that lives elsewhere (C++17 has no std::span).
template <class T>
class Span {
 public:
  Span() = default;
  Span(const T* first, std::size_t count) : first_(first), count_(count) {}
  Span(const std::vector<T>& items) : Span(items.data(), items.size()) {}

  const T* begin() const { return first_; }
  const T* end() const { return first_ + count_; }
  std::size_t size() const { return count_; }
  bool empty() const { return count_ == 0; }
  const T& operator[](std::size_t index) const { return first_[index]; }

 private:
  const T* first_ = nullptr;
  std::size_t count_ = 0;
};

}  // namespace allocsim
