#ifndef TEMPER_ENGINE_TASKS_JOB_PLAN_H_
#define TEMPER_ENGINE_TASKS_JOB_PLAN_H_

#include <cstdint>
#include <optional>
#include <string>

#include "engine/formats/output_folder.h"
#include "engine/job/job.h"

namespace temper::engine {

struct DiskPlan {
  int64_t checkpoint_bytes = 0;
  int64_t model_bytes = 0;
  int64_t needed_bytes = 0;  // For the saves that the job is sure to make.
  int64_t free_bytes = 0;
  // If that does not fit, or if saves by the clock, whose number is not known, might not.
  std::optional<std::string> warning;

  bool fits() const { return needed_bytes <= free_bytes; }
};

// The most that `saves` more checkpoints and then the model add to a folder with `existing` ones.
// A checkpoint is deleted only after its successor is published.
int64_t DiskNeeded(int64_t checkpoint_bytes, int64_t model_bytes, int existing, int saves,
                   int keep);

// Whether the job has nothing left to do.
bool HoldsAllResults(const OutputFolder& folder, const JobModel& model);

DiskPlan PlanDisk(const JobInputs& inputs);

struct JobPlan {
  MemoryPlan memory;
  int64_t min_memory_bytes = 0;
  DiskPlan disk;
  int64_t bytes_sent_per_step = 0;
  int resume_step = 0;
};

// Throws a JobError if the job cannot fit or may not use its output folder. Writes nothing.
JobPlan PlanJob(const JobInputs& inputs, int64_t device_bytes, int ranks_per_host);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_JOB_PLAN_H_
