#ifndef TEMPER_SERVER_FLEET_H_
#define TEMPER_SERVER_FLEET_H_

#include <map>
#include <set>
#include <string>

#include "server/job_table.h"

namespace temper {

// A worker's open stream.
class WorkerLink {
 public:
  virtual ~WorkerLink() = default;
  // Neither may block or call back. Orders that are not yet written are replaced.
  virtual void Send(v1::Orders orders) = 0;
  virtual void Close() = 0;
};

struct WorkerEntry {
  // The last report, without its tasks. After a restart, only its name and devices.
  v1::WorkerReport report;
  std::set<std::string> reported_tasks;
  // The jobs that have an unfinished part here, by task id.
  std::map<std::string, JobEntry*> tasks;
  WorkerLink* link = nullptr;
  double heard_time = 0;
  bool drained = false;
  bool lost = false;
  bool needs_orders = false;
  bool needs_saving = false;

  const std::string& name() const { return report.name(); }
  bool winding_down() const { return drained || report.leaving(); }
  // One that is only out of reach still counts as part of the fleet.
  bool in_service() const { return !lost && !winding_down(); }
};

// By name.
using Fleet = std::map<std::string, WorkerEntry>;

// The place of `worker` among the parts of the job's run, and among its attempt's hosts.
inline int PartIndex(const JobEntry& entry, const WorkerEntry& worker) {
  const auto& parts = entry.record.run().parts();
  return std::ranges::find(parts, worker.name(), &v1::JobRecord::Part::worker) - parts.begin();
}

// The job that was given each of the worker's devices, by device id.
inline std::map<std::string_view, JobEntry*> Assignments(const WorkerEntry& worker) {
  std::map<std::string_view, JobEntry*> assignments;
  for (const auto& [task, entry] : worker.tasks) {
    if (!entry->record.run().training()) continue;
    for (const std::string& id : entry->attempt().hosts(PartIndex(*entry, worker)).devices()) {
      assignments[id] = entry;
    }
  }
  return assignments;
}

}  // namespace temper

#endif  // TEMPER_SERVER_FLEET_H_
