#ifndef TEMPER_SERVER_JOB_TABLE_H_
#define TEMPER_SERVER_JOB_TABLE_H_

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/time/time.h"
#include "server/scheduler.h"
#include "server/store.h"
#include "temper/v1/controller.pb.h"
#include "temper/v1/task.pb.h"

namespace temper {

google::protobuf::Timestamp ToTimestamp(absl::Time time);
absl::Time FromTimestamp(const google::protobuf::Timestamp& time);

// A PlanJob or PreviewJob call. It is prepared like a job, but never stored, listed or trained.
struct Query {
  v1::RankTask::Planning planning;
  std::optional<v1::PrepareRequest::Preview> preview;
  std::vector<v1::PreviewExample> examples;
  // The call has returned.
  bool abandoned = false;
};

struct JobEntry {
  v1::JobRecord record;

  // The rest does not outlast the process.
  std::optional<Query> query;
  scheduler::Wait wait = scheduler::Wait::kDevicesInUse;
  // The newest. Each has an address of its own, by which a caller tells that one has come.
  std::shared_ptr<const v1::Profile> profile;
  // What the current run has reported. Times are Cluster's.
  struct Watch {
    v1::PrepareProgress progress;
    std::optional<v1::PreparedJob> prepared;
    std::map<int, v1::TaskReport::Rank> ranks;
    double progress_time = 0;
    double failure_time = 0;
    double kill_time = 0;
  } watch;

  const v1::Job& job() const { return record.job(); }
  v1::Job& mutable_job() { return *record.mutable_job(); }
  // While the run is one that trains.
  v1::Attempt& attempt() { return *mutable_job().mutable_attempts()->rbegin(); }
  const v1::Attempt& attempt() const { return *job().attempts().rbegin(); }
};

// The job as the API shows it.
v1::Job View(const JobEntry& entry);
// An event without detail that gives the job's state now.
v1::JobEvent StatusEvent(const JobEntry& entry);

// Every job, in memory, and the changes that the store does not have yet. Not thread-safe.
class JobTable {
 public:
  using ByTicket = std::map<int64_t, JobEntry*>;

  absl::Status Load(Store& store);
  // Writes the changes so far, with `batch`. If that fails they are kept for the next try.
  absl::Status Commit(Store& store, Store::Batch batch);

  // Gives the record a ticket if it has none.
  JobEntry& Add(v1::JobRecord record, std::optional<Query> query = std::nullopt);
  void Remove(JobEntry& entry);
  // Call after changing a record.
  void Touch(JobEntry& entry);
  void SetState(JobEntry& entry, v1::JobState state);
  // Fills in all but the event's detail.
  void AddEvent(JobEntry& entry, const v1::JobEvent& detail);
  void AddLog(JobEntry& entry, v1::LogLine line);

  JobEntry* Find(const std::string& id) const;
  JobEntry* FindRequest(const std::string& team, const std::string& request_id) const;
  // The jobs that write to `path`, or with `nested` to a folder inside it.
  std::vector<JobEntry*> Writers(const std::string& path, bool nested = false) const;
  const ByTicket& all() const { return all_; }
  const ByTicket& InState(v1::JobState state) { return by_state_[state]; }
  int ActiveJobs(const std::string& team) { return active_[team]; }

 private:
  void Index(JobEntry& entry, bool present);

  std::unordered_map<std::string, std::unique_ptr<JobEntry>> by_id_;
  ByTicket all_;
  std::map<v1::JobState, ByTicket> by_state_;
  std::map<std::pair<std::string, std::string>, JobEntry*> by_request_;
  std::set<std::pair<std::string, JobEntry*>> by_output_;
  std::map<std::string, int> active_;
  int64_t last_ticket_ = 0;

  std::set<JobEntry*> changed_;
  std::vector<Store::Batch::Entry> appended_;
  std::vector<std::string> removed_;
};

}  // namespace temper

#endif  // TEMPER_SERVER_JOB_TABLE_H_
