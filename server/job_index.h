// Jobs in the store, and the ways to find them there without holding them all in memory.
#ifndef TEMPER_SERVER_JOB_INDEX_H_
#define TEMPER_SERVER_JOB_INDEX_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/store.h"
#include "temper/v1/controller.pb.h"

namespace temper {

// Whether the controller still has work to do for the job.
bool IsLive(const v1::JobRecord& record);
// The step from which the job would resume.
int SavedStep(const v1::Job& job);
// What a rank needs when the job runs on resources.ranks.
v1::JobRecord::Needs NeedsOf(const v1::JobRecord& record);

// Due whenever the job's state, or whether it is live, has changed.
void IndexJob(const v1::JobRecord& record, Store::Batch& batch);
void EraseJob(const std::string& id, Store::Batch& batch);
// Indexes and bills the jobs that schema version 1 stored.
absl::Status IndexOldJobs(Store& store);

struct JobTotals {
  std::map<v1::JobState, int64_t> by_state;
  int64_t last_ticket = 0;
};
absl::StatusOr<JobTotals> CountJobs(Store& store);

// A condition on the columns of `job_index`, in which a "?" stands for each argument.
using JobFilter = Statement;
// Stops at the first error that `visit` returns.
absl::Status VisitJobs(Store& store, const JobFilter& filter,
                       absl::FunctionRef<absl::Status(v1::JobRecord&)> visit);
absl::StatusOr<std::optional<v1::JobRecord>> ReadJob(Store& store, const JobFilter& filter);

// Whether a job writes inside `folder`, or one that is live or paused reads there. The job `except`
// does not count.
absl::StatusOr<bool> IsUsedByOthers(Store& store, const std::string& folder,
                                    const std::string& except);
// Whether any job names `path`, something in it, or a folder that holds it. A hub repository is
// named as its folder in a cache is, such as "models--Qwen--Qwen3.5-2B".
absl::StatusOr<bool> IsNamedByAJob(Store& store, const fs::path& path);

}  // namespace temper

#endif  // TEMPER_SERVER_JOB_INDEX_H_
