#include "core/allocators/torch/stats.hpp"

#include <string>
#include <utility>

namespace allocsim::torch {
namespace {

constexpr std::array<std::pair<const char*, PoolGauges Stats::*>, 9> kPoolGauges{{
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

void put(Counters& counters, const std::string& name, const Gauge& gauge) {
  counters[name + ".current"] = gauge.current;
  counters[name + ".peak"] = gauge.peak;
  counters[name + ".allocated"] = gauge.gained;
  counters[name + ".freed"] = gauge.gained - gauge.current;
}

void restart(Gauge& gauge) { gauge.peak = gauge.gained = gauge.current; }

}  // namespace

void Stats::forget_history() {
  for (const auto& [name, member] : kPoolGauges) {
    auto& [by_size, peak] = this->*member;
    for (Gauge& gauge : by_size) restart(gauge);
    peak = by_size[0].current + by_size[1].current;
  }
  restart(oversize_allocations);
  restart(oversize_segments);
  retries = ooms = rejections = device_allocs = device_frees = syncs = 0;
}

Counters Stats::named() const {
  Counters counters{{"num_alloc_retries", retries},     {"num_ooms", ooms},
                    {"num_oom_rejections", rejections}, {"num_device_alloc", device_allocs},
                    {"num_device_free", device_frees},  {"num_sync_all_streams", syncs}};
  for (const auto& [name, member] : kPoolGauges) {
    const PoolGauges& gauges = this->*member;
    const auto& [large, small] = gauges.by_size;
    const std::string prefix = name;
    put(counters, prefix + ".large_pool", large);
    put(counters, prefix + ".small_pool", small);
    put(counters, prefix + ".all",
        {large.current + small.current, gauges.peak, large.gained + small.gained});
  }
  put(counters, "oversize_allocations", oversize_allocations);
  put(counters, "oversize_segments", oversize_segments);
  return counters;
}

}  // namespace allocsim::torch
