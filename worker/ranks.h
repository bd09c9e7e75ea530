#ifndef TEMPER_WORKER_RANKS_H_
#define TEMPER_WORKER_RANKS_H_

#include "worker/work.h"

namespace temper {

// Runs this host's ranks of one attempt until all have gone. An error means that they could not be
// started; their own failures go into the task's report.
absl::Status RunRanks(Task& task, Placement& placement);

}  // namespace temper

#endif  // TEMPER_WORKER_RANKS_H_
