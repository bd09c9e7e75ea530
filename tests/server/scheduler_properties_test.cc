// Plays the scheduler's decisions out on random fleets, under a demand that never lets up.
#include <rapidcheck.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <map>
#include <vector>

#include "gtest/gtest.h"
#include "server/scheduler.h"

namespace temper::scheduler {
namespace {

constexpr int kModels = 2;
constexpr int kTopPriority = 2;
constexpr int kTicks = 1000;
// Sixteen jobs of at most six ticks each could all run in turn four times over.
constexpr int kLongestLife = 400;

// Submits a job of one shape, and another whenever that has ended.
struct Submitter {
  Job shape;
  int work = 1;
  int save_ticks = 0;
  int first_tick = 0;
};

struct Live {
  Job job;
  const Submitter* submitter = nullptr;
  int born = 0;
  int work_left = 0;
  std::vector<Start::Slice> slices;
  bool backfill = false;
  int yields_in = -1;
};

int Draw(int least, int most) { return *rc::gen::resize(100, rc::gen::inRange(least, most + 1)); }

class World {
 public:
  World() {
    empty_.model_memory = {40, 80};
    empty_.hosts.resize(Draw(1, 5));
    for (Host& host : empty_.hosts) host = {.model = Draw(0, kModels - 1), .free = Draw(1, 8)};
    empty_.teams.resize(Draw(1, 3));
    for (Team& team : empty_.teams) {
      if (Draw(0, 1) == 1) team.quota = Draw(0, 16);
      team.share = Draw(1, 3);
    }
    submitters_.resize(Draw(1, 16));
    const int least_priority = Draw(0, kTopPriority);
    for (Submitter& submitter : submitters_) {
      submitter = {.shape = {.team = Draw(0, static_cast<int>(empty_.teams.size()) - 1),
                             .priority = Draw(least_priority, kTopPriority),
                             .ranks = Draw(1, Draw(0, 2) == 0 ? 20 : 3),
                             .min_memory = Draw(0, 3) == 0 ? 60 : 20},
                   .work = Draw(1, 6),
                   .save_ticks = Draw(0, 2),
                   .first_tick = Draw(0, 20)};
    }
  }

  void Tick() {
    for (const Submitter& submitter : submitters_) {
      if (submitter.first_tick == now_) Submit(submitter);
    }
    State state = empty_;
    std::vector<Live*> queued;
    std::vector<Live*> running;
    for (Live& live : jobs_) {
      (live.slices.empty() ? queued : running).push_back(&live);
      if (live.slices.empty()) {
        state.queued.push_back(live.job);
        continue;
      }
      for (const auto& [host, ranks] : live.slices) state.hosts[host].free -= ranks;
      state.running.push_back({.job = live.job,
                               .model = state.hosts[live.slices[0].host].model,
                               .devices = live.job.ranks,
                               .backfill = live.backfill,
                               .yielding = live.yields_in >= 0});
    }
    const Decision decision = Schedule(state);
    for (const Start& start : decision.starts) {
      RC_ASSERT(queued.at(start.job)->slices.empty());
      queued[start.job]->slices = start.slices;
      queued[start.job]->backfill = start.backfill;
    }
    for (const int i : decision.preemptions) {
      const int priority = running.at(i)->job.priority;
      RC_ASSERT(std::ranges::any_of(state.queued, [&](auto& j) { return j.priority >= priority; }));
      running[i]->yields_in = running[i]->submitter->save_ticks;
    }
  }

  void Work() {
    ++now_;
    std::vector<const Submitter*> done;
    for (Live& live : jobs_) {
      if (live.slices.empty()) continue;
      // A job that is saving does not train.
      if (live.yields_in < 0 && --live.work_left == 0) done.push_back(live.submitter);
      if (live.yields_in == 0) live.slices.clear();
      if (live.yields_in >= 0) --live.yields_in;
    }
    jobs_.remove_if([](const Live& live) { return live.work_left == 0; });
    for (const Submitter* submitter : done) Submit(*submitter);
  }

  // Were the job alone.
  bool Fits(const Job& job) const {
    std::map<int, int> devices;
    for (const Host& host : empty_.hosts) {
      if (empty_.model_memory[host.model] >= job.min_memory) devices[host.model] += host.free;
    }
    return job.ranks <= empty_.teams[job.team].quota &&
           std::ranges::any_of(devices, [&](auto& model) { return model.second >= job.ranks; });
  }

  const State& empty() const { return empty_; }
  const std::list<Live>& jobs() const { return jobs_; }
  int now() const { return now_; }

 private:
  void Submit(const Submitter& submitter) {
    jobs_.push_back({.job = submitter.shape,
                     .submitter = &submitter,
                     .born = now_,
                     .work_left = submitter.work});
    jobs_.back().job.ticket = ++tickets_;
  }

  State empty_;
  std::vector<Submitter> submitters_;
  std::list<Live> jobs_;
  int64_t tickets_ = 0;
  int now_ = 0;
};

// RC_PARAMS in the environment chooses another seed, or more worlds.
bool AlwaysHolds(int ticks, void (*property)(const World&)) {
  setenv("RC_PARAMS", "seed=1 max_success=300", /*overwrite=*/0);
  return rc::check([&] {
    for (World world; world.now() < ticks; world.Work()) {
      world.Tick();
      property(world);
    }
  });
}

TEST(SchedulerProperty, NoGpuIsGivenTwice) {
  EXPECT_TRUE(AlwaysHolds(100, [](const World& world) {
    std::vector<Host> hosts = world.empty().hosts;
    for (const Live& live : world.jobs()) {
      for (const auto& [host, ranks] : live.slices) RC_ASSERT((hosts[host].free -= ranks) >= 0);
    }
  }));
}

TEST(SchedulerProperty, AllRanksStartTogetherOnLikeGpusThatAreLargeEnough) {
  EXPECT_TRUE(AlwaysHolds(100, [](const World& world) {
    const State& fleet = world.empty();
    for (const Live& live : world.jobs()) {
      if (live.slices.empty()) continue;
      const int model = fleet.hosts[live.slices[0].host].model;
      RC_ASSERT(fleet.model_memory[model] >= live.job.min_memory);
      int placed = 0;
      for (const auto& [host, ranks] : live.slices) {
        RC_ASSERT(ranks > 0 && fleet.hosts[host].model == model);
        placed += ranks;
      }
      RC_ASSERT(placed == live.job.ranks);
    }
  }));
}

TEST(SchedulerProperty, NoQuotaIsPassed) {
  EXPECT_TRUE(AlwaysHolds(100, [](const World& world) {
    std::vector<Team> teams = world.empty().teams;
    for (const Live& live : world.jobs()) {
      if (!live.slices.empty()) RC_ASSERT((teams[live.job.team].quota -= live.job.ranks) >= 0);
    }
  }));
}

TEST(SchedulerProperty, NoJobThatFitsStarvesBehindJobsOfEqualOrLowerPriority) {
  EXPECT_TRUE(AlwaysHolds(kTicks, [](const World& world) {
    int top = 0;
    for (const Live& live : world.jobs()) {
      if (world.Fits(live.job)) top = std::max(top, live.job.priority);
    }
    for (const Live& live : world.jobs()) {
      if (live.job.priority < top || !world.Fits(live.job)) continue;
      RC_ASSERT(world.now() - live.born <= kLongestLife);
    }
  }));
}

}  // namespace
}  // namespace temper::scheduler
