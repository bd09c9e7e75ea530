#ifndef TEMPER_SERVER_RUNS_H_
#define TEMPER_SERVER_RUNS_H_

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/fleet.h"
#include "server/job_table.h"

namespace temper {

// In seconds.
struct RecoveryPolicy {
  // Without a report, before a worker is lost.
  double worker_timeout = 60;
  // Without a message, before a rank counts as frozen.
  double rank_timeout = 60;
  // Without progress on any rank, before an attempt counts as stalled.
  double stall_timeout = 600;
  // Before the first retry. It doubles with each, up to 64 times as long.
  double retry_backoff = 5;
  // In a row, without a new checkpoint between them.
  int max_retries = 5;
};

// Follows each run of a job, its prepare stage or an attempt, from its start until every worker
// that had a part in it has reported its processes gone or is lost. Only then does the job move on.
// Not thread-safe.
class Runs {
 public:
  Runs(JobTable& jobs, Fleet& fleet, const RecoveryPolicy& policy)
      : jobs_(jobs), fleet_(fleet), policy_(policy) {}

  // Takes up the runs of jobs that were loaded from the store.
  void Adopt();
  // Moves time on, and ends what has missed a deadline.
  void Advance(double seconds);

  void StartPreparing(JobEntry& entry, WorkerEntry& worker);
  void StartAttempt(JobEntry& entry, std::vector<v1::Attempt::Host> hosts, bool backfill);
  void RequestPause(JobEntry& entry);
  // `reason` continues "saving, ".
  void RequestYield(JobEntry& entry, const std::string& reason);
  void RequestTrace(JobEntry& entry);
  // Kills the run, if there is one. Its end leaves the job's state alone.
  void Cancel(JobEntry& entry);

  void Apply(WorkerEntry& worker, const v1::TaskReport& report);
  // Fails every part on the worker. `what` continues "worker NAME ".
  void LoseParts(WorkerEntry& worker, const std::string& what);

  double now() const { return now_; }
  // Whether a run has freed something since the last call.
  bool TakeFreed() { return std::exchange(freed_, false); }

 private:
  void Open(JobEntry& entry, const std::vector<WorkerEntry*>& workers);
  // Stores the run, and sends its workers new orders.
  void Changed(JobEntry& entry);
  void ApplyEvent(JobEntry& entry, const v1::TaskEvent& event);
  void ClaimOutput(JobEntry& entry);
  void ApplyStarted(JobEntry& entry, const v1::RankEvent::Started& started);
  void CheckDeadlines(JobEntry& entry);
  void Fail(JobEntry& entry, const v1::Failure& failure, std::optional<int> rank);
  void Kill(JobEntry& entry);
  void EndPart(JobEntry& entry, WorkerEntry& worker);
  void ClosePreparing(JobEntry& entry, const v1::JobRecord::Run& run);
  void CloseAttempt(JobEntry& entry, const v1::JobRecord::Run& run);
  // Sets the time of the next try and returns true, or fails the job.
  bool Retry(JobEntry& entry, const v1::Failure& failure);
  void Warn(JobEntry& entry, const std::string& warning);

  JobTable& jobs_;
  Fleet& fleet_;
  const RecoveryPolicy policy_;
  std::set<JobEntry*> open_;  // The jobs that have a run.
  double now_ = 0;
  bool freed_ = false;
};

}  // namespace temper

#endif  // TEMPER_SERVER_RUNS_H_
