#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "server/scheduler/devices.h"

namespace temper::scheduler {
namespace {

// Each search for victims reads the whole fleet, so only the jobs at the front get one.
constexpr int kSearches = 16;
constexpr int kTeamSearches = 4;
constexpr int kReclaims = 64;

struct Placement {
  Demand demand;
  std::vector<Slice> slices;
};

// The counts from `least` to `most` on which the job may run, the largest first.
std::vector<int> Counts(const Job& job, int64_t most, int least = 1) {
  std::vector<int> counts = {job.ranks};
  counts.insert(counts.end(), job.fewer_ranks.begin(), job.fewer_ranks.end());
  std::erase_if(counts, [&](int ranks) { return ranks > most || ranks < least; });
  return counts;
}

// Lower goes first: by priority, and then by age.
std::pair<int, int64_t> Urgency(const Job& job) { return {~job.priority, job.ticket}; }

// The indices of `jobs`, the most urgent first.
std::vector<int> ByUrgency(const auto& jobs, auto job_of) {
  std::vector<std::pair<std::pair<int, int64_t>, int>> keys;
  keys.reserve(jobs.size());
  for (int i = 0; i < std::ssize(jobs); ++i) {
    keys.emplace_back(Urgency(job_of(jobs[i])), i);
  }
  std::ranges::sort(keys);
  std::vector<int> order;
  order.reserve(keys.size());
  for (const auto& key : keys) order.push_back(key.second);
  return order;
}

class Pass {
 public:
  // Guarantees cover no job that comes after one of `shut_out` in its team.
  Pass(const State& state, std::set<int> shut_out)
      : state_(state),
        shut_out_(std::move(shut_out)),
        devices_(state),
        teams_(state.teams.size()),
        tenants_(state.running.size()),
        running_order_(ByUrgency(state.running, [](auto& r) -> auto& { return r.job; })) {
    for (const int i : running_order_) {
      const RunningJob& running = state.running[i];
      const int team = running.job.team;
      teams_[team].committed += running.ranks;
      (running.yielding ? teams_[team].leaving : teams_[team].staying) += running.ranks;
      Use& use = uses_[{running.job.priority, team}];
      use.all += running.ranks;
      if (!running.backfill) use.firm += running.ranks;
      tenants_[i] = {.use = &use, .yielding = running.yielding};
    }
    decision_.waits.resize(state.queued.size());
    decision_.positions.resize(state.queued.size());
  }

  Decision Run() {
    std::map<int, Level, std::greater<>> levels;  // by priority
    const std::vector<int> order = ByUrgency(state_.queued, [](auto& job) -> auto& { return job; });
    std::vector<bool> served(order.size());
    for (const auto& [i, ranks] : Cover(order)) served[i] = Guarantee(i, ranks);
    guaranteed_starts_ = decision_.starts.size();
    for (const int i : order) {
      const Job& job = state_.queued[i];
      if (served[i]) continue;
      Level& level = levels[job.priority];
      job.displace_time ? level.displaced.push_back(i) : level.queues[job.team].push_back(i);
    }
    for (auto& [priority, level] : levels) RunLevel(level);
    if (!blocked_) EnlargeGuaranteedStarts();
    for (const int i : running_order_) Grow(i);
    return decision_;
  }

  // After Run: the jobs that are too large for their guarantee, and that later jobs of their own
  // team keep from idle devices by holding the quota. The team gets more without those.
  std::set<int> ShutOut() {
    std::set<int> jobs;
    for (const int i : oversized_) {
      const Job& job = state_.queued[i];
      if (decision_.waits[i] == Wait::kQuotaInUse && !job.held &&
          Place(job, Options(job, Counts(job, state_.teams[job.team].quota)), job.ranks,
                Devices::kNow)) {
        jobs.insert(i);
      }
    }
    return jobs;
  }

 private:
  // A team's running ranks at one priority, without and with backfill.
  struct Use {
    int64_t firm = 0;
    int64_t all = 0;
  };
  // In ranks.
  struct TeamState {
    // Running, or waited for by an earlier job in this pass.
    int64_t committed = 0;
    // Running or promised, and not stopping.
    int64_t staying = 0;
    // Stopping.
    int64_t leaving = 0;
    // Running or queued.
    int64_t covered = 0;
    int quota_searches = 0;
    int failed_reclaims = 0;
  };
  struct Tenant {
    const Use* use = nullptr;
    bool yielding = false;
    // Within its team's guarantee, so that no job displaces it.
    bool covered = false;
  };
  // The queued jobs of one priority.
  struct Level {
    std::vector<int> displaced;
    std::map<int, std::deque<int>> queues;  // by team
  };
  using Standing = std::pair<double, int64_t>;  // Lower goes first.

  Standing StandingOf(const Job& job, const Use& use) const {
    const auto ranks = static_cast<double>(blocked_ ? use.all : use.firm);
    return {ranks / state_.teams[job.team].share, job.ticket};
  }
  Standing StandingOf(const Job& job) { return StandingOf(job, uses_[{job.priority, job.team}]); }

  int64_t QuotaLeft(int team) const { return state_.teams[team].quota - teams_[team].committed; }
  int64_t GuaranteeLeft(int team) const {
    return state_.teams[team].guaranteed - teams_[team].staying;
  }

  void Settle(int index, Wait wait) {
    decision_.waits[index] = wait;
    if (wait >= Wait::kQuotaInUse) decision_.positions[index] = ++in_line_;
  }

  void RunLevel(Level& level) {
    std::ranges::stable_sort(level.displaced, {},
                             [&](int i) { return state_.queued[i].displace_time; });
    for (const int index : level.displaced) Settle(index, Consider(index));

    std::set<std::pair<Standing, int>> fronts;
    auto enter = [&](int team) {
      const std::deque<int>& queue = level.queues[team];
      if (!queue.empty()) fronts.emplace(StandingOf(state_.queued[queue.front()]), team);
    };
    for (const auto& [team, queue] : level.queues) enter(team);
    while (!fronts.empty()) {
      const int team = fronts.extract(fronts.begin()).value().second;
      const int index = level.queues[team].front();
      level.queues[team].pop_front();
      const bool was_blocked = blocked_;
      Settle(index, Consider(index));
      if (blocked_ == was_blocked) {
        enter(team);
      } else {  // From here on, backfill is shared out too.
        fronts.clear();
        for (const auto& [other, queue] : level.queues) enter(other);
      }
    }
  }

  // What the fleet could give the job, in the order of `counts`.
  std::vector<Demand> Options(const Job& job, const std::vector<int>& counts,
                              std::span<const int> avoided) {
    std::vector<Demand> options;
    for (const int ranks : counts) {
      const Needs& needs = job.NeedsOn(ranks);
      for (int model = 0; model < std::ssize(state_.model_memory); ++model) {
        const Demand demand{model, ranks, needs.HostMemoryBeside(state_.model_memory[model]),
                            avoided};
        if (state_.model_memory[model] >= needs.memory &&
            std::ranges::count(job.barred_models, model) == 0 && devices_.Admits(demand)) {
          options.push_back(demand);
        }
      }
    }
    return options;
  }

  std::vector<Demand> Options(const Job& job, const std::vector<int>& counts) {
    std::vector<Demand> options;
    if (job.insists) options = Options(job, counts, job.suspect_hosts);
    return options.empty() ? Options(job, counts, {}) : options;
  }

  bool Crawls(const Job& job, const Demand& demand) const {
    return state_.model_memory[demand.model] < job.NeedsOn(demand.ranks).fast_memory;
  }

  // Where it does not crawl, then on the most ranks, on no suspect, on the fewest hosts, and on the
  // smallest devices.
  std::optional<Placement> Place(const Job& job, const std::vector<Demand>& options,
                                 int64_t most_ranks, Devices::When when) {
    std::optional<Placement> best;
    auto cost = [&](const Placement& place) {
      return std::tuple(Crawls(job, place.demand), -place.demand.ranks,
                        place.demand.avoided_hosts.empty(), place.slices.size(),
                        state_.model_memory[place.demand.model]);
    };
    auto offer = [&](const Demand& demand) {
      Placement place{demand, devices_.Place(demand, when)};
      if (!place.slices.empty() && (!best || cost(place) < cost(*best))) best = std::move(place);
    };
    for (Demand demand : options) {
      if (demand.ranks > most_ranks) continue;
      offer(demand);
      if (job.suspect_hosts.empty() || !demand.avoided_hosts.empty()) continue;
      demand.avoided_hosts = job.suspect_hosts;
      offer(demand);
    }
    return best;
  }

  void Count(const Job& job, int ranks, bool backfill) {
    teams_[job.team].committed += ranks;
    teams_[job.team].staying += ranks;
    Use& use = uses_[{job.priority, job.team}];
    use.all += ranks;
    if (!backfill) use.firm += ranks;
  }

  void Begin(int index, Placement place, bool backfill) {
    devices_.Take(place.demand, place.slices);
    Count(state_.queued[index], place.demand.ranks, backfill);
    started_.push_back(place.demand);
    decision_.starts.push_back({index, backfill, std::move(place.slices)});
  }

  void Halt(int i, Stop::Reason reason) {
    tenants_[i].yielding = true;
    TeamState& team = teams_[state_.running[i].job.team];
    team.staying -= state_.running[i].ranks;
    team.leaving += state_.running[i].ranks;
    decision_.stops.push_back({i, reason});
  }

  void Evict(const Eviction& eviction, Stop::Reason reason) {
    for (const int i : eviction.victims) {
      Halt(i, reason);
      devices_.Expect(i);
    }
    devices_.Promise(eviction.demand, eviction.slices);
  }

  Devices::Evictable Those(auto gives_way) const {
    Devices::Evictable evictable(tenants_.size());
    for (int i = 0; i < std::ssize(tenants_); ++i) {
      evictable[i] = !tenants_[i].yielding && gives_way(i);
    }
    return evictable;
  }

  // On `ranks` devices, of the model that needs the fewest victims.
  std::optional<Eviction> FindRoom(const Job& job, const std::vector<Demand>& options, int ranks,
                                   const Devices::Evictable& evictable,
                                   const std::vector<int>& victims, bool any_shape) {
    std::optional<Eviction> best;
    auto cost = [&](const Eviction& e) {
      return std::pair(Crawls(job, e.demand), e.victims.size());
    };
    for (const Demand& demand : options) {
      if (demand.ranks != ranks) continue;
      auto found = devices_.FindRoom(demand, evictable, victims, any_shape);
      if (found && (!best || cost(*found) < cost(*best))) best = std::move(found);
    }
    return best;
  }

  // Marks the running jobs that guarantees cover, and returns the queued ones with their ranks.
  // This depends only on the team's order, so a job that is stopped for a covered one stays
  // uncovered.
  std::vector<std::pair<int, int>> Cover(const std::vector<int>& queued_order) {
    // By team: the ranks of all the jobs so far that run or are covered, and of the covered alone.
    std::vector<int64_t> used(teams_.size());
    std::vector<int64_t> covered(teams_.size());
    auto next = running_order_.begin();
    auto cover_running_before = [&](const Job* queued) {
      for (; next != running_order_.end(); ++next) {
        const RunningJob& running = state_.running[*next];
        if (queued != nullptr && Urgency(*queued) < Urgency(running.job)) return;
        if (running.yielding) continue;
        const int team = running.job.team;
        used[team] += running.ranks;
        tenants_[*next].covered = covered[team] + running.ranks <= state_.teams[team].guaranteed;
        if (!tenants_[*next].covered) continue;
        covered[team] += running.ranks;
        teams_[team].covered += running.ranks;
      }
    };
    std::vector<std::pair<int, int>> entitled;
    for (const int i : queued_order) {
      const Job& job = state_.queued[i];
      cover_running_before(&job);
      const int64_t left = state_.teams[job.team].guaranteed - used[job.team];
      if (left <= 0) continue;
      const std::vector<Demand> options = Options(job, Counts(job, left));
      if (options.empty()) {
        const Team& team = state_.teams[job.team];
        if (shut_out_.contains(i)) used[job.team] = covered[job.team] = team.guaranteed;
        const int least = job.fewer_ranks.empty() ? job.ranks : job.fewer_ranks.back();
        if (least > team.guaranteed && least <= team.quota - used[job.team] &&
            least > team.quota - team.guaranteed) {
          oversized_.push_back(i);
        }
        continue;
      }
      entitled.emplace_back(i, options.front().ranks);
      used[job.team] += options.front().ranks;
      covered[job.team] += options.front().ranks;
      teams_[job.team].covered += options.front().ranks;
    }
    cover_running_before(nullptr);
    // What was cleared for one must not go to a newcomer, or it would wait for a second save.
    std::ranges::stable_partition(entitled,
                                  [&](auto& e) { return state_.queued[e.first].promised; });
    return entitled;
  }

  // The most ranks that borrowers can be made to give. A guarantee outweighs a good shape.
  std::optional<Eviction> Reclaim(const Job& job, const std::vector<Demand>& options,
                                  std::optional<int> self) {
    if (options.empty() || reclaims_ >= kReclaims ||
        teams_[job.team].failed_reclaims >= kTeamSearches) {
      return std::nullopt;
    }
    ++reclaims_;
    const Devices::Evictable borrowers = Those([&](int i) { return !tenants_[i].covered; });
    for (const int ranks : Counts(job, options.front().ranks, options.back().ranks)) {
      if (job.promised && !self && ranks <= QuotaLeft(job.team) + teams_[job.team].leaving) {
        const Devices::Evictable nobody(tenants_.size());
        if (auto found = FindRoom(job, options, ranks, nobody, {}, true)) return found;
      }
      // Other teams give only what this one lacks of its guarantee.
      const auto victims = self ? std::vector{*self}
                                : FreeQuota(job.team, ranks - GuaranteeLeft(job.team), borrowers);
      if (!victims) continue;
      if (auto found = FindRoom(job, options, ranks, borrowers, *victims, true)) return found;
    }
    ++teams_[job.team].failed_reclaims;
    return std::nullopt;
  }

  // Starts the job within its team's guarantee, or promises it the devices. It passes every other
  // job, so it is backfill for the time when the guarantee no longer covers it.
  bool Guarantee(int index, int ranks) {
    const Job& job = state_.queued[index];
    const std::vector<Demand> options = Options(job, Counts(job, ranks));
    const int64_t quota = QuotaLeft(job.team) + teams_[job.team].leaving;
    std::optional<Eviction> room;
    for (const Devices::When when : {Devices::kNow, Devices::kSoon}) {
      auto place = room ? std::nullopt : Place(job, options, quota, when);
      if (place && place->demand.ranks == ranks) {
        room = {place->demand, std::move(place->slices)};
      }
    }
    if (!room) room = Reclaim(job, options, std::nullopt);
    if (!room) return false;

    if (!job.held && room->victims.empty() && room->demand.ranks <= QuotaLeft(job.team) &&
        devices_.IsFree(room->demand, room->slices)) {
      Begin(index, {room->demand, room->slices}, /*backfill=*/true);
      return true;
    }
    Evict(*room, Stop::Reason::kReclaim);
    Count(job, room->demand.ranks, /*backfill=*/true);
    Settle(index, Wait::kOthersYielding);
    return true;
  }

  Wait Consider(int index) {
    const Job& job = state_.queued[index];
    const std::vector<int> counts = Counts(job, state_.teams[job.team].quota);
    if (counts.empty()) return Wait::kQuotaTooSmall;
    const std::vector<Demand> options = Options(job, counts);
    if (options.empty()) return Wait::kFleetTooSmall;

    const int64_t quota = QuotaLeft(job.team);
    if (auto place = job.held ? std::nullopt : Place(job, options, quota, Devices::kNow)) {
      Begin(index, *std::move(place), blocked_ && !job.displace_time);
      return Wait::kNone;
    }
    // An elastic job stops others only for the least that it can run on.
    const int ranks = options.back().ranks;
    const bool promised = MakeRoom(job, options, ranks);
    // Even if the job waits: the team's later jobs may not take the quota from under it. Covered
    // jobs may, and what they leave is of no use to a job that needs more.
    TeamState& team = teams_[job.team];
    if (ranks + team.covered <= state_.teams[job.team].quota) team.committed += ranks;
    blocked_ |= promised || ranks <= quota;
    if (promised) return Wait::kOthersYielding;
    return ranks <= quota ? Wait::kDevicesInUse : Wait::kQuotaInUse;
  }

  // Only a job that would queue behind this one gives way, or it would take its devices back.
  bool GivesWay(int i, const Job& job, const Standing& standing, bool for_quota) const {
    const RunningJob& running = state_.running[i];
    if (tenants_[i].covered) return false;
    if (running.job.priority != job.priority) return running.job.priority < job.priority;
    if (job.displace_time && running.start_time >= *job.displace_time) return true;
    if (!running.backfill) return false;
    if (for_quota && running.job.team == job.team) return running.job.ticket > job.ticket;
    return !blocked_ && StandingOf(running.job, *tenants_[i].use) > standing;
  }

  // The team's least deserving jobs that hold `excess` ranks or more, with none to spare.
  std::optional<std::vector<int>> FreeQuota(int team, int64_t excess,
                                            const Devices::Evictable& evictable) const {
    std::vector<int> victims;
    for (auto i = running_order_.rbegin(); i != running_order_.rend() && excess > 0; ++i) {
      if (!evictable[*i] || state_.running[*i].job.team != team) continue;
      excess -= state_.running[victims.emplace_back(*i)].ranks;
    }
    if (excess > 0) return std::nullopt;
    for (int i = std::ssize(victims) - 1; i >= 0; --i) {
      if (excess + state_.running[victims[i]].ranks > 0) continue;
      excess += state_.running[victims[i]].ranks;
      victims.erase(victims.begin() + i);
    }
    return victims;
  }

  // Stops jobs only if that gives this one both its quota and its devices.
  bool MakeRoom(const Job& job, const std::vector<Demand>& options, int ranks) {
    const int64_t excess = ranks - QuotaLeft(job.team) - teams_[job.team].leaving;
    // A team at its quota must not use up the searches of the others.
    if (excess > 0 ? teams_[job.team].quota_searches++ >= kTeamSearches : searches_++ >= kSearches)
      return false;
    const Standing standing = StandingOf(job);
    const Devices::Evictable evictable =
        Those([&](int i) { return GivesWay(i, job, standing, excess > 0); });
    const auto victims = FreeQuota(job.team, excess, evictable);
    if (!victims) return false;
    const auto room = FindRoom(job, options, ranks, evictable, *victims, /*any_shape=*/false);
    if (room) Evict(*room, Stop::Reason::kGiveWay);
    return room.has_value();
  }

  // With nobody waiting, an elastic job need not stop at its guarantee.
  void EnlargeGuaranteedStarts() {
    for (size_t i = 0; i < guaranteed_starts_; ++i) {
      Start& start = decision_.starts[i];
      const Job& job = state_.queued[start.job];
      const int ranks = started_[i].ranks;
      if (ranks == job.ranks) continue;
      devices_.Return(started_[i], start.slices);
      const std::vector<int> counts = Counts(job, ranks + QuotaLeft(job.team), ranks + 1);
      auto place = Place(job, Options(job, counts), job.ranks, Devices::kNow);
      if (place && !Crawls(job, place->demand)) {
        Count(job, place->demand.ranks - ranks, /*backfill=*/true);
        started_[i] = place->demand;
        start.slices = std::move(place->slices);
      }
      devices_.Take(started_[i], start.slices);
    }
  }

  // Stops an elastic job if, once it is queued again, it will get enough more ranks to repay that.
  void Grow(int i) {
    const RunningJob& running = state_.running[i];
    const Job& job = running.job;
    if (running.worthwhile_ranks == 0 || tenants_[i].yielding) return;
    auto options = [&](int64_t more) {
      std::vector<Demand> all =
          Options(job, Counts(job, running.ranks + more, running.worthwhile_ranks), {});
      std::erase_if(all, [&](const Demand& demand) { return Crawls(job, demand); });
      return all;
    };
    // While a job waits, only one that would give way to it may take more than its guarantee.
    if (!blocked_ || (running.backfill && !tenants_[i].covered)) {
      devices_.Vacate(i, 1);
      if (auto place = Place(job, options(QuotaLeft(job.team)), job.ranks, Devices::kNow)) {
        devices_.Take(place->demand, place->slices);
        Halt(i, Stop::Reason::kGrow);
        return Count(job, place->demand.ranks, running.backfill);
      }
      devices_.Vacate(i, -1);
    }
    if (const auto room = Reclaim(job, options(GuaranteeLeft(job.team)), i)) {
      Halt(i, Stop::Reason::kGrow);
      Count(job, room->demand.ranks, running.backfill);
    }
  }

  const State& state_;
  const std::set<int> shut_out_;
  std::vector<int> oversized_;
  Devices devices_;
  std::vector<TeamState> teams_;
  std::map<std::pair<int, int>, Use> uses_;  // by priority and team
  std::vector<Tenant> tenants_;              // by running job
  const std::vector<int> running_order_;
  int searches_ = 0;
  int reclaims_ = 0;
  int in_line_ = 0;
  // Some job so far waits for devices.
  bool blocked_ = false;
  Decision decision_;
  // For each start. The first few are within guarantees.
  std::vector<Demand> started_;
  size_t guaranteed_starts_ = 0;
};

}  // namespace

Decision Schedule(const State& state) {
  Pass first(state, {});
  Decision decision = first.Run();
  const std::set<int> shut_out = first.ShutOut();
  if (shut_out.empty()) return decision;
  Decision second = Pass(state, shut_out).Run();
  const bool helps = std::ranges::all_of(shut_out, [&](int i) {
    return second.waits[i] == Wait::kNone || second.waits[i] == Wait::kOthersYielding;
  });
  return helps ? second : decision;
}

}  // namespace temper::scheduler
