#include "server/scheduler.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

namespace temper::scheduler {
namespace {

// Each search reads every running job, so only the jobs at the front of the queue get one.
constexpr int kVictimSearches = 16;

// The devices of one model.
struct Pool {
  std::set<std::pair<int, int>> hosts;  // (free devices, host), for hosts that have some
  int size = 0;
  // Free now, and free once yielding jobs have stopped; both without those promised to a job.
  int free = 0;
  int coming = 0;
};

// The fullest hosts first, and for the remainder the host that it fits most tightly.
std::vector<Start::Slice> Place(const Pool& pool, int ranks) {
  std::vector<Start::Slice> slices;
  auto fullest = pool.hosts.rbegin();
  for (; fullest->first < ranks; ++fullest) {
    slices.push_back({fullest->second, fullest->first});
    ranks -= fullest->first;
  }
  slices.push_back({pool.hosts.lower_bound({ranks, 0})->second, ranks});
  return slices;
}

class Pass {
 public:
  explicit Pass(const State& state)
      : state_(state),
        hosts_(state.hosts),
        pools_(state.model_memory.size()),
        committed_(state.teams.size()),
        yielding_(state.running.size()),
        victim_order_(state.running.size()) {
    for (int i = 0; i < std::ssize(hosts_); ++i) {
      Pool& pool = pools_[hosts_[i].model];
      if (hosts_[i].free > 0) pool.hosts.emplace(hosts_[i].free, i);
      pool.size += hosts_[i].free + hosts_[i].away;
      pool.free += hosts_[i].free;
    }
    for (int i = 0; i < std::ssize(state.running); ++i) {
      const RunningJob& running = state.running[i];
      pools_[running.model].size += running.devices;
      if (running.yielding) pools_[running.model].coming += running.devices;
      yielding_[i] = running.yielding;
      committed_[running.job.team] += running.job.ranks;
      Use& use = uses_[{running.job.priority, running.job.team}];
      use.all += running.job.ranks;
      if (!running.backfill) use.firm += running.job.ranks;
    }
    std::iota(victim_order_.begin(), victim_order_.end(), 0);
    std::ranges::sort(victim_order_, {}, [&](int i) {
      return std::pair(state.running[i].job.priority, -state.running[i].job.ticket);
    });
    decision_.waits.resize(state.queued.size());
  }

  Decision Run() && {
    std::map<int, std::map<int, std::deque<int>>, std::greater<>> levels;  // by priority and team
    std::vector<int> by_age(state_.queued.size());
    std::iota(by_age.begin(), by_age.end(), 0);
    if (!std::ranges::is_sorted(state_.queued, {}, &Job::ticket)) {
      std::ranges::sort(by_age, {}, [&](int i) { return state_.queued[i].ticket; });
    }
    for (const int i : by_age) {
      levels[state_.queued[i].priority][state_.queued[i].team].push_back(i);
    }
    for (auto& [priority, queues] : levels) RunLevel(queues);
    return std::move(decision_);
  }

 private:
  // A team's running ranks at one priority, without and with backfill.
  struct Use {
    int64_t firm = 0;
    int64_t all = 0;
  };
  using Standing = std::pair<double, int64_t>;  // Lower goes first.

  Standing StandingOf(const Job& job) {
    const Use& use = uses_[{job.priority, job.team}];
    const auto ranks = static_cast<double>(blocked_ ? use.all : use.firm);
    return {ranks / state_.teams[job.team].share, job.ticket};
  }

  void RunLevel(std::map<int, std::deque<int>>& queues) {
    std::set<std::pair<Standing, int>> fronts;
    auto enter = [&](int team) {
      const std::deque<int>& queue = queues[team];
      if (!queue.empty()) fronts.emplace(StandingOf(state_.queued[queue.front()]), team);
    };
    for (const auto& [team, queue] : queues) enter(team);
    while (!fronts.empty()) {
      const int team = fronts.extract(fronts.begin()).value().second;
      const int index = queues[team].front();
      queues[team].pop_front();
      const bool was_blocked = blocked_;
      decision_.waits[index] = Consider(index);
      if (blocked_ == was_blocked) {
        enter(team);
      } else {  // From here on, backfill is shared out too.
        fronts.clear();
        for (const auto& [other, queue] : queues) enter(other);
      }
    }
  }

  bool Suits(const Job& job, int model) const {
    return state_.model_memory[model] >= job.min_memory && pools_[model].size >= job.ranks;
  }

  Wait Consider(int index) {
    const Job& job = state_.queued[index];
    const int quota = state_.teams[job.team].quota;
    if (job.ranks > quota) return Wait::kQuotaTooSmall;
    bool possible = false;
    for (int model = 0; model < std::ssize(pools_); ++model) possible |= Suits(job, model);
    if (!possible) return Wait::kFleetTooSmall;

    // Even if the job waits: the team's later jobs may not take the quota from under it.
    committed_[job.team] += job.ranks;
    if (const int64_t excess = committed_[job.team] - quota; excess > 0) {
      return FreeQuota(job, excess) ? Wait::kOthersYielding : Wait::kQuotaInUse;
    }
    if (TryStart(index)) return Wait::kNone;
    const bool freed = FreeDevices(job);
    blocked_ = true;
    return freed ? Wait::kOthersYielding : Wait::kDevicesInUse;
  }

  // On the model that needs the fewest hosts, and then on the smallest.
  bool TryStart(int index) {
    const Job& job = state_.queued[index];
    std::vector<Start::Slice> best;
    auto cost = [&](const std::vector<Start::Slice>& slices) {
      return std::pair(slices.size(), state_.model_memory[hosts_[slices[0].host].model]);
    };
    for (int model = 0; model < std::ssize(pools_); ++model) {
      if (!Suits(job, model) || pools_[model].free < job.ranks) continue;
      std::vector<Start::Slice> slices = Place(pools_[model], job.ranks);
      if (best.empty() || cost(slices) < cost(best)) best = std::move(slices);
    }
    if (best.empty()) return false;

    for (const auto& [host, ranks] : best) {
      Pool& pool = pools_[hosts_[host].model];
      pool.hosts.erase({hosts_[host].free, host});
      hosts_[host].free -= ranks;
      pool.free -= ranks;
      if (hosts_[host].free > 0) pool.hosts.emplace(hosts_[host].free, host);
    }
    Use& use = uses_[{job.priority, job.team}];
    use.all += job.ranks;
    if (!blocked_) use.firm += job.ranks;
    decision_.starts.push_back({.job = index, .backfill = blocked_, .slices = std::move(best)});
    return true;
  }

  // Running jobs whose `worth` sums to `needed` or more, the least deserving first, with none to
  // spare.
  std::optional<std::vector<int>> FindVictims(int64_t needed, auto worth) const {
    std::vector<int> victims;
    for (auto i = victim_order_.begin(); i != victim_order_.end() && needed > 0; ++i) {
      const int amount = yielding_[*i] ? 0 : worth(state_.running[*i]);
      if (amount > 0) victims.push_back(*i);
      needed -= amount;
    }
    if (needed > 0) return std::nullopt;
    std::vector<int> kept;
    for (auto i = victims.rbegin(); i != victims.rend(); ++i) {
      const int amount = worth(state_.running[*i]);
      if (needed + amount <= 0) {
        needed += amount;
      } else {
        kept.push_back(*i);
      }
    }
    return kept;
  }

  void Preempt(const std::vector<int>& victims) {
    for (const int i : victims) {
      yielding_[i] = true;
      pools_[state_.running[i].model].coming += state_.running[i].devices;
      decision_.preemptions.push_back(i);
    }
  }

  // A team's urgent job displaces the team's own jobs of lower priority.
  bool FreeQuota(const Job& job, int64_t excess) {
    if (quota_searches_[job.team]++ >= kVictimSearches) return false;
    for (int i = 0; i < std::ssize(state_.running); ++i) {
      const Job& other = state_.running[i].job;
      if (yielding_[i] && other.team == job.team) excess -= other.ranks;
    }
    const auto victims = FindVictims(excess, [&](const RunningJob& running) {
      const Job& other = running.job;
      return other.team == job.team && other.priority < job.priority ? other.ranks : 0;
    });
    if (victims) Preempt(*victims);
    return victims.has_value();
  }

  // Only a job that would queue behind this one gives way, or it would take its devices back.
  bool GivesWay(const RunningJob& running, const Job& job) {
    if (running.job.priority != job.priority) return running.job.priority < job.priority;
    return !blocked_ && running.backfill && StandingOf(running.job) > StandingOf(job);
  }

  // Promises the job the devices of the model that needs the fewest preemptions.
  bool FreeDevices(const Job& job) {
    if (device_searches_++ >= kVictimSearches) return false;
    std::optional<std::vector<int>> best;
    Pool* pool = nullptr;
    for (int model = 0; model < std::ssize(pools_); ++model) {
      if (!Suits(job, model)) continue;
      const int needed = job.ranks - pools_[model].free - pools_[model].coming;
      auto victims = FindVictims(needed, [&](const RunningJob& running) {
        return running.model == model && GivesWay(running, job) ? running.devices : 0;
      });
      if (victims && (!best || victims->size() < best->size())) {
        best = std::move(victims);
        pool = &pools_[model];
      }
    }
    if (pool == nullptr) return false;
    Preempt(*best);
    const int later = std::min(pool->coming, job.ranks);
    pool->coming -= later;
    pool->free -= job.ranks - later;
    return true;
  }

  const State& state_;
  std::vector<Host> hosts_;
  std::vector<Pool> pools_;
  // By team: ranks that run, or that an earlier job in this pass waits for.
  std::vector<int64_t> committed_;
  std::map<std::pair<int, int>, Use> uses_;  // by priority and team
  std::vector<bool> yielding_;
  std::vector<int> victim_order_;
  std::map<int, int> quota_searches_;
  int device_searches_ = 0;
  // Some job so far waits for devices.
  bool blocked_ = false;
  Decision decision_;
};

}  // namespace

Decision Schedule(const State& state) { return Pass(state).Run(); }

}  // namespace temper::scheduler
