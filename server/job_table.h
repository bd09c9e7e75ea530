#ifndef TEMPER_SERVER_JOB_TABLE_H_
#define TEMPER_SERVER_JOB_TABLE_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "server/job_index.h"
#include "server/store.h"
#include "server/times.h"
#include "temper/v1/controller.pb.h"
#include "temper/v1/task.pb.h"

namespace temper {

// A PlanJob or PreviewJob call. It is prepared like a job, but never stored, listed or trained.
struct Query {
  v1::RankTask::Planning planning;
  std::optional<v1::PrepareRequest::Preview> preview;
  std::vector<v1::PreviewExample> examples;
  size_t example_bytes = 0;
  // The call has returned.
  bool abandoned = false;
};

struct JobEntry {
  v1::JobRecord record;

  // The rest does not outlast the process.
  std::optional<Query> query;
  // From the scheduler's last pass.
  v1::WaitReason wait = v1::WAIT_REASON_DEVICES;
  int position = 0;
  // The newest. Each has an address of its own, by which a caller tells that one has come.
  std::shared_ptr<const v1::Profile> profile;
  // What the current run has reported. Times are Cluster's.
  struct Watch {
    v1::PrepareProgress progress;
    std::optional<v1::PreparedJob> prepared;
    std::map<int, v1::TaskReport::Rank> ranks;
    double start_time = 0;
    double progress_time = 0;
    double failure_time = 0;
    double kill_time = 0;
  } watch;
  // The state, and whether it was live, when the store's index last had it.
  std::pair<v1::JobState, bool> indexed;

  const v1::Job& job() const { return record.job(); }
  v1::Job& mutable_job() { return *record.mutable_job(); }
  // While the run is one that trains.
  v1::Attempt& attempt() { return *mutable_job().mutable_attempts()->rbegin(); }
  const v1::Attempt& attempt() const { return *job().attempts().rbegin(); }
};

// The live jobs, any that was fetched a moment ago, and the changes that the store does not have
// yet. Not thread-safe.
class JobTable {
 public:
  using ByTicket = std::map<int64_t, JobEntry*>;
  // May add to what is written with a change of state.
  using Listener = std::function<void(const JobEntry&, const v1::JobEvent&, Store::Batch&)>;

  explicit JobTable(Store& store, Listener listener = nullptr)
      : store_(store), listener_(std::move(listener)) {}

  absl::Status Load();
  // Writes the changes so far, and then `more`. If that fails, only `more` is not tried again.
  absl::Status Commit(Store::Batch more = {});
  // Forgets the jobs that are not live, and ends all pointers to them.
  void Evict();

  // Each of these commits, or else changes nothing. `change` may touch no other job.
  absl::StatusOr<JobEntry*> Create(v1::JobRecord record);
  absl::Status Change(JobEntry& entry, absl::FunctionRef<void()> change);
  absl::Status Delete(const std::vector<JobEntry*>& entries, Store::Batch more = {});

  // Gives the record a ticket.
  JobEntry& Add(v1::JobRecord record, std::optional<Query> query = std::nullopt);
  // For a query.
  void Remove(JobEntry& entry);
  // Call after changing a record.
  void Touch(JobEntry& entry);
  void SetState(JobEntry& entry, v1::JobState state);
  // Fills in all but the event's detail.
  v1::JobEvent AddEvent(JobEntry& entry, const v1::JobEvent& detail);
  void AddLog(JobEntry& entry, v1::LogLine line);
  // For anything else that must reach the disk with the changes so far.
  Store::Batch& pending() { return pending_; }

  // Among those in memory, which every live job is.
  JobEntry* Find(const std::string& id) const;
  // Also from the store. Null if there is none.
  absl::StatusOr<JobEntry*> Fetch(const std::string& id);
  absl::StatusOr<JobEntry*> FetchRequest(const std::string& team, const std::string& request_id);
  // A job that writes to `path` or is going to, other than the one with that id.
  const JobEntry* Writer(const std::string& path, const std::string& except) const;
  // Those in memory, without queries.
  const ByTicket& all() const { return all_; }
  // Those in memory, with queries.
  const ByTicket& InState(v1::JobState state) { return by_state_[state]; }
  int64_t Count(v1::JobState state) { return totals_.by_state[state]; }
  int ActiveJobs(const std::string& team) { return active_[team]; }

 private:
  JobEntry& Keep(v1::JobRecord record, std::optional<Query> query);
  JobEntry& KeepStored(v1::JobRecord record);
  void Forget(JobEntry& entry);
  absl::StatusOr<JobEntry*> Fetch(const JobFilter& filter);
  // Each adds the entry to, or with a `sign` of -1 takes it from, what depends on its state.
  void Index(JobEntry& entry, int sign);
  void Tally(const JobEntry& entry, int sign);

  Store& store_;
  const Listener listener_;
  std::unordered_map<std::string, std::unique_ptr<JobEntry>> by_id_;
  ByTicket all_;
  std::map<v1::JobState, ByTicket> by_state_;
  std::set<std::pair<std::string, JobEntry*>> by_output_;
  std::map<std::string, int> active_;
  JobTotals totals_;

  std::set<JobEntry*> changed_;
  Store::Batch pending_;
};

}  // namespace temper

#endif  // TEMPER_SERVER_JOB_TABLE_H_
