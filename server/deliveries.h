// Has workers send jobs' steps to MLflow, and their results to buckets. See docs/tracking.md.
#ifndef TEMPER_SERVER_DELIVERIES_H_
#define TEMPER_SERVER_DELIVERIES_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/config.h"
#include "server/fleet.h"

namespace temper {

// Makes pending whatever a job that is about to run will owe.
void OweDeliveries(const Config& config, v1::Job& job);

// Only Job.deliveries is stored. The tasks, called errands here, hold no device and can be repeated
// without harm, so a controller that restarts simply gives out new ones. Not thread-safe.
class Deliveries {
 public:
  Deliveries(JobTable& jobs, Fleet& fleet) : jobs_(jobs), fleet_(fleet) {}

  // Starts the errands that are due, and stops those whose job has moved on.
  void Advance(double now);
  // Ignores the report of any other task.
  void Apply(WorkerEntry& worker, const v1::TaskReport& report);
  // Calls `confine` to give a task what its team may use.
  void AddOrders(const WorkerEntry& worker, const Config& config,
                 absl::FunctionRef<void(const v1::Job&, v1::Task&)> confine,
                 v1::Orders& orders) const;

 private:
  // An errand follows one attempt, or settles what is owed after it.
  struct Purpose {
    bool operator==(const Purpose&) const = default;

    int attempt = 0;
    bool follow = false;
  };

  struct Errand {
    Purpose purpose;
    // When the purpose arose, and how often an errand for it has ended with something left to do.
    double since = 0;
    int failures = 0;
    double next_try = 0;
    // Empty between tries.
    std::string task_id;
    std::string worker;
    std::string instance;
    bool stopping = false;
  };

  static std::optional<Purpose> PurposeOf(const JobEntry* entry);
  void Review(JobEntry& entry);
  WorkerEntry* Choose(const JobEntry& entry, const Errand& errand);
  void End(Errand& errand);

  JobTable& jobs_;
  Fleet& fleet_;
  double now_ = 0;
  std::map<std::string, Errand> errands_;  // by job id
  // Found once in each Advance that needs them: the workers that can settle more, with how many.
  std::optional<std::map<WorkerEntry*, int>> room_;
};

}  // namespace temper

#endif  // TEMPER_SERVER_DELIVERIES_H_
