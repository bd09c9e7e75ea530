// The rank counts of an elastic job, and when it gains by restarting on more.
#ifndef TEMPER_SERVER_SCHEDULER_ELASTIC_H_
#define TEMPER_SERVER_SCHEDULER_ELASTIC_H_

#include <vector>

#include "server/scheduler/scheduler.h"

namespace temper::scheduler {

struct Elasticity {
  int ranks = 1;
  // 0: the job is not elastic.
  int min_ranks = 0;
  int micro_batches_per_step = 1;
  // Every count is a multiple of this.
  int shard_group = 1;
};

// For Job::fewer_ranks. A step takes as long as its busiest rank, so a count is left out if a
// smaller one would be as fast.
std::vector<int> FewerRanks(const Elasticity& job);

// How an attempt is getting on.
struct Pace {
  int ranks = 1;
  int micro_batches_per_step = 1;
  double seconds_run = 0;
  double seconds_left = 0;
  // To save, and then to start and load.
  double restart_seconds = 0;
};

// For RunningJob::worthwhile_ranks.
int WorthwhileRanks(const Job& job, const Pace& pace);

}  // namespace temper::scheduler

#endif  // TEMPER_SERVER_SCHEDULER_ELASTIC_H_
