// Gives waiting jobs to workers.
#ifndef TEMPER_SERVER_DISPATCH_H_
#define TEMPER_SERVER_DISPATCH_H_

#include "common/metrics.h"
#include "server/config.h"
#include "server/runs.h"
#include "server/scheduler/scheduler.h"

namespace temper {

// Hands out prepare stages, and carries out the scheduler's decisions for GPUs and for CPU ranks.
// Adds each started job's time in the queue to `queue_wait`.
void Dispatch(const Config& config, JobTable& jobs, Fleet& fleet, Runs& runs,
              Histogram& queue_wait);

// The job as the scheduler sees it, without what refers to teams, models and hosts.
scheduler::Job Describe(const JobEntry& entry);
// Whether resources.gpu_models allows a device of that name.
bool Accepts(const v1::ResourcesSpec& resources, std::string_view name);
// The host memory that goes with each of the worker's devices of a kind.
int64_t MemoryShare(const WorkerEntry& worker, v1::Device kind);

}  // namespace temper

#endif  // TEMPER_SERVER_DISPATCH_H_
