// Usage: core_tests TEST FIRST_SEED SEEDS [PICKLE...]
#include <exception>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>

#include "check.hpp"

int main(int count, char** values) try {
  using allocsim::Dice;
  const std::vector<std::string> arguments(values, values + count);
  std::vector<std::string> pickles;
  for (std::size_t i = 4; i < arguments.size(); ++i) {
    std::ifstream file(arguments[i], std::ios::binary);
    pickles.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  const std::map<std::string, std::function<void(Dice&)>> tests{
      {"holes", allocsim::test_holes},
      {"driver", allocsim::test_driver},
      {"free_list", allocsim::test_free_list},
      {"caching_allocator", allocsim::test_caching_allocator},
      {"damaged_snapshots", [&](Dice& dice) { allocsim::test_damaged_snapshots(dice, pickles); }},
  };
  const std::uint64_t first = std::stoull(arguments.at(2));
  for (std::uint64_t seed = first; seed < first + std::stoull(arguments.at(3)); ++seed) {
    std::fprintf(stderr, "seed %s\n", std::to_string(seed).c_str());
    Dice dice(seed);
    tests.at(arguments.at(1))(dice);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "failed: %s\n", error.what());
  return 1;
}
