#include "server/cluster.h"

#include <chrono>
#include <ranges>

#include "absl/log/absl_log.h"
#include "absl/time/clock.h"
#include "common/job.h"
#include "common/rpc.h"
#include "common/text.h"
#include "server/dispatch.h"
#include "server/orders.h"
#include "server/webhooks.h"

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
constexpr size_t kMaxInboxBytes = 32 << 20;
// Events and log lines that the store has refused.
constexpr size_t kMaxUnstored = 10'000;
// An answer that changes no order only lets the worker forget events, which can wait.
constexpr int kEventsPerAnswer = 32;
constexpr double kForgetLostSeconds = 24 * 3600;

double SteadySeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

v1::WorkerRecord RecordOf(const WorkerEntry& worker) {
  v1::WorkerRecord record;
  // Only a worker that said goodbye is not waited for after a restart.
  const bool left = worker.lost && worker.report.leaving();
  record.set_state(left ? v1::WORKER_STATE_LOST : v1::WORKER_STATE_READY);
  if (worker.drained) record.set_state(v1::WORKER_STATE_DRAINED);
  *record.mutable_devices() = worker.report.devices();
  record.set_host_memory_bytes(worker.report.host_memory_bytes());
  record.set_fault(worker.fault);
  *record.mutable_fault_time() = ToTimestamp(worker.fault_time);
  record.set_faults(worker.faults);
  return record;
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
      jobs_(store,
            [&access](const JobEntry& entry, const v1::JobEvent& event, Store::Batch& batch) {
              QueueWebhooks(*access.config(), entry.job(), event, batch);
            }),
      runs_(jobs_, fleet_, policy),
      queue_wait_({1, 10, 60, 600, 3600, 6 * 3600, 24 * 3600}),
      pass_seconds_({0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1}) {}

absl::StatusOr<std::unique_ptr<Cluster>> Cluster::Open(Store& store, Access& access,
                                                       const RecoveryPolicy& policy,
                                                       fs::path home) {
  std::unique_ptr<Cluster> cluster(new Cluster(store, access, policy, std::move(home)));
  const absl::MutexLock lock(cluster->mutex_);
  ABSL_RETURN_IF_ERROR(cluster->jobs_.Load());
  ABSL_ASSIGN_OR_RETURN(const std::vector<Store::Row> rows, store.ReadAll(Store::Table::kWorkers));
  for (const Store::Row& row : rows) {
    v1::WorkerRecord saved;
    if (!saved.ParseFromString(row.data)) return absl::DataLossError("a stored worker is corrupt");
    WorkerEntry& worker = cluster->fleet_[row.key];
    worker.report.set_name(row.key);
    *worker.report.mutable_devices() = saved.devices();
    worker.report.set_host_memory_bytes(saved.host_memory_bytes());
    worker.fault = saved.fault();
    worker.fault_time = FromTimestamp(saved.fault_time());
    worker.faults = saved.faults();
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
    jobs_.Evict();
    ReadInbox();
    // While the store fails no order goes out, so no time may count against anybody.
    if (!store_fails_) unchecked_seconds_ += elapsed_seconds;
    if (unchecked_seconds_ >= kCheckSeconds) {
      runs_.Advance(std::exchange(unchecked_seconds_, 0), *config);
      deliveries_.Advance(runs_.now());
    }
    Commit().IgnoreError();  // The last part of the round tries again.
    const absl::MutexLock inbox_lock(inbox_mutex_);
    backed_up_ = jobs_.pending().size() > kMaxUnstored;
  }
  absl::SleepFor(kBreath);
  {
    const absl::MutexLock lock(mutex_);
    needs_dispatch_ |= runs_.TakeFreed() || runs_.now() - dispatch_time_ >= kDispatchSeconds;
    if (!store_fails_ && std::exchange(needs_dispatch_, false)) {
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
  OrderWriter orders(fleet_, *config, deliveries_);
  for (auto& [name, worker] : fleet_) {
    if (worker.link != nullptr && std::exchange(worker.needs_orders, false)) {
      worker.link->Send(orders.For(worker));
    }
  }
}

absl::Status Cluster::Commit() {
  Store::Batch batch;
  auto forgotten = [&](const auto& named) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const WorkerEntry& worker = named.second;
    return worker.lost && !worker.drained && worker.ending.empty() &&
           runs_.now() - worker.heard_time > kForgetLostSeconds;
  };
  for (const auto& named : fleet_) {
    if (forgotten(named)) {
      batch.push_back(Store::Erase(Store::Table::kWorkers, named.first));
    } else if (named.second.needs_saving) {
      batch.push_back(Store::Put(Store::Table::kWorkers, named.first,
                                 RecordOf(named.second).SerializeAsString()));
    }
  }
  const bool any = !batch.empty();
  absl::Status status = jobs_.Commit(std::move(batch));
  store_fails_ = !status.ok();
  if (!status.ok() || !any) return status;
  for (auto& [name, worker] : fleet_) worker.needs_saving = false;
  std::erase_if(fleet_, forgotten);
  return status;
}

void Cluster::WindDown(WorkerEntry& worker) {
  for (const auto& [id, entry] : worker.tasks) {
    if (entry->record.run().training()) runs_.RequestStop(*entry, v1::STOP_REASON_DRAIN);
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
    const size_t bytes = report.ByteSizeLong();
    const absl::MutexLock lock(inbox_mutex_);
    if (backed_up_) return absl::UnavailableError("the controller's database cannot be written");
    if (links_.contains(&link) && inbox_bytes_ < kMaxInboxBytes) {
      inbox_bytes_ += bytes;
      inbox_.emplace_back(&link, std::move(report));
      woken_ = true;
      return absl::OkStatus();
    }
  }
  const absl::MutexLock lock(mutex_);
  ReadInbox();
  WorkerEntry& worker = fleet_[report.name()];
  if (worker.report.instance() != report.instance()) {
    // After the controller's restart, the first of two to find it need not be the one with the
    // work.
    const bool stranger = !worker.tasks.empty() && !worker.report.identity().empty() &&
                          worker.report.identity() != report.identity();
    if (worker.link != nullptr || stranger) {
      return absl::AlreadyExistsError(absl::StrCat("another worker called ", report.name(),
                                                   " is at work; give each its own --name"));
    }
    runs_.LoseParts(worker, "was restarted");
    // Whoever has mended a host starts its worker again.
    if (!worker.report.instance().empty()) worker.fault.clear();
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
  inbox_bytes_ = 0;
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
    deliveries_.Apply(worker, task);
    worker.needs_orders |= std::ranges::any_of(task.events(), [](const v1::TaskEvent& event) {
      return event.sequence() % kEventsPerAnswer == 0;
    });
  }
  runs_.DropRestoredParts(worker);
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

absl::StatusOr<v1::Worker> Cluster::SetDrained(const std::string& name, bool drained) {
  const absl::MutexLock lock(mutex_);
  const auto found = fleet_.find(name);
  if (found == fleet_.end()) return absl::NotFoundError(absl::StrCat("no worker is called ", name));
  WorkerEntry& worker = found->second;
  WorkerEntry changed = worker;
  changed.drained = drained;
  if (!drained) {
    changed.fault.clear();
    changed.faults = 0;
  }
  ABSL_RETURN_IF_ERROR(store_.Write(
      {Store::Put(Store::Table::kWorkers, name, RecordOf(changed).SerializeAsString())}));
  worker = std::move(changed);
  if (drained) WindDown(worker);
  needs_dispatch_ = true;
  Wake();
  return ViewOf(worker);
}

}  // namespace temper
