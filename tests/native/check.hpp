// All the test framework that the core needs, so that it builds with nothing installed.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#define CHECK(condition) allocsim::check((condition), #condition, __FILE__, __LINE__)

namespace allocsim {

inline void check(bool holds, const char* text, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
  std::abort();
}

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}
  std::uint64_t below(std::uint64_t limit) { return engine_() % limit; }
  bool one_in(std::uint64_t chances) { return below(chances) == 0; }

  // From 1 to 2^bits, with each power of two equally likely.
  std::uint64_t size(unsigned bits) { return 1 + below(std::uint64_t{2} << below(bits)); }

 private:
  std::mt19937_64 engine_;
};

void test_holes(Dice& dice);
void test_driver(Dice& dice);
void test_free_list(Dice& dice);
void test_caching_allocator(Dice& dice);
void test_damaged_snapshots(Dice& dice, const std::vector<std::string>& pickles);

}  // namespace allocsim
