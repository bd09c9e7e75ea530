#include "server/cluster.h"

#include <chrono>
#include <ranges>

#include "absl/log/absl_log.h"
#include "absl/time/clock.h"
#include "common/job.h"
#include "common/rpc.h"
#include "common/text.h"
#include "server/dispatch.h"

namespace temper {
namespace {

constexpr double kCheckSeconds = 0.2;
// Retries fall due and quotas are reloaded without anything asking for a pass.
constexpr double kDispatchSeconds = 1;
// A longer gap between rounds means that the controller was held up. It heard nobody in that time,
// so the time must not count against anybody.
constexpr double kLongestRoundSeconds = 1;
// Lets the calls that waited for one part of a round in before the next.
constexpr absl::Duration kBreath = absl::Microseconds(200);
// While the loop is held up, workers then wait for it, and their reports take no more memory.
constexpr size_t kMaxInbox = 10'000;
// An answer that changes no order only lets the worker forget events, which can wait.
constexpr int kEventsPerAnswer = 32;
constexpr double kForgetLostSeconds = 24 * 3600;

double SteadySeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

v1::WorkerState StateOf(const WorkerEntry& worker) {
  if (worker.lost) return v1::WORKER_STATE_LOST;
  if (worker.link == nullptr) return v1::WORKER_STATE_UNREACHABLE;
  if (!worker.winding_down()) return v1::WORKER_STATE_READY;
  return worker.tasks.empty() ? v1::WORKER_STATE_DRAINED : v1::WORKER_STATE_DRAINING;
}

v1::Worker View(const WorkerEntry& worker) {
  v1::Worker view;
  view.set_name(worker.name());
  view.set_state(StateOf(worker));
  view.set_address(worker.report.address());
  *view.mutable_devices() = worker.report.devices();
  const auto assignments = Assignments(worker);
  for (v1::WorkerDevice& device : *view.mutable_devices()) {
    if (worker.lost) device.clear_job_id();
    const auto given = assignments.find(device.id());
    if (given != assignments.end()) device.set_job_id(given->second->job().id());
  }
  return view;
}

bool SameDevices(const v1::WorkerReport& a, const v1::WorkerReport& b) {
  return std::ranges::equal(a.devices(), b.devices(), [](const auto& x, const auto& y) {
    return x.id() == y.id() && x.problem() == y.problem() && x.job_id() == y.job_id();
  });
}

}  // namespace

Cluster::Cluster(Store& store, Access& access, const RecoveryPolicy& policy, fs::path home)
    : store_(store),
      access_(access),
      home_(std::move(home)),
      runs_(jobs_, fleet_, policy),
      queue_wait_({1, 10, 60, 600, 3600, 6 * 3600, 24 * 3600}),
      pass_seconds_({0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1}) {}

absl::StatusOr<std::unique_ptr<Cluster>> Cluster::Open(Store& store, Access& access,
                                                       const RecoveryPolicy& policy,
                                                       fs::path home) {
  std::unique_ptr<Cluster> cluster(new Cluster(store, access, policy, std::move(home)));
  const absl::MutexLock lock(cluster->mutex_);
  ABSL_RETURN_IF_ERROR(cluster->jobs_.Load(store));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Store::Row> rows, store.ReadAll(Store::Table::kWorkers));
  for (const Store::Row& row : rows) {
    v1::Worker saved;
    if (!saved.ParseFromString(row.data)) return absl::DataLossError("a stored worker is corrupt");
    WorkerEntry& worker = cluster->fleet_[row.key];
    worker.report.set_name(row.key);
    *worker.report.mutable_devices() = saved.devices();
    worker.drained = saved.state() == v1::WORKER_STATE_DRAINED;
    worker.lost = saved.state() == v1::WORKER_STATE_LOST;
    worker.report.set_leaving(worker.lost);
  }
  cluster->runs_.Adopt();
  return cluster;
}

void Cluster::Run(const std::function<bool()>& stop) {
  double last = SteadySeconds();
  while (!stop()) {
    {
      const absl::MutexLock lock(inbox_mutex_);
      inbox_mutex_.AwaitWithTimeout(absl::Condition(&woken_), absl::Seconds(kCheckSeconds));
      woken_ = false;
    }
    const double start = SteadySeconds();
    Tick(std::min(start - std::exchange(last, start), kLongestRoundSeconds));
    // Lets reports gather, and leaves callers most of the lock's time.
    absl::SleepFor(absl::Seconds(std::clamp(4 * (SteadySeconds() - start), 0.005, kCheckSeconds)));
  }
}

void Cluster::Wake() {
  const absl::MutexLock lock(inbox_mutex_);
  woken_ = true;
}

void Cluster::Tick(double elapsed_seconds) {
  const std::shared_ptr<const Config> config = access_.config();
  {
    const absl::MutexLock lock(mutex_);
    ReadInbox();
    unchecked_seconds_ += elapsed_seconds;
    if (unchecked_seconds_ >= kCheckSeconds) runs_.Advance(std::exchange(unchecked_seconds_, 0));
    Commit().IgnoreError();  // The last part of the round tries again.
  }
  absl::SleepFor(kBreath);
  {
    const absl::MutexLock lock(mutex_);
    needs_dispatch_ |= runs_.TakeFreed() || runs_.now() - dispatch_time_ >= kDispatchSeconds;
    if (std::exchange(needs_dispatch_, false)) {
      const double start = SteadySeconds();
      Dispatch(*config, jobs_, fleet_, runs_, queue_wait_);
      pass_seconds_.Observe(SteadySeconds() - start);
      dispatch_time_ = runs_.now();
    }
  }
  absl::SleepFor(kBreath);
  const absl::MutexLock lock(mutex_);
  if (const absl::Status status = Commit(); !status.ok()) {
    ABSL_LOG_EVERY_N_SEC(ERROR, 10) << status.message();
    return;
  }
  OrderWriter orders(fleet_, *config);
  for (auto& [name, worker] : fleet_) {
    if (worker.link != nullptr && std::exchange(worker.needs_orders, false)) {
      worker.link->Send(orders.For(worker));
    }
  }
}

absl::Status Cluster::Commit() {
  Store::Batch batch;
  for (const auto& [name, worker] : fleet_) {
    if (worker.lost && !worker.drained && runs_.now() - worker.heard_time > kForgetLostSeconds) {
      batch.erasures.emplace_back(Store::Table::kWorkers, name);
    } else if (worker.needs_saving) {
      v1::Worker saved;
      // Only a worker that said goodbye is not waited for after a restart.
      const bool left = worker.lost && worker.report.leaving();
      saved.set_state(left ? v1::WORKER_STATE_LOST : v1::WORKER_STATE_READY);
      if (worker.drained) saved.set_state(v1::WORKER_STATE_DRAINED);
      *saved.mutable_devices() = worker.report.devices();
      batch.puts.push_back({Store::Table::kWorkers, {name, saved.SerializeAsString()}});
    }
  }
  ABSL_RETURN_IF_ERROR(jobs_.Commit(store_, batch));
  for (const auto& [table, row] : batch.puts) fleet_.at(row.key).needs_saving = false;
  for (const auto& [table, name] : batch.erasures) fleet_.erase(name);
  return absl::OkStatus();
}

void Cluster::WindDown(WorkerEntry& worker) {
  for (const auto& [id, entry] : worker.tasks) {
    if (entry->record.run().training()) {
      runs_.RequestYield(*entry, absl::StrCat("to leave worker ", worker.name()));
    }
  }
}

absl::Status Cluster::Report(WorkerLink& link, v1::WorkerReport report) {
  if (report.protocol() != kWorkerProtocol) {
    return absl::FailedPreconditionError(absl::StrCat("the worker speaks protocol ",
                                                      report.protocol(), " and the controller ",
                                                      kWorkerProtocol, "; upgrade the older one"));
  }
  if (!IsPlainName(report.name())) return BadField("name", kPlainNameRule);
  {
    const absl::MutexLock lock(inbox_mutex_);
    if (links_.contains(&link) && inbox_.size() < kMaxInbox) {
      inbox_.emplace_back(&link, std::move(report));
      woken_ = true;
      return absl::OkStatus();
    }
  }
  const absl::MutexLock lock(mutex_);
  ReadInbox();
  WorkerEntry& worker = fleet_[report.name()];
  if (worker.report.instance() != report.instance()) {
    if (worker.link != nullptr) {
      return absl::AlreadyExistsError(absl::StrCat("another worker called ", report.name(),
                                                   " is connected; give each its own --name"));
    }
    runs_.LoseParts(worker, "was restarted");
    worker.needs_saving = true;
  }
  if (worker.link != &link) {
    ABSL_LOG(INFO) << "worker " << report.name() << " is connected";
    if (worker.link != nullptr) worker.link->Close();
    worker.link = &link;
    worker.needs_orders = needs_dispatch_ = true;
  }
  Hear(worker, std::move(report));
  const absl::MutexLock inbox_lock(inbox_mutex_);
  links_.insert(&link);
  woken_ = true;
  return absl::OkStatus();
}

void Cluster::ReadInbox() {
  absl::ReleasableMutexLock lock(inbox_mutex_);
  auto reports = std::exchange(inbox_, {});
  lock.Release();
  for (auto& [link, report] : reports) {
    // On its next link, a worker sends again whatever was not stored.
    const auto found = fleet_.find(report.name());
    if (found != fleet_.end() && found->second.link == link) Hear(found->second, std::move(report));
  }
}

void Cluster::Hear(WorkerEntry& worker, v1::WorkerReport report) {
  google::protobuf::RepeatedPtrField<v1::TaskReport> tasks;
  tasks.Swap(report.mutable_tasks());
  needs_dispatch_ |= !SameDevices(worker.report, report);
  worker.report = std::move(report);
  worker.heard_time = runs_.now();
  worker.lost = false;
  worker.reported_tasks.clear();
  for (const v1::TaskReport& task : tasks) {
    worker.reported_tasks.insert(task.id());
    runs_.Apply(worker, task);
    worker.needs_orders |= std::ranges::any_of(task.events(), [](const v1::TaskEvent& event) {
      return event.sequence() % kEventsPerAnswer == 0;
    });
  }
  if (worker.winding_down()) WindDown(worker);
  worker.needs_orders |= worker.report.leaving() ||
                         !std::ranges::equal(worker.reported_tasks, std::views::keys(worker.tasks));
}

void Cluster::Disconnect(WorkerLink& link, const std::string& name) {
  const absl::MutexLock lock(mutex_);
  ReadInbox();
  {
    const absl::MutexLock inbox_lock(inbox_mutex_);
    links_.erase(&link);
    woken_ = true;
  }
  const auto found = fleet_.find(name);
  if (found == fleet_.end() || found->second.link != &link) return;
  WorkerEntry& worker = found->second;
  ABSL_LOG(INFO) << "worker " << name << " has disconnected";
  worker.link = nullptr;
  // One that said it was leaving, and holds nothing, is not worth waiting for.
  if (worker.report.leaving() && worker.reported_tasks.empty()) {
    worker.lost = worker.needs_saving = true;
    runs_.LoseParts(worker, "has shut down");
  }
}

v1::ListWorkersResponse Cluster::ListWorkers() {
  const absl::MutexLock lock(mutex_);
  v1::ListWorkersResponse response;
  for (const auto& [name, worker] : fleet_) *response.add_workers() = View(worker);
  return response;
}

absl::StatusOr<v1::Worker> Cluster::SetDrained(const std::string& name, bool drained) {
  const absl::MutexLock lock(mutex_);
  const auto found = fleet_.find(name);
  if (found == fleet_.end()) return absl::NotFoundError(absl::StrCat("no worker is called ", name));
  WorkerEntry& worker = found->second;
  worker.drained = drained;
  if (drained) WindDown(worker);
  worker.needs_saving = needs_dispatch_ = true;
  Wake();
  v1::Worker view = View(worker);
  ABSL_RETURN_IF_ERROR(Commit());
  return view;
}

void Cluster::Collect(Scrape& scrape) {
  const absl::MutexLock lock(mutex_);
  for (int number = v1::JobState_MIN + 1; number <= v1::JobState_MAX; ++number) {
    const auto state = static_cast<v1::JobState>(number);
    const auto count = std::ranges::count_if(jobs_.InState(state),
                                             [](const auto& job) { return !job.second->query; });
    scrape.Gauge("temper_jobs", "Jobs by state.", {{"state", ShortName(state)}}, count);
  }
  std::map<v1::WorkerState, int> workers;
  int left = 0;
  std::map<std::string, int> gpus = {{"free", 0}, {"busy", 0}, {"unavailable", 0}};
  for (const auto& [name, worker] : fleet_) {
    const v1::Worker view = View(worker);
    // One that was stopped or drained on purpose should raise no alert.
    ++(worker.lost && worker.winding_down() ? left : workers[view.state()]);
    for (const v1::WorkerDevice& device : view.devices()) {
      if (device.kind() != v1::DEVICE_CUDA) continue;
      const bool offered = view.state() == v1::WORKER_STATE_READY && device.problem().empty();
      ++gpus[!device.job_id().empty() ? "busy" : offered ? "free" : "unavailable"];
    }
  }
  for (const auto& [state, count] : gpus) {
    scrape.Gauge("temper_gpus", "GPUs by state.", {{"state", state}}, count);
  }
  for (int number = v1::WorkerState_MIN + 1; number <= v1::WorkerState_MAX; ++number) {
    const auto state = static_cast<v1::WorkerState>(number);
    scrape.Gauge("temper_workers", "Workers by state.", {{"state", ShortName(state)}},
                 workers[state]);
  }
  scrape.Gauge("temper_workers", "Workers by state.", {{"state", "left"}}, left);
  scrape.Distribution("temper_queue_wait_seconds", "Time from queueing to an attempt's start.", {},
                      queue_wait_);
  scrape.Distribution("temper_scheduling_pass_seconds", "Time that a scheduling pass takes.", {},
                      pass_seconds_);
}

}  // namespace temper
