// Gives waiting jobs to workers, and tells workers what they have been given.
#ifndef TEMPER_SERVER_DISPATCH_H_
#define TEMPER_SERVER_DISPATCH_H_

#include "common/metrics.h"
#include "server/access.h"
#include "server/runs.h"

namespace temper {

// Hands out prepare stages, and carries out the scheduler's decisions for GPUs and for CPU ranks.
// Adds each started job's time in the queue to `queue_wait`.
void Dispatch(const Config& config, JobTable& jobs, Fleet& fleet, Runs& runs,
              Histogram& queue_wait);

v1::Orders OrdersFor(const WorkerEntry& worker, const Fleet& fleet, const Config& config);

}  // namespace temper

#endif  // TEMPER_SERVER_DISPATCH_H_
