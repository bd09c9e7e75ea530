#include "server/dispatch.h"

#include <deque>
#include <limits>
#include <unordered_map>

#include "absl/time/clock.h"
#include "common/job.h"

namespace temper {
namespace {

// Whether the job may begin a run now.
bool IsReady(JobEntry& entry, JobTable& jobs, absl::Time now) {
  if (entry.record.has_run()) return false;
  if (!entry.record.has_retry_time()) return true;
  if (FromTimestamp(entry.record.retry_time()) > now) return false;
  entry.record.clear_retry_time();
  jobs.Touch(entry);
  return true;
}

// For the largest GPU, on the host that has the most of them.
v1::RankTask::Planning PlanningFor(const Fleet& fleet, v1::Device kind) {
  std::pair<int64_t, int> best;
  for (const auto& [name, worker] : fleet) {
    if (worker.lost) continue;
    std::map<int64_t, int> by_memory;
    for (const v1::WorkerDevice& device : worker.report.devices()) {
      if (device.kind() != kind) continue;
      best = std::max(best, {device.memory_bytes(), ++by_memory[device.memory_bytes()]});
    }
  }
  v1::RankTask::Planning planning;
  planning.set_device_memory_bytes(best.first);
  planning.set_ranks_per_host(best.second);
  return planning;
}

// Someone waits on a query, so those go first. Then the team with the fewest under way does.
void DispatchPreparing(JobTable& jobs, Fleet& fleet, Runs& runs) {
  std::multimap<int, WorkerEntry*, std::greater<>> idle;  // by free slots
  std::map<std::string, int> under_way;
  for (auto& [name, worker] : fleet) {
    int slots = worker.report.prepare_slots();
    for (const auto& [id, entry] : worker.tasks) {
      if (entry->record.run().training()) continue;
      --slots;
      ++under_way[entry->job().team()];
    }
    if (slots > 0 && worker.link != nullptr && worker.in_service()) idle.emplace(slots, &worker);
  }
  if (idle.empty()) return;

  std::vector<std::tuple<bool, int, int, int64_t, JobEntry*>> waiting;
  const absl::Time now = absl::Now();
  for (const auto& [ticket, entry] : jobs.InState(v1::JOB_STATE_PREPARING)) {
    if (!IsReady(*entry, jobs, now)) continue;
    waiting.emplace_back(!entry->query, ~entry->job().spec().resources().priority(),
                         under_way[entry->job().team()]++, ticket, entry);
  }
  if (waiting.empty()) return;
  std::ranges::sort(waiting);
  // Lost workers count, so that a job waits for their GPUs and does not crawl on a CPU.
  const bool has_gpus = std::ranges::any_of(fleet, [](const auto& worker) {
    const auto& devices = worker.second.report.devices();
    return std::ranges::count(devices, v1::DEVICE_CUDA, &v1::WorkerDevice::kind) > 0;
  });
  for (auto next = waiting.begin(); next != waiting.end() && !idle.empty(); ++next) {
    JobEntry& entry = *std::get<JobEntry*>(*next);
    v1::ResourcesSpec& resources = *entry.mutable_job().mutable_spec()->mutable_resources();
    if (resources.device() == v1::DEVICE_AUTO) {
      const bool for_gpu = entry.query && entry.query->planning.device_memory_bytes() > 0;
      resources.set_device(has_gpus || for_gpu ? v1::DEVICE_CUDA : v1::DEVICE_CPU);
    }
    auto node = idle.extract(idle.begin());
    runs.StartPreparing(entry, *node.mapped());
    if (--node.key() > 0) idle.insert(std::move(node));
  }
}

// The scheduler's view of one kind of device, and the way back from its indices.
class Problem {
 public:
  Problem(const Config& config, v1::Device kind) : config_(config), kind_(kind) {}

  void AddWorker(const WorkerEntry& worker) {
    const std::map<std::string_view, JobEntry*> assignments = Assignments(worker);
    std::map<int, int> hosts;  // by model
    for (const v1::WorkerDevice& device : worker.report.devices()) {
      if (device.kind() != kind_) continue;
      const bool usable = worker.in_service() && device.problem().empty();
      if (const auto given = assignments.find(device.id()); given != assignments.end()) {
        AddRunning(*given->second, ModelOf(device)).devices += usable ? 1 : 0;
      } else if (usable || (worker.in_service() && device.problem() == kHeldByAnother)) {
        const auto [host, is_new] = hosts.try_emplace(ModelOf(device), state_.hosts.size());
        if (is_new) {
          state_.hosts.push_back({.model = host->first});
          free_.push_back({.worker = &worker});
        }
        const bool free = usable && worker.link != nullptr && device.job_id().empty();
        ++(free ? state_.hosts[host->second].free : state_.hosts[host->second].away);
        if (free) free_[host->second].devices.push_back(device.id());
      }
    }
  }

  void AddQueued(JobEntry& entry) {
    state_.queued.push_back(Describe(entry));
    queued_.push_back(&entry);
  }

  bool empty() const { return queued_.empty(); }

  void Solve(Runs& runs, Histogram& queue_wait) {
    const scheduler::Decision decision = scheduler::Schedule(state_);
    for (size_t i = 0; i < queued_.size(); ++i) queued_[i]->wait = decision.waits[i];
    for (const int i : decision.preemptions) {
      runs.RequestYield(*running_[i], "to give way to a job that comes first");
    }
    for (const scheduler::Start& start : decision.starts) {
      JobEntry& entry = *queued_[start.job];
      queue_wait.Observe(
          absl::ToDoubleSeconds(absl::Now() - FromTimestamp(entry.record.queue_time())));
      runs.StartAttempt(entry, TakeDevices(start), start.backfill);
    }
  }

 private:
  struct FreeDevices {
    const WorkerEntry* worker;
    std::deque<std::string> devices;
  };

  // Like GPUs differ by a few MiB between driver versions, so the model is the name and the GiB.
  int ModelOf(const v1::WorkerDevice& device) {
    const int64_t memory =
        kind_ == v1::DEVICE_CPU ? std::numeric_limits<int64_t>::max() : device.memory_bytes();
    const auto [model, is_new] =
        models_.try_emplace({device.name(), memory >> 30}, state_.model_memory.size());
    if (is_new) state_.model_memory.push_back(memory);
    state_.model_memory[model->second] = std::min(state_.model_memory[model->second], memory);
    return model->second;
  }

  scheduler::Job Describe(const JobEntry& entry) {
    const v1::Job& job = entry.job();
    const auto [team, is_new] = teams_.try_emplace(job.team(), state_.teams.size());
    if (is_new) {
      scheduler::Team& limits = state_.teams.emplace_back();
      const auto* configured = config_.FindTeam(job.team());
      if (configured != nullptr) limits.share = configured->share();
      if (configured != nullptr && configured->has_quota()) limits.quota = configured->quota();
      if (configured == nullptr && !config_.open()) limits.quota = 0;
    }
    return {.ticket = entry.record.ticket(),
            .team = team->second,
            .priority = job.spec().resources().priority(),
            .ranks = job.spec().resources().ranks(),
            .min_memory = job.plan().min_memory_bytes()};
  }

  scheduler::RunningJob& AddRunning(JobEntry& entry, int model) {
    const auto [index, is_new] = running_index_.try_emplace(&entry, running_.size());
    if (is_new) {
      const v1::JobRecord::Run& run = entry.record.run();
      running_.push_back(&entry);
      state_.running.push_back(
          {.job = Describe(entry),
           .model = model,
           .backfill = run.backfill(),
           .yielding = run.killing() || run.pause_requested() || !run.yield_reason().empty()});
    }
    return state_.running[index->second];
  }

  std::vector<v1::Attempt::Host> TakeDevices(const scheduler::Start& start) {
    std::vector<v1::Attempt::Host> hosts;
    int rank = 0;
    for (const auto& [index, ranks] : start.slices) {
      v1::Attempt::Host& host = hosts.emplace_back();
      host.set_worker(free_[index].worker->name());
      host.set_first_rank(rank);
      for (; host.devices_size() < ranks; ++rank) {
        host.add_devices(free_[index].devices.front());
        free_[index].devices.pop_front();
      }
    }
    return hosts;
  }

  const Config& config_;
  const v1::Device kind_;
  scheduler::State state_;
  std::map<std::pair<std::string_view, int64_t>, int> models_;
  std::unordered_map<std::string_view, int> teams_;
  std::unordered_map<JobEntry*, int> running_index_;
  std::vector<FreeDevices> free_;
  std::vector<JobEntry*> queued_;
  std::vector<JobEntry*> running_;
};

}  // namespace

v1::Task OrderWriter::TaskFor(const JobEntry& entry, int part) {
  const v1::Job& job = entry.job();
  v1::Task task;
  task.set_job_id(job.id());
  *task.mutable_spec() = job.spec();
  if (!config_.open()) {
    // A team that was removed is left with no folders, so its tasks are refused.
    v1::Task::Confinement& confinement = *task.mutable_confinement();
    confinement.set_team(job.team());
    if (const auto* team = config_.FindTeam(job.team())) {
      *confinement.mutable_folders() = team->folders();
    }
    const auto token = config_.hub_tokens.find(job.team());
    if (token != config_.hub_tokens.end() && !entry.record.run().training()) {
      confinement.set_hub_token(token->second);
    }
  }
  if (entry.record.run().training()) {
    v1::Task::Train& train = *task.mutable_train();
    *train.mutable_inputs() = entry.record.inputs();
    train.set_attempt(entry.attempt().number());
    *train.mutable_hosts() = entry.attempt().hosts();
    train.set_host(part);
  } else if (entry.query && entry.query->preview) {
    *task.mutable_preview() = *entry.query->preview;
  } else {
    const auto [planning, is_new] = plannings_.try_emplace(job.spec().resources().device());
    if (is_new) planning->second = PlanningFor(fleet_, planning->first);
    *task.mutable_plan() = planning->second;
    if (entry.query) task.mutable_plan()->MergeFrom(entry.query->planning);
  }
  return task;
}

void Dispatch(const Config& config, JobTable& jobs, Fleet& fleet, Runs& runs,
              Histogram& queue_wait) {
  DispatchPreparing(jobs, fleet, runs);
  const absl::Time now = absl::Now();
  Problem gpus(config, v1::DEVICE_CUDA);
  Problem cpus(config, v1::DEVICE_CPU);
  for (const auto& [ticket, entry] : jobs.InState(v1::JOB_STATE_QUEUED)) {
    if (!IsReady(*entry, jobs, now)) continue;
    (entry->job().spec().resources().device() == v1::DEVICE_CPU ? cpus : gpus).AddQueued(*entry);
  }
  for (Problem* problem : {&gpus, &cpus}) {
    if (problem->empty()) continue;
    for (const auto& [name, worker] : fleet) problem->AddWorker(worker);
    problem->Solve(runs, queue_wait);
  }
}

v1::Orders OrderWriter::For(const WorkerEntry& worker) {
  v1::Orders orders;
  for (const auto& [id, entry] : worker.tasks) {
    const v1::JobRecord::Run& run = entry->record.run();
    const int part = PartIndex(*entry, worker);
    v1::TaskOrder& order = *orders.add_tasks();
    order.set_id(id);
    if (!worker.reported_tasks.contains(id)) {
      *order.mutable_task() = TaskFor(*entry, part);
    }
    order.set_pause(run.pause_requested() || !run.yield_reason().empty());
    order.set_kill(run.killing());
    order.set_traces(run.traces());
    order.set_rendezvous(run.rendezvous());
    order.set_stored_sequence(run.parts(part).stored_sequence());
  }
  return orders;
}

}  // namespace temper
