#ifndef TEMPER_ENGINE_TASKS_REHEARSAL_H_
#define TEMPER_ENGINE_TASKS_REHEARSAL_H_

#include <optional>
#include <string>
#include <vector>

#include "engine/tasks/supervisor.h"
#include "engine/tasks/task.h"

namespace temper::engine {

// rank.proto's Rehearsing and plan.proto's Rehearsal say what these mean.
struct Rehearsing {
  int steps = 0;
  double link_bytes_per_second = 0;
};

struct Rehearsal {
  std::string device_name;
  Plan plan;
  int64_t peak_memory_bytes = 0;
  int64_t peak_host_memory_bytes = 0;
  std::vector<StepRecord> steps;  // The warm-up too.
  int timed_steps = 0;
  double tokens_per_second = 0;
  std::optional<double> mfu;
  std::optional<double> tokens_per_second_at_half_host_link;
  std::optional<Profile> profile;
};

// How a job of so many ranks is taken to lie on hosts, where nothing says.
inline int UsualRanksPerHost(int ranks) { return ranks % 8 == 0 ? 8 : ranks; }
// A link rate of the user's is that between hosts, or else within the one.
Rates WithLinkRate(Rates rates, double bytes_per_second, int ranks, int per_host);

// Runs a few steps as rank 0 of the job, with a communicator that reaches no other rank. Writes
// nothing.
Rehearsal Rehearse(const JobInputs& inputs, const Rehearsing& rehearsing,
                   const Diagnostics& diagnostics, Supervisor& supervisor);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_REHEARSAL_H_
