// Random fleets, under a demand that never lets up.
#include <rapidcheck.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "server/scheduler/elastic.h"
#include "tests/server/simulation.h"

namespace temper::scheduler {
namespace {

constexpr int kTopPriority = 2;
constexpr int kLongestLoad = 1;
constexpr int kLongestSave = 2;

struct Features {
  bool guarantees = true;
  bool faults = true;
  // Two models of GPU, and hosts of several sizes and memories.
  bool mixed = true;
  // Each job is followed by another like it.
  bool renewed = true;
};

int Draw(int least, int most) { return *rc::gen::resize(100, rc::gen::inRange(least, most + 1)); }

// Guarantees never exceed the fleet.
State DrawFleet(const Features& features) {
  State fleet{.model_memory = {40, 80}};
  fleet.hosts.resize(Draw(1, 6));
  int unpromised = 0;
  const int size = Draw(1, 8);
  for (Host& host : fleet.hosts) {
    host = {.model = 1, .free = size};
    if (features.mixed) host = {Draw(0, 1), Draw(1, 8), 0, Draw(1, 2) * int64_t{10}};
    unpromised += host.free;
  }
  fleet.teams.resize(Draw(1, 3));
  for (Team& team : fleet.teams) {
    if (Draw(0, 1) == 1) team.quota = Draw(0, 16);
    team.share = Draw(1, 3);
    if (features.guarantees) team.guaranteed = Draw(0, std::min(unpromised, team.quota));
    unpromised -= team.guaranteed;
  }
  return fleet;
}

class World : public Simulation {
 public:
  explicit World(const Features& features)
      : Simulation(DrawFleet(features)), features_(features), random_(Draw(0, 1 << 20)) {
    kinds_.resize(Draw(1, 16));
    const int least_priority = Draw(0, kTopPriority);
    for (int i = 0; i < std::ssize(kinds_); ++i) {
      Job job{
          .team = Draw(0, static_cast<int>(fleet().teams.size()) - 1),
          .priority = Draw(least_priority, kTopPriority),
          .ranks = Draw(1, Draw(0, 2) == 0 ? 20 : 3),
          .needs = {.memory = Draw(0, 3) == 0 ? 60 : 20, .host_memory = Draw(0, 3) == 0 ? 25 : 5}};
      job.needs_on_fewer = job.needs;
      if (Draw(0, 2) == 0) job.fewer_ranks = FewerRanks({job.ranks, Draw(1, job.ranks), job.ranks});
      kinds_[i] = {.job = job,
                   .work = features.renewed ? Draw(1, 6) : 1e9,
                   .load_ticks = Draw(0, kLongestLoad),
                   .save_ticks = Draw(0, kLongestSave),
                   .tag = i,
                   .submitted = Draw(0, 20)};
    }
  }

  void Run(int ticks, const std::function<void(const World&)>& check) {
    while (now() < ticks) {
      for (const SimulatedJob& kind : kinds_) {
        if (kind.submitted == now()) Submit(kind);
      }
      if (features_.faults) Harm();
      Schedule();
      check(*this);
      for (const SimulatedJob& ended : Work()) Submit(kinds_[ended.tag]);
    }
  }

  // Were the job alone, but for `spoilt` hosts, and `kept` ranks of its team's quota.
  bool Fits(const Job& job, int spoilt = 0, int kept = 0) const {
    const int ranks = job.fewer_ranks.empty() ? job.ranks : job.fewer_ranks.back();
    std::map<int, int> room;
    for (const Host& host : fleet().hosts) {
      if (fleet().model_memory[host.model] < job.needs.memory || spoilt-- > 0) continue;
      const int64_t share = host.memory_share == 0 ? job.needs.host_memory : host.memory_share;
      room[host.model] += std::min<int>(host.free, host.free * share / job.needs.host_memory);
    }
    return ranks <= fleet().teams[job.team].quota - kept &&
           std::ranges::any_of(room, [&](auto& model) { return model.second >= ranks; });
  }

  // The ranks that a team runs.
  int RanksOf(int team) const {
    int ranks = 0;
    for (const SimulatedJob& job : jobs()) {
      if (job.attempt && job.job.team == team) ranks += job.attempt->ranks;
    }
    return ranks;
  }

 private:
  bool OneIn(int n) { return random_() % n == 0; }

  void Harm() {
    const int backoff = static_cast<int>(random_() % 4);
    for (SimulatedJob& job : jobs()) {
      if (OneIn(25)) Crash(job, backoff);
    }
    if (down_ >= 0 && OneIn(3)) SetDown(std::exchange(down_, -1), false, 0);
    if (down_ < 0 && OneIn(30)) {
      down_ = static_cast<int>(random_() % fleet().hosts.size());
      SetDown(down_, true, backoff);
    }
    if (OneIn(20)) RestartController();
  }

  const Features features_;
  std::mt19937 random_;
  std::vector<SimulatedJob> kinds_;
  int down_ = -1;
};

// RC_PARAMS in the environment chooses another seed, or more worlds. Each gets a copy of `check`.
bool AlwaysHolds(const Features& features, int ticks, const auto& check) {
  setenv("RC_PARAMS", "seed=1 max_success=150 noshrink=1", /*overwrite=*/0);
  return rc::check([&] { World(features).Run(ticks, check); });
}

TEST(SchedulerProperty, NoGpuOrHostMemoryIsGivenTwice) {
  EXPECT_TRUE(AlwaysHolds({}, 100, [](const World& world) {
    std::vector<Host> hosts = world.fleet().hosts;
    for (Host& host : hosts) host.memory_share *= host.free;
    for (const SimulatedJob& job : world.jobs()) {
      if (!job.attempt) continue;
      for (const auto& [host, ranks] : job.attempt->slices) {
        RC_ASSERT((hosts[host].free -= ranks) >= 0);
        RC_ASSERT((hosts[host].memory_share -= ranks * job.job.needs.host_memory) >= 0);
      }
    }
  }));
}

TEST(SchedulerProperty, AllRanksStartTogetherOnLikeGpusThatAreLargeEnough) {
  EXPECT_TRUE(AlwaysHolds({}, 100, [](const World& world) {
    const State& fleet = world.fleet();
    for (const SimulatedJob& job : world.jobs()) {
      if (!job.attempt) continue;
      const auto& [slices, ranks] = std::tie(job.attempt->slices, job.attempt->ranks);
      const int model = fleet.hosts[slices[0].host].model;
      RC_ASSERT(fleet.model_memory[model] >= job.job.needs.memory);
      RC_ASSERT(ranks == job.job.ranks || std::ranges::count(job.job.fewer_ranks, ranks) == 1);
      for (const Slice& slice : slices) {
        RC_ASSERT(slice.ranks > 0 && fleet.hosts[slice.host].model == model);
        RC_ASSERT(std::ranges::count(slices, slice.host, &Slice::host) == 1);
      }
    }
  }));
}

TEST(SchedulerProperty, MultipleOfTheHostsSizeTakesWholeHosts) {
  EXPECT_TRUE(AlwaysHolds({.guarantees = false, .mixed = false}, 100, [](const World& world) {
    const int size = world.fleet().hosts[0].free;
    for (const SimulatedJob& job : world.jobs()) {
      if (!job.attempt || job.attempt->ranks % size != 0) continue;
      for (const Slice& slice : job.attempt->slices) RC_ASSERT(slice.ranks == size);
    }
  }));
}

TEST(SchedulerProperty, NoQuotaIsPassed) {
  EXPECT_TRUE(AlwaysHolds({}, 100, [](const World& world) {
    for (int team = 0; team < std::ssize(world.fleet().teams); ++team) {
      RC_ASSERT(world.RanksOf(team) <= world.fleet().teams[team].quota);
    }
  }));
}

// A victim that has only just started loads before it saves.
TEST(SchedulerProperty, JobThatFitsInItsTeamsGuaranteeWaitsForOneSaveAtMost) {
  auto check = [waited = std::map<int64_t, int>()](const World& world) mutable {
    std::map<int, int> left;
    for (int team = 0; team < std::ssize(world.fleet().teams); ++team) {
      left[team] = world.fleet().teams[team].guaranteed - world.RanksOf(team);
    }
    // The team's own order decides which of its jobs the guarantee goes to.
    std::vector<Job> queued;
    for (const SimulatedJob& job : world.jobs()) {
      if (!job.attempt) queued.push_back(job.job);
    }
    std::ranges::stable_sort(queued, std::greater(), &Job::priority);
    std::map<int64_t, int> waiting;
    for (Job& job : queued) {
      job.fewer_ranks.insert(job.fewer_ranks.begin(), job.ranks);
      const auto ranks =
          std::ranges::find_if(job.fewer_ranks, [&](int n) { return n <= left[job.team]; });
      if (ranks == job.fewer_ranks.end()) continue;
      left[job.team] -= *ranks;
      waiting[job.ticket] = waited[job.ticket] + 1;
      RC_ASSERT(waiting[job.ticket] <= kLongestLoad + kLongestSave);
    }
    waited = std::move(waiting);
  };
  EXPECT_TRUE(AlwaysHolds({.faults = false, .mixed = false}, 200, check));
  EXPECT_TRUE(AlwaysHolds({.faults = false, .mixed = false, .renewed = false}, 100, check));
}

// Sixteen jobs, each of six ticks on twenty ranks, could take 120 ticks apiece on one.
constexpr int kLongestWait = 600;

// Guaranteed ranks outrank a job that borrows, and each may keep a host from being whole.
auto NobodyStarves() {
  return [progress = std::map<int64_t, std::pair<double, int>>()](const World& world) mutable {
    int guaranteed = 0;
    for (const Team& team : world.fleet().teams) guaranteed += team.guaranteed;
    int top = 0;
    for (const SimulatedJob& job : world.jobs()) {
      if (world.Fits(job.job)) top = std::max(top, job.job.priority);
    }
    for (const SimulatedJob& job : world.jobs()) {
      auto& [done, since] = progress.try_emplace(job.job.ticket, -1, 0).first->second;
      if (job.done > std::exchange(done, job.done)) since = world.now();
      const int own = world.fleet().teams[job.job.team].guaranteed;
      const bool has_claim = job.job.ranks <= own || world.Fits(job.job, guaranteed, own);
      if (job.job.priority < top || !has_claim) continue;
      RC_ASSERT(world.now() - since <= kLongestWait);
    }
  };
}

TEST(SchedulerProperty, NoJobStarvesBehindItsEqualsThroughCrashesAndRestarts) {
  EXPECT_TRUE(AlwaysHolds({.guarantees = false}, 2 * kLongestWait, NobodyStarves()));
}

TEST(SchedulerProperty, NoJobStarvesThatFitsInOrBesideTheGuarantees) {
  EXPECT_TRUE(AlwaysHolds({.mixed = false}, 2 * kLongestWait, NobodyStarves()));
}

TEST(SchedulerProperty, CrashedJobRunsAgainThoughTheOthersNeverEnd) {
  setenv("RC_PARAMS", "seed=1 max_success=150 noshrink=1", /*overwrite=*/0);
  EXPECT_TRUE(rc::check([] {
    World world({.guarantees = false, .faults = false, .renewed = false});
    world.Run(150, [](const World&) {});
    const auto firm = std::ranges::find_if(world.jobs(), [](const SimulatedJob& job) {
      return job.attempt && !job.attempt->backfill;
    });
    if (firm == world.jobs().end()) return;
    const int priority = firm->job.priority;
    const int host = firm->attempt.value().slices[0].host;
    Draw(0, 1) == 0 ? world.Crash(*firm, Draw(0, 9)) : world.SetDown(host, true, Draw(0, 9));
    // Several may find each other's places.
    auto displaced = [](const SimulatedJob& job) { return job.job.displace_time.has_value(); };
    if (std::ranges::count_if(world.jobs(), displaced) > 1) return;
    world.Run(160, [](const World&) {});
    world.SetDown(host, false, 0);
    world.Run(200, [](const World&) {});
    // Unless a more urgent job has found room in the meantime, or waits for the team's quota.
    RC_ASSERT(firm->attempt || std::ranges::any_of(world.jobs(), [&](const SimulatedJob& job) {
                return job.job.priority > priority &&
                       (job.attempt ? job.attempt->started >= 150 : job.job.team == firm->job.team);
              }));
  }));
}

TEST(SchedulerProperty, JobsThatNeverEndAreSoonLeftInPeace) {
  auto check = [](const World& world) {
    for (const SimulatedJob& job : world.jobs()) {
      RC_ASSERT(job.stops <= 16);
      RC_ASSERT(world.now() < 200 || !job.attempt || !job.attempt->reason);
    }
  };
  EXPECT_TRUE(AlwaysHolds({.faults = false, .renewed = false}, 300, check));
  EXPECT_TRUE(AlwaysHolds({.faults = false, .mixed = false, .renewed = false}, 300, check));
}

}  // namespace
}  // namespace temper::scheduler
