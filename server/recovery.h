#ifndef TEMPER_SERVER_RECOVERY_H_
#define TEMPER_SERVER_RECOVERY_H_

#include "server/fleet.h"

namespace temper {

// In seconds.
struct RecoveryPolicy {
  // Without a report, before a worker is lost.
  double worker_timeout = 60;
  // Without a message, before a rank counts as frozen.
  double rank_timeout = 60;
  // Without progress, on any rank or in preparing, before a run counts as stalled.
  double stall_timeout = 600;
  // For preparing, however it progresses.
  double prepare_timeout = 12 * 3600;
  // Before the first retry. It doubles with each, up to 64 times as long.
  double retry_backoff = 5;
  // For which a worker is set aside. It doubles likewise.
  double set_aside_time = 600;
  // In a row, without a new checkpoint between them.
  int max_retries = 5;
};

// Decides from a failure's kind and cause whose it is: whether the job is tried again, which
// workers it then avoids, and which are set aside. Not thread-safe.
class Recovery {
 public:
  Recovery(Fleet& fleet, const RecoveryPolicy& policy) : fleet_(fleet), policy_(policy) {}

  // Sets the time of the next try and returns true, or returns false if there is none.
  bool Retry(v1::JobRecord& record, const v1::JobRecord::Run& run, const v1::Failure& failure);
  // The run has prepared the job, or has loaded it.
  void Began(v1::JobRecord& record, const v1::JobRecord::Run& run);
  // The attempt has saved a step that none had before.
  void GotOn(v1::JobRecord& record, const v1::JobRecord::Run& run);

  absl::Time ReturnTime(const WorkerEntry& worker) const;
  // Puts a worker that is set aside back in service if its time is up or, when a job cannot do
  // without it, once it has waited as a retry would.
  void ReturnIfDue(WorkerEntry& worker, bool needed) const;

 private:
  WorkerEntry* Find(const std::string& name);
  bool HasUntriedWorker(const v1::JobRecord& record, bool training) const;

  Fleet& fleet_;
  const RecoveryPolicy policy_;
};

}  // namespace temper

#endif  // TEMPER_SERVER_RECOVERY_H_
