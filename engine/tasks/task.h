// What every task shares.
#ifndef TEMPER_ENGINE_TASKS_TASK_H_
#define TEMPER_ENGINE_TASKS_TASK_H_

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "engine/job/job.h"
#include "engine/step/engine.h"
#include "engine/step/plan.h"

namespace temper::engine {

// rank.proto's Diagnostics says what these mean.
struct Diagnostics {
  EngineOptions engine;
  int first_traced_step = 0;
  int last_traced_step = 0;
  std::string trace_path;
  int64_t withheld_bytes = 0;
  Fixed fixed;
};

// What a rank has to plan for. Sizes of 0 are not known.
struct Machine {
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;  // This rank's share.
  int per_host = 1;
  Rates rates;
  bool gpu_is_open = false;
};

// `sharers` ranks run on this host.
std::unique_ptr<Device> OpenDevice(bool gpu, int gpu_index, int sharers);
// Of this host, leaving a little to the system and the daemons.
int64_t HostShare(int sharers);

std::shared_ptr<const Objective> ObjectiveOf(const Job& job);

// Within the job's own limits too.
PlanRequest RequestOf(const JobInputs& inputs, const Machine& machine,
                      const Diagnostics& diagnostics);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_TASK_H_
