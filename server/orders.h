// Tells workers what they have been given.
#ifndef TEMPER_SERVER_ORDERS_H_
#define TEMPER_SERVER_ORDERS_H_

#include "server/config.h"
#include "server/deliveries.h"
#include "server/fleet.h"

namespace temper {

// Writes the orders of one round. The fleet must not change meanwhile.
class OrderWriter {
 public:
  OrderWriter(const Fleet& fleet, const Config& config, const Deliveries& deliveries)
      : fleet_(fleet), config_(config), deliveries_(deliveries) {}
  v1::Orders For(const WorkerEntry& worker);

 private:
  // Only the stages that reach the hub and buckets get `secrets`.
  void Confine(const v1::Job& job, bool secrets, v1::Task& task) const;
  v1::Task TaskFor(const JobEntry& entry, const WorkerEntry& worker);
  const v1::RankTask::Planning& PlanningFor(const v1::ResourcesSpec& resources);

  const Fleet& fleet_;
  const Config& config_;
  const Deliveries& deliveries_;
  // Each takes a look at every device, so it is found once. By kind and resources.gpu_models.
  std::map<std::pair<v1::Device, std::vector<std::string>>, v1::RankTask::Planning> plannings_;
};

}  // namespace temper

#endif  // TEMPER_SERVER_ORDERS_H_
