#include "server/views.h"

namespace temper {
namespace {

// With the longest names of metrics, a page stays under the 4 MiB that clients accept by default.
constexpr size_t kMaxEventBytes = 3 << 20;

}  // namespace

absl::StatusOr<v1::ListJobStepsResponse> ListJobSteps(Cluster& cluster, Store& store,
                                                      const Caller& caller,
                                                      const v1::ListJobStepsRequest& request) {
  ABSL_RETURN_IF_ERROR(cluster.GetPosition(caller, request.id()).status());
  v1::ListJobStepsResponse page;
  page.set_sequence(request.after_sequence());
  v1::JobEvent event;
  for (size_t bytes = 0; bytes < kMaxEventBytes;) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Store::Row> rows,
                          store.ReadAfter(request.id(), Store::Journal::kEvents, page.sequence()));
    if (rows.empty()) return page;
    for (const Store::Row& row : rows) {
      if (!event.ParseFromString(row.data)) return absl::DataLossError("an entry is corrupt");
      if (event.has_step()) page.add_steps()->Swap(event.mutable_step());
      bytes += row.data.size();
    }
    page.set_sequence(event.sequence());
  }
  page.set_more(true);
  return page;
}

v1::ListWorkersResponse FleetFor(Cluster& cluster, const Caller& caller) {
  v1::ListWorkersResponse fleet = cluster.ListWorkers();
  const bool is_operator = caller.role == v1::ROLE_OPERATOR;
  std::map<std::string, bool> visible;  // by job id
  for (v1::Worker& worker : *fleet.mutable_workers()) {
    worker.clear_address();
    if (is_operator) continue;
    // These may quote the failure of any team's job.
    worker.clear_problem();
    worker.clear_warnings();
    for (v1::WorkerDevice& device : *worker.mutable_devices()) {
      if (device.job_id().empty()) continue;
      const auto [job, is_new] = visible.try_emplace(device.job_id());
      if (is_new) job->second = cluster.GetPosition(caller, job->first).ok();
      if (job->second) continue;
      device.clear_job_id();
      device.set_problem("another team's job holds it");
    }
  }
  if (!is_operator) fleet.clear_warnings();
  return fleet;
}

}  // namespace temper
