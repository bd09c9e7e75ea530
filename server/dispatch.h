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

// Writes the orders of one round. The fleet must not change meanwhile.
class OrderWriter {
 public:
  OrderWriter(const Fleet& fleet, const Config& config) : fleet_(fleet), config_(config) {}
  v1::Orders For(const WorkerEntry& worker);

 private:
  v1::Task TaskFor(const JobEntry& entry, int part);

  const Fleet& fleet_;
  const Config& config_;
  // Each takes a look at every device, so it is found once.
  std::map<v1::Device, v1::RankTask::Planning> plannings_;
};

}  // namespace temper

#endif  // TEMPER_SERVER_DISPATCH_H_
