#include "server/orders.h"

#include <cmath>

#include "server/dispatch.h"
#include "server/usage.h"

namespace temper {
namespace {

// Unless told otherwise, a worker gives each rank one device's share of the host's memory. The
// scheduler has kept further shares for a job that needs more.
void GrantHostMemory(const JobEntry& entry, const WorkerEntry& worker,
                     v1::ResourcesSpec& resources) {
  const auto& ids = entry.attempt().hosts(PartIndex(entry, worker)).devices();
  const auto device = std::ranges::find(worker.report.devices(), ids[0], &v1::WorkerDevice::id);
  if (resources.host_memory_gib() > 0 || device == worker.report.devices().end()) return;
  const auto share = static_cast<double>(MemoryShare(worker, device->kind()));
  const auto need = static_cast<double>(
      Describe(entry).NeedsOn(resources.ranks()).HostMemoryBeside(device->memory_bytes()));
  if (share == 0 || need <= share) return;
  resources.set_host_memory_gib(std::ceil(ids.size() * need / share) * share / ids.size() /
                                (1 << 30));
}

}  // namespace

// For the largest GPU that the job may have, on the host that has the most of them.
const v1::RankTask::Planning& OrderWriter::PlanningFor(const v1::ResourcesSpec& resources) {
  const auto [known, is_new] = plannings_.try_emplace(
      {resources.device(), {resources.gpu_models().begin(), resources.gpu_models().end()}});
  if (!is_new) return known->second;
  std::tuple<bool, int64_t, int, int64_t> best;
  for (const auto& [name, worker] : fleet_) {
    if (worker.lost) continue;
    std::map<int64_t, int> by_memory;
    for (const v1::WorkerDevice& device : worker.report.devices()) {
      if (device.kind() != resources.device()) continue;
      best =
          std::max(best, {Accepts(resources, device.name()), device.memory_bytes(),
                          ++by_memory[device.memory_bytes()], worker.report.host_memory_bytes()});
    }
  }
  known->second.set_device_memory_bytes(std::get<1>(best));
  known->second.set_ranks_per_host(std::get<2>(best));
  known->second.set_host_memory_bytes(std::get<3>(best));
  return known->second;
}

void OrderWriter::Confine(const v1::Job& job, bool secrets, v1::Task& task) const {
  if (config_.open()) return;
  // A team that was removed is left with no folders, so its tasks are refused.
  v1::Task::Confinement& confinement = *task.mutable_confinement();
  confinement.set_team(job.team());
  if (const auto* team = config_.FindTeam(job.team())) {
    for (const std::string& folder : ReadableFolders(*team)) confinement.add_folders(folder);
    *confinement.mutable_read_only_folders() = team->read_only_folders();
  }
  if (!secrets) return;
  *confinement.mutable_s3() = config_.DestinationsOf(job.team()).s3;
  const auto token = config_.hub_tokens.find(job.team());
  if (token != config_.hub_tokens.end()) confinement.set_hub_token(token->second);
}

v1::Task OrderWriter::TaskFor(const JobEntry& entry, const WorkerEntry& worker) {
  const v1::Job& job = entry.job();
  v1::Task task;
  task.set_job_id(job.id());
  *task.mutable_spec() = job.spec();
  v1::ResourcesSpec& resources = *task.mutable_spec()->mutable_resources();
  Confine(job, /*secrets=*/!entry.record.run().training(), task);
  if (entry.record.run().training()) {
    resources.set_ranks(RanksOf(entry.attempt()));
    GrantHostMemory(entry, worker, resources);
    v1::Task::Train& train = *task.mutable_train();
    *train.mutable_inputs() = entry.record.inputs();
    train.set_attempt(entry.attempt().number());
    *train.mutable_hosts() = entry.attempt().hosts();
    train.set_host(PartIndex(entry, worker));
  } else if (entry.query && entry.query->preview) {
    *task.mutable_preview() = *entry.query->preview;
  } else {
    if (entry.record.planning_min_ranks()) resources.set_ranks(resources.min_ranks());
    *task.mutable_plan() = PlanningFor(resources);
    if (entry.query) task.mutable_plan()->MergeFrom(entry.query->planning);
  }
  return task;
}

v1::Orders OrderWriter::For(const WorkerEntry& worker) {
  v1::Orders orders;
  for (const auto& [id, entry] : worker.tasks) {
    const v1::JobRecord::Run& run = entry->record.run();
    v1::TaskOrder& order = *orders.add_tasks();
    order.set_id(id);
    if (!worker.reported_tasks.contains(id)) *order.mutable_task() = TaskFor(*entry, worker);
    order.set_pause(run.training() && entry->attempt().stop_reason());
    order.set_kill(run.killing());
    order.set_traces(run.traces());
    order.set_rendezvous(run.rendezvous());
    order.set_stored_sequence(run.parts(PartIndex(*entry, worker)).stored_sequence());
  }
  const auto confine = [&](const v1::Job& job, v1::Task& task) {
    Confine(job, /*secrets=*/true, task);
  };
  deliveries_.AddOrders(worker, config_, confine, orders);
  return orders;
}

}  // namespace temper
