#include "core/allocators/torch/stats.hpp"

#include <string>
#include <utility>

namespace allocsim::torch {
namespace {

constexpr std::array<std::pair<const char*, Gauge Stats::*>, 9> kPoolGauges{{
    {"allocation", &Stats::allocation},
    {"allocated_bytes", &Stats::allocated_bytes},
    {"active", &Stats::active},
    {"active_bytes", &Stats::active_bytes},
    {"requested_bytes", &Stats::requested_bytes},
    {"segment", &Stats::segment},
    {"reserved_bytes", &Stats::reserved_bytes},
    {"inactive_split", &Stats::inactive_split},
    {"inactive_split_bytes", &Stats::inactive_split_bytes},
}};

void put(Counters& counters, const std::string& name, const Level& level, std::uint64_t gained) {
  const auto current = static_cast<std::uint64_t>(level.current());
  counters[name + ".current"] = current;
  counters[name + ".peak"] = static_cast<std::uint64_t>(level.peak());
  counters[name + ".allocated"] = gained;
  counters[name + ".freed"] = gained - current;
}

void put_all(Counters& counters, const std::string& name, const Gauge& gauge) {
  put(counters, name, gauge.all, gauge.parts[0].gained + gauge.parts[1].gained);
}

void restart(Gauge& gauge) {
  gauge.all.forget_peak();
  for (Gauge::Part& part : gauge.parts) {
    part.level.forget_peak();
    part.gained = static_cast<std::uint64_t>(part.level.current());
  }
}

}  // namespace

void Stats::forget_history() {
  for (const auto& [name, member] : kPoolGauges) restart(this->*member);
  restart(oversize_allocations);
  restart(oversize_segments);
  retries = ooms = rejections = device_allocs = device_frees = syncs = 0;
}

Counters Stats::named() const {
  Counters counters{{"num_alloc_retries", retries},     {"num_ooms", ooms},
                    {"num_oom_rejections", rejections}, {"num_device_alloc", device_allocs},
                    {"num_device_free", device_frees},  {"num_sync_all_streams", syncs}};
  Stats whole = *this;
  whole.separate_active();
  for (const auto& [name, member] : kPoolGauges) {
    const Gauge& gauge = whole.*member;
    const auto& [large, small] = gauge.parts;
    const std::string prefix = name;
    put(counters, prefix + ".large_pool", large.level, large.gained);
    put(counters, prefix + ".small_pool", small.level, small.gained);
    put_all(counters, prefix + ".all", gauge);
  }
  put_all(counters, "oversize_allocations", oversize_allocations);
  put_all(counters, "oversize_segments", oversize_segments);
  return counters;
}

}  // namespace allocsim::torch
