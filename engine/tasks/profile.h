// Reads a step's trace, and says where the time went and what to change.
#ifndef TEMPER_ENGINE_TASKS_PROFILE_H_
#define TEMPER_ENGINE_TASKS_PROFILE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/device/waits.h"

namespace temper::engine {

// What the trace does not show.
struct ProfileFacts {
  int step = 0;
  double seconds = 0;
  double fill = 1;  // Of the padded rows.
  WaitSeconds waits{};
  int64_t tokens_per_micro_batch = 0;
  bool recomputes_all = false;
  // The time that this rank's GEMMs would take at the device's peak rate, if that is known.
  std::optional<double> peak_gemm_seconds;
  std::vector<double> rank_seconds;
};

// plan.proto's Profile says what these mean.
struct Profile {
  struct Entry {
    std::string name;
    int64_t calls = 0;
    double seconds = 0;
  };

  int step = 0;
  double seconds = 0;
  std::vector<Entry> host_operations;
  std::vector<Entry> gpu_kernels;
  std::vector<Entry> parts;
  std::string largest_loss;
  std::string advice;
  std::vector<double> rank_seconds;
  std::optional<int> lagging_rank;
  std::string trace_path;
  double idle_seconds = 0;
};

Profile AnalyseTrace(std::string_view trace, const ProfileFacts& facts);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_PROFILE_H_
