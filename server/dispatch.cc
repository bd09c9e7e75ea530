#include "server/dispatch.h"

#include <deque>
#include <limits>
#include <unordered_map>

#include "absl/strings/match.h"
#include "server/scheduler/elastic.h"
#include "server/usage.h"

namespace temper {
namespace {

using Suspect = v1::JobRecord::Suspect;

// A job whose retry is this near keeps its devices, since another would hardly have loaded.
constexpr double kHoldSeconds = 30;
// Like hosts differ by a few MiB, and the scheduler is quickest with few kinds of them.
constexpr int64_t kMemoryGrain = 64 << 20;

// Seconds until the job may begin a run.
double Delay(JobEntry& entry, JobTable& jobs) {
  if (!entry.record.has_retry_time()) return 0;
  if (const double late = SecondsSince(entry.record.retry_time()); late < 0) return -late;
  entry.record.clear_retry_time();
  jobs.Touch(entry);
  return 0;
}

bool HasFailedOn(const JobEntry& entry, const WorkerEntry& worker) {
  return std::ranges::count(entry.record.suspects(), worker.name(), &Suspect::worker) > 0;
}

bool Prepares(const WorkerEntry& worker) {
  return worker.in_service() && worker.report.prepare_slots() > 0;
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
  for (const auto& [ticket, entry] : jobs.InState(v1::JOB_STATE_PREPARING)) {
    if (entry->record.has_run() || Delay(*entry, jobs) > 0) continue;
    waiting.emplace_back(!entry->query, ~entry->job().spec().resources().priority(),
                         under_way[entry->job().team()]++, ticket, entry);
  }
  if (waiting.empty()) return;
  std::ranges::sort(waiting);
  const bool has_gpus = HasGpus(fleet);
  for (auto next = waiting.begin(); next != waiting.end() && !idle.empty(); ++next) {
    JobEntry& entry = *std::get<JobEntry*>(*next);
    auto chosen =
        std::ranges::find_if(idle, [&](auto& w) { return !HasFailedOn(entry, *w.second); });
    if (chosen == idle.end()) {
      auto untried = [&](auto& w) { return Prepares(w.second) && !HasFailedOn(entry, w.second); };
      if (std::ranges::any_of(fleet, untried)) continue;
      chosen = idle.begin();
    }
    v1::ResourcesSpec& resources = *entry.mutable_job().mutable_spec()->mutable_resources();
    if (resources.device() == v1::DEVICE_AUTO) {
      const bool for_gpu = !resources.gpu_models().empty() ||
                           (entry.query && entry.query->planning.device_memory_bytes() > 0);
      resources.set_device(has_gpus || for_gpu ? v1::DEVICE_CUDA : v1::DEVICE_CPU);
    }
    auto node = idle.extract(chosen);
    runs.StartPreparing(entry, *node.mapped());
    if (--node.key() > 0) idle.insert(std::move(node));
  }
}

// A worker that is set aside is tried again early if some job cannot do without it.
void ReturnWorkers(JobTable& jobs, Fleet& fleet, const Recovery& recovery) {
  auto aside = [](const WorkerEntry& w) { return w.set_aside() && !w.lost && !w.winding_down(); };
  if (std::ranges::none_of(fleet, [](auto& named) { return named.second.set_aside(); })) return;
  std::map<v1::Device, bool> lacking;
  for (const v1::Device kind : {v1::DEVICE_CUDA, v1::DEVICE_CPU}) {
    int serving = 0;
    int spare = 0;
    for (const auto& [name, worker] : fleet) {
      if (worker.in_service()) serving += worker.SoundDevices(kind);
      if (aside(worker)) spare += worker.SoundDevices(kind);
    }
    lacking[kind] = std::ranges::any_of(jobs.InState(v1::JOB_STATE_QUEUED), [&](auto& queued) {
      const v1::ResourcesSpec& asked = queued.second->job().spec().resources();
      const int least = asked.min_ranks() > 0 ? asked.min_ranks() : asked.ranks();
      return asked.device() == kind && least > serving && least <= serving + spare;
    });
  }
  const bool lacks_preparer =
      !jobs.InState(v1::JOB_STATE_PREPARING).empty() &&
      std::ranges::none_of(fleet, [](auto& w) { return Prepares(w.second); });
  for (auto& [name, worker] : fleet) {
    bool needed = lacks_preparer && worker.report.prepare_slots() > 0;
    for (const auto& [kind, lacks] : lacking) needed |= lacks && worker.SoundDevices(kind) > 0;
    recovery.ReturnIfDue(worker, needed);
  }
}

v1::WaitReason ReasonFor(scheduler::Wait wait) {
  switch (wait) {
    case scheduler::Wait::kFleetTooSmall:
      return v1::WAIT_REASON_FLEET_TOO_SMALL;
    case scheduler::Wait::kQuotaTooSmall:
      return v1::WAIT_REASON_QUOTA_TOO_SMALL;
    case scheduler::Wait::kQuotaInUse:
      return v1::WAIT_REASON_QUOTA;
    case scheduler::Wait::kOthersYielding:
      return v1::WAIT_REASON_PREEMPTION;
    default:
      return v1::WAIT_REASON_DEVICES;
  }
}

v1::StopReason ReasonFor(scheduler::Stop::Reason reason) {
  if (reason == scheduler::Stop::Reason::kGrow) return v1::STOP_REASON_GROW;
  return reason == scheduler::Stop::Reason::kReclaim ? v1::STOP_REASON_RECLAIM
                                                     : v1::STOP_REASON_GIVE_WAY;
}

int WorthwhileRanks(const JobEntry& entry, const scheduler::RunningJob& running) {
  const v1::JobRecord& record = entry.record;
  const v1::JobProgress& progress = entry.job().progress();
  // The pace is known from the second step on.
  if (running.ranks == running.job.ranks || record.step_seconds() == 0 ||
      progress.step() < entry.attempt().resumed_step() + 2) {
    return 0;
  }
  // A save writes what a load reads, and starts no process.
  constexpr double kRestartsPerStartup = 1.5;
  return scheduler::WorthwhileRanks(
      running.job,
      {.ranks = running.ranks,
       .micro_batches_per_step = entry.job().spec().training().micro_batches_per_step(),
       .seconds_run = SecondsSince(entry.attempt().start_time()),
       .seconds_left = (progress.steps() - progress.step()) * record.step_seconds(),
       .restart_seconds = kRestartsPerStartup * record.startup_seconds()});
}

// The scheduler's view of one kind of device, and the way back from its indices.
class Problem {
 public:
  Problem(const Config& config, v1::Device kind) : config_(config), kind_(kind) {}

  // Before any queued job.
  void AddWorker(const WorkerEntry& worker) {
    const std::map<std::string_view, JobEntry*> assignments = Assignments(worker);
    std::map<int, int> hosts;  // by model
    for (const v1::WorkerDevice& device : worker.report.devices()) {
      if (device.kind() != kind_) continue;
      const auto given = assignments.find(device.id());
      auto* running = given == assignments.end() ? nullptr : &AddRunning(*given->second);
      if (!worker.in_service() || !(device.problem().empty() || device.held())) continue;
      const auto [found, is_new] = hosts.try_emplace(ModelOf(device), state_.hosts.size());
      const int host = found->second;
      if (is_new) {
        state_.hosts.push_back({.model = found->first, .memory_share = MemoryShare(worker, kind_)});
        free_.push_back({.worker = &worker});
      }
      if (running != nullptr) {
        auto& slices = running->slices;
        if (slices.empty() || slices.back().host != host) slices.push_back({.host = host});
        ++slices.back().ranks;
      } else if (worker.link != nullptr && !device.held() && device.job_id().empty()) {
        ++state_.hosts[host].free;
        free_[host].devices.push_back(device.id());
      } else {
        ++state_.hosts[host].away;
      }
    }
  }

  void AddQueued(JobEntry& entry, bool held) {
    scheduler::Job& job = state_.queued.emplace_back(InTeam(entry));
    job.held = held;
    job.promised = entry.wait == v1::WAIT_REASON_PREEMPTION;
    if (entry.record.has_displace_time())
      job.displace_time = UnixSeconds(entry.record.displace_time());
    for (const Suspect& suspect : entry.record.suspects()) {
      job.insists |= suspect.at_start();
      for (int host = 0; host < std::ssize(free_); ++host) {
        if (free_[host].worker->name() == suspect.worker()) job.suspect_hosts.push_back(host);
      }
    }
    BarModels(entry, job);
    queued_.push_back(&entry);
  }

  void Solve(Runs& runs, Histogram& queue_wait) {
    for (size_t i = 0; i < running_.size(); ++i) BarModels(*running_[i], state_.running[i].job);
    const scheduler::Decision decision = scheduler::Schedule(state_);
    for (size_t i = 0; i < queued_.size(); ++i) {
      queued_[i]->wait = ReasonFor(decision.waits[i]);
      queued_[i]->position = decision.positions[i];
    }
    for (const scheduler::Stop& stop : decision.stops) {
      runs.RequestStop(*running_[stop.job], ReasonFor(stop.reason));
    }
    for (const scheduler::Start& start : decision.starts) {
      JobEntry& entry = *queued_[start.job];
      queue_wait.Observe(SecondsSince(entry.record.queue_time()));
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

  void BarModels(const JobEntry& entry, scheduler::Job& job) const {
    for (const auto& [model, index] : models_) {
      if (!Accepts(entry.job().spec().resources(), model.first)) job.barred_models.push_back(index);
    }
  }

  scheduler::Job InTeam(const JobEntry& entry) {
    const auto [team, is_new] = teams_.try_emplace(entry.job().team(), state_.teams.size());
    if (is_new) {
      scheduler::Team& limits = state_.teams.emplace_back();
      if (const Config::Team* configured = config_.FindTeam(entry.job().team())) {
        limits = {configured->has_quota() ? configured->quota() : limits.quota, configured->share(),
                  configured->guaranteed()};
      } else if (!config_.open()) {
        limits.quota = 0;
      }
    }
    scheduler::Job job = Describe(entry);
    job.team = team->second;
    return job;
  }

  scheduler::RunningJob& AddRunning(JobEntry& entry) {
    const auto [index, is_new] = running_index_.try_emplace(&entry, running_.size());
    if (is_new) {
      const v1::JobRecord::Run& run = entry.record.run();
      running_.push_back(&entry);
      state_.running.push_back(
          {.job = InTeam(entry),
           .ranks = RanksOf(entry.attempt()),
           .start_time = UnixSeconds(entry.record.tenure_time()),
           .backfill = run.backfill(),
           .yielding = run.killing() || run.has_failure() || entry.attempt().stop_reason()});
      state_.running.back().worthwhile_ranks = WorthwhileRanks(entry, state_.running.back());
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
  std::vector<FreeDevices> free_;  // by host
  std::vector<JobEntry*> queued_;
  std::vector<JobEntry*> running_;
};

}  // namespace

scheduler::Job Describe(const JobEntry& entry) {
  const v1::JobSpec& spec = entry.job().spec();
  const v1::ResourcesSpec& asked = spec.resources();
  auto convert = [&](const v1::JobRecord::Needs& needs) {
    // A job may use all the host memory that it names.
    const auto named = static_cast<int64_t>(asked.host_memory_gib() * (1 << 30));
    if (named == 0) {
      return scheduler::Needs{needs.min_memory_bytes(), needs.fast_memory_bytes(),
                              needs.min_host_memory_bytes(), needs.min_total_memory_bytes()};
    }
    return scheduler::Needs{
        std::max(needs.min_memory_bytes(), needs.min_total_memory_bytes() - named),
        needs.fast_memory_bytes(), named};
  };
  scheduler::Job job{.ticket = entry.record.ticket(),
                     .priority = asked.priority(),
                     .ranks = asked.ranks(),
                     .needs = convert(NeedsOf(entry.record))};
  if (entry.record.has_needs_at_min_ranks()) {
    job.needs_on_fewer = convert(entry.record.needs_at_min_ranks());
    job.fewer_ranks = scheduler::FewerRanks({asked.ranks(), asked.min_ranks(),
                                             spec.training().micro_batches_per_step(),
                                             std::max(1, asked.shard_group())});
  }
  return job;
}

bool Accepts(const v1::ResourcesSpec& resources, std::string_view name) {
  return resources.gpu_models().empty() ||
         std::ranges::any_of(resources.gpu_models(), [&](const std::string& part) {
           return absl::StrContainsIgnoreCase(name, part);
         });
}

int64_t MemoryShare(const WorkerEntry& worker, v1::Device kind) {
  const auto devices = std::ranges::count(worker.report.devices(), kind, &v1::WorkerDevice::kind);
  return devices == 0 ? 0
                      : worker.report.host_memory_bytes() / devices / kMemoryGrain * kMemoryGrain;
}

void Dispatch(const Config& config, JobTable& jobs, Fleet& fleet, Runs& runs,
              Histogram& queue_wait) {
  ReturnWorkers(jobs, fleet, runs.recovery());
  DispatchPreparing(jobs, fleet, runs);
  for (const v1::Device kind : {v1::DEVICE_CUDA, v1::DEVICE_CPU}) {
    auto waits = [&](const auto& job) {
      return job.second->job().spec().resources().device() == kind;
    };
    auto may_grow = [&](const auto& job) {
      return waits(job) && job.second->record.has_needs_at_min_ranks();
    };
    const JobTable::ByTicket& queued = jobs.InState(v1::JOB_STATE_QUEUED);
    if (std::ranges::none_of(queued, waits) &&
        std::ranges::none_of(jobs.InState(v1::JOB_STATE_RUNNING), may_grow)) {
      continue;
    }
    Problem problem(config, kind);
    for (const auto& [name, worker] : fleet) problem.AddWorker(worker);
    for (const auto& job : queued) {
      if (!waits(job) || job.second->record.has_run()) continue;
      const double delay = Delay(*job.second, jobs);
      if (delay <= kHoldSeconds) problem.AddQueued(*job.second, /*held=*/delay > 0);
    }
    problem.Solve(runs, queue_wait);
  }
}

}  // namespace temper
