#ifndef TEMPER_ENGINE_TASKS_REHEARSAL_H_
#define TEMPER_ENGINE_TASKS_REHEARSAL_H_

#include <optional>
#include <string>
#include <vector>

#include "engine/job/job.h"
#include "engine/tasks/supervisor.h"

namespace temper::engine {

struct Rehearsal {
  std::string device_name;
  MemoryPlan memory;
  int64_t peak_memory_bytes = 0;
  std::vector<StepRecord> steps;  // The warm-up too.
  int timed_steps = 0;
  double tokens_per_second = 0;
  std::optional<double> mfu;
};

// Runs a few steps as rank 0 of the job, with a communicator that reaches no other rank. Writes
// nothing.
Rehearsal Rehearse(const JobInputs& inputs, int timed_steps, Supervisor& supervisor);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_REHEARSAL_H_
