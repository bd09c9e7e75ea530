#ifndef TEMPER_SERVER_CLUSTER_H_
#define TEMPER_SERVER_CLUSTER_H_

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/metrics.h"
#include "server/access.h"
#include "server/deliveries.h"
#include "server/runs.h"

namespace temper {

// FailedPrecondition. `advice` follows the job's id and state.
absl::Status WrongState(const v1::Job& job, std::string_view advice);

// The controller without its network: jobs, workers, and the loop that joins them. No caller is
// told of a change, and no worker is given an order, before the store has it. Thread-safe.
class Cluster {
 public:
  // `home` takes the uploads of a controller without teams.
  static absl::StatusOr<std::unique_ptr<Cluster>> Open(Store& store, Access& access,
                                                       const RecoveryPolicy& policy, fs::path home);

  // Calls Tick whenever there is work, until `stop` returns true.
  void Run(const std::function<bool()>& stop);
  // One round: checks deadlines, schedules, commits, and sends orders.
  void Tick(double elapsed_seconds);

  // Users' calls, in cluster_jobs.cc. Another team's job is NotFound.

  absl::StatusOr<v1::Team> GetTeam(const Caller& caller) const;
  absl::StatusOr<v1::Job> CreateJob(const Caller& caller, const v1::CreateJobRequest& request);
  absl::StatusOr<v1::Job> GetJob(const Caller& caller, const std::string& id);
  absl::StatusOr<v1::ListJobsResponse> ListJobs(const Caller& caller,
                                                const v1::ListJobsRequest& request);
  // Waits a few seconds for the job's processes to go.
  absl::StatusOr<v1::Job> CancelJob(const Caller& caller, const std::string& id);
  absl::StatusOr<v1::Job> PauseJob(const Caller& caller, const std::string& id);
  absl::StatusOr<v1::Job> ResumeJob(const Caller& caller, const std::string& id, int ranks);
  absl::StatusOr<v1::Job> SetPriority(const Caller& caller, const std::string& id, int priority);
  absl::StatusOr<v1::UsageReport> GetUsage(const Caller& caller, v1::GetUsageRequest request);
  // Empty if the caller cannot see the job.
  std::string TeamOf(const Caller& caller, const std::string& id);
  // Blocks until a step has been traced, the attempt has ended, or `cancelled` returns true.
  absl::StatusOr<v1::Profile> ProfileJob(const Caller& caller, const std::string& id,
                                         const std::function<bool()>& cancelled);

  // Where a job's journals stand.
  struct Position {
    v1::JobEvent status;
    int64_t log_lines = 0;
    bool has_processes = false;
  };
  absl::StatusOr<Position> GetPosition(const Caller& caller, const std::string& id);

  // Blocks until a worker has answered, or `cancelled` returns true. Fills `query.examples`.
  absl::StatusOr<v1::JobPlan> Ask(const Caller& caller, v1::JobSpec spec, Query& query,
                                  const std::function<bool()>& cancelled);

  // Files and housekeeping, in cluster_files.cc.

  // The folder that the job wrote, if it is still the job's and the team may still use it.
  absl::StatusOr<fs::path> OutputOf(const Caller& caller, const std::string& id);
  absl::Status DeleteJob(const Caller& caller, const std::string& id, bool files);
  // Deletes a few of the team's jobs that have finished before then, and returns their ids.
  absl::StatusOr<std::vector<std::string>> ExpireSomeJobs(const std::string& team,
                                                          absl::Time before);
  bool IsPreparing(const std::string& team);
  std::set<std::string> CacheDirs();

  // The whole, in cluster_metrics.cc.

  v1::ListWorkersResponse ListWorkers();
  void Collect(Scrape& scrape);

  // Workers' and operators' calls.

  // The first report on a link connects the worker, and later ones wait for the next Tick. `link`
  // must live until Disconnect.
  absl::Status Report(WorkerLink& link, v1::WorkerReport report);
  void Disconnect(WorkerLink& link, const std::string& name);
  // Undraining also ends a worker's being set aside.
  absl::StatusOr<v1::Worker> SetDrained(const std::string& name, bool drained);

 private:
  Cluster(Store& store, Access& access, const RecoveryPolicy& policy, fs::path home);

  // Checks what a caller asks for, and returns the record for it.
  absl::StatusOr<v1::JobRecord> Admit(const Caller& caller, v1::JobSpec spec) const;
  absl::Status CheckRoom(const v1::JobRecord& record, bool writes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<JobEntry*> Find(const Caller& caller, const std::string& id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Has the loop schedule, and returns the job. If the store cannot take the change, it is undone.
  absl::StatusOr<v1::Job> Change(JobEntry& entry, absl::FunctionRef<void()> change)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Commit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Wake() ABSL_LOCKS_EXCLUDED(inbox_mutex_);
  v1::Worker ViewOf(const WorkerEntry& worker) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void CollectJobs(const Config& config, Scrape& scrape) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReadInbox() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Hear(WorkerEntry& worker, v1::WorkerReport report) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WindDown(WorkerEntry& worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Store& store_;
  Access& access_;
  const fs::path home_;

  absl::Mutex mutex_;
  JobTable jobs_ ABSL_GUARDED_BY(mutex_);
  Fleet fleet_ ABSL_GUARDED_BY(mutex_);
  Runs runs_ ABSL_GUARDED_BY(mutex_);
  Deliveries deliveries_ ABSL_GUARDED_BY(mutex_){jobs_, fleet_};
  // The output folders that a DeleteJob is at.
  std::set<std::string> deleting_ ABSL_GUARDED_BY(mutex_);
  bool store_fails_ ABSL_GUARDED_BY(mutex_) = false;
  bool needs_dispatch_ ABSL_GUARDED_BY(mutex_) = false;
  double unchecked_seconds_ ABSL_GUARDED_BY(mutex_) = 0;
  double dispatch_time_ ABSL_GUARDED_BY(mutex_) = 0;
  Histogram queue_wait_ ABSL_GUARDED_BY(mutex_);
  Histogram pass_seconds_ ABSL_GUARDED_BY(mutex_);

  // Keeps a large fleet's reports from queueing for `mutex_` ahead of users' calls.
  absl::Mutex inbox_mutex_ ABSL_ACQUIRED_AFTER(mutex_);
  std::set<const WorkerLink*> links_ ABSL_GUARDED_BY(inbox_mutex_);
  std::vector<std::pair<const WorkerLink*, v1::WorkerReport>> inbox_ ABSL_GUARDED_BY(inbox_mutex_);
  size_t inbox_bytes_ ABSL_GUARDED_BY(inbox_mutex_) = 0;
  // Too much waits for a store that fails, so workers have to keep their events.
  bool backed_up_ ABSL_GUARDED_BY(inbox_mutex_) = false;
  bool woken_ ABSL_GUARDED_BY(inbox_mutex_) = false;
};

}  // namespace temper

#endif  // TEMPER_SERVER_CLUSTER_H_
