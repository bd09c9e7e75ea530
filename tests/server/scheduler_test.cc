#include "server/scheduler/scheduler.h"

#include <map>

#include "gmock/gmock.h"
#include "server/scheduler/elastic.h"

namespace temper::scheduler {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using ::testing::UnorderedElementsAre;

// Hosts of one model with this many free devices, and two teams without quotas.
State Fleet(std::initializer_list<int> free) {
  State state{.model_memory = {80}, .teams = {{}, {}}};
  for (const int devices : free) state.hosts.push_back({.free = devices});
  return state;
}

RunningJob& AddRunning(State& state, const Job& job, bool backfill = false, int host = 0) {
  state.running.push_back(
      {.job = job, .ranks = job.ranks, .slices = {{host, job.ranks}}, .backfill = backfill});
  return state.running.back();
}

std::vector<int> Stopped(const Decision& decision) {
  std::vector<int> jobs;
  jobs.reserve(decision.stops.size());
  for (const Stop& stop : decision.stops) jobs.push_back(stop.job);
  return jobs;
}

std::map<int, int> RanksByHost(const Start& start) {
  std::map<int, int> ranks;
  for (const Slice& slice : start.slices) ranks[slice.host] += slice.ranks;
  return ranks;
}

TEST(Scheduler, SmallJobTakesTheHostThatItFitsMostTightly) {
  State state = Fleet({8, 3, 2, 5});
  state.queued = {{.ranks = 3}};
  EXPECT_THAT(RanksByHost(Schedule(state).starts.at(0)), ElementsAre(Pair(1, 3)));
}

std::vector<int> Spread(std::initializer_list<int> free, int ranks) {
  State state = Fleet(free);
  state.queued = {{.ranks = ranks}};
  const Decision decision = Schedule(state);
  std::vector<int> counts;
  for (const Slice& slice : decision.starts.at(0).slices) counts.push_back(slice.ranks);
  return counts;
}

TEST(Scheduler, LargeJobHasEqualCountsWhereTheFleetAllows) {
  EXPECT_THAT(Spread({8, 8, 8, 7, 1, 8}, 32), ElementsAre(8, 8, 8, 8));
  EXPECT_THAT(Spread({8, 8, 8}, 12), ElementsAre(6, 6));
  EXPECT_THAT(Spread({8, 8, 8, 8}, 20), ElementsAre(5, 5, 5, 5));
  EXPECT_THAT(Spread({2, 8, 4, 5, 2}, 12), ElementsAre(4, 4, 4));
  EXPECT_THAT(Spread({8, 8}, 11), ElementsAre(6, 5));
  EXPECT_THAT(Spread({2, 1}, 3), ElementsAre(2, 1));
}

TEST(Scheduler, LargeJobWaitsForWholeHosts) {
  State state = Fleet({8, 8, 8, 7, 1});
  AddRunning(state, {.ticket = 1}, false, 3);
  AddRunning(state, {.ticket = 2, .ranks = 7}, false, 4);
  state.queued = {{.ticket = 3, .ranks = 32}};
  EXPECT_THAT(Schedule(state).waits, ElementsAre(Wait::kDevicesInUse));
  state.queued[0].priority = 1;
  EXPECT_THAT(Stopped(Schedule(state)), ElementsAre(0));
}

TEST(Scheduler, SmallerHostsServeWholeWhileTheLargeOneIsBusy) {
  State state = Fleet({0, 4, 4});
  AddRunning(state, {.ticket = 1, .ranks = 8});
  state.queued = {{.ticket = 2, .ranks = 8}};
  EXPECT_THAT(RanksByHost(Schedule(state).starts.at(0)), ElementsAre(Pair(1, 4), Pair(2, 4)));
}

TEST(Scheduler, HostMemoryIsNotGivenTwice) {
  State state = Fleet({8, 8});
  state.hosts[0].memory_share = 10;
  state.hosts[1].memory_share = 30;
  state.queued = {{.ticket = 1, .needs = {.host_memory = 241}},
                  {.ticket = 2, .needs = {.total_memory = 80 + 200}},
                  {.ticket = 3, .needs = {.host_memory = 90}},
                  {.ticket = 4, .ranks = 8}};
  const Decision decision = Schedule(state);
  EXPECT_THAT(decision.waits,
              ElementsAre(Wait::kFleetTooSmall, Wait::kNone, Wait::kDevicesInUse, Wait::kNone));
  EXPECT_THAT(RanksByHost(decision.starts.at(0)), ElementsAre(Pair(1, 1)));
  EXPECT_THAT(decision.positions, ElementsAre(0, 0, 1, 0));
}

TEST(Scheduler, JobCrawlsOnASmallCardOnlyIfNoLargeOneIsFree) {
  State state = Fleet({2, 1});
  state.model_memory = {24, 80};
  state.hosts[1].model = 1;
  state.queued = {{.ticket = 1, .needs = {.memory = 10, .fast_memory = 60}},
                  {.ticket = 2, .barred_models = {0}},
                  {.ticket = 3, .needs = {.memory = 10, .fast_memory = 60}}};
  const Decision decision = Schedule(state);
  EXPECT_THAT(decision.waits, ElementsAre(Wait::kNone, Wait::kDevicesInUse, Wait::kNone));
  EXPECT_THAT(RanksByHost(decision.starts.at(0)), ElementsAre(Pair(1, 1)));
}

TEST(Scheduler, RetryLeavesItsHostAndWaitsForAnotherOnlyIfItInsists) {
  State state = Fleet({1, 8});
  state.queued = {{.ticket = 2, .suspect_hosts = {0}}};
  EXPECT_THAT(RanksByHost(Schedule(state).starts.at(0)), ElementsAre(Pair(1, 1)));
  state.hosts[1] = {.away = 8};
  EXPECT_THAT(Schedule(state).waits, ElementsAre(Wait::kNone));
  state.queued[0].insists = true;
  EXPECT_THAT(Schedule(state).waits, ElementsAre(Wait::kDevicesInUse));
  state.hosts.pop_back();
  EXPECT_THAT(Schedule(state).waits, ElementsAre(Wait::kNone));
}

TEST(Scheduler, DisplacedJobTakesItsDevicesBackFromWhatHasStartedSince) {
  State state = Fleet({1});
  AddRunning(state, {.ticket = 1}).start_time = 11;
  state.queued = {{.ticket = 2, .ranks = 2, .displace_time = 10}};
  EXPECT_THAT(Stopped(Schedule(state)), ElementsAre(0));
  state.running[0].start_time = 9;
  EXPECT_THAT(Stopped(Schedule(state)), IsEmpty());
}

TEST(Scheduler, GuaranteeIsTakenFromBorrowersWhateverTheirPriority) {
  State state = Fleet({0});
  state.teams[0].guaranteed = state.teams[1].guaranteed = 4;
  AddRunning(state, {.ticket = 1, .priority = 9, .ranks = 4});
  AddRunning(state, {.ticket = 2, .priority = 9, .ranks = 4});
  state.queued = {{.ticket = 3, .team = 1, .ranks = 4},
                  {.ticket = 4, .team = 1, .priority = 10, .ranks = 5}};
  const Decision decision = Schedule(state);
  EXPECT_THAT(Stopped(decision), ElementsAre(1));
  EXPECT_EQ(decision.stops.at(0).reason, Stop::Reason::kReclaim);
  EXPECT_THAT(decision.waits, ElementsAre(Wait::kOthersYielding, Wait::kDevicesInUse));
}

TEST(Scheduler, GuaranteeDoesNotKeepATeamsLargeJobFromIdleDevices) {
  State state = Fleet({8, 7});
  state.teams[0] = {.quota = 8, .guaranteed = 2};
  AddRunning(state, {.ticket = 2}, /*backfill=*/true, 1);
  state.queued = {{.ticket = 1, .ranks = 8}, {.ticket = 3}};
  EXPECT_THAT(Stopped(Schedule(state)), ElementsAre(0));
  state.hosts[0] = {.away = 8};
  EXPECT_THAT(Schedule(state).waits, ElementsAre(Wait::kQuotaInUse, Wait::kNone));
}

TEST(Scheduler, ElasticJobStartsOnWhatIsFreeAndGrowsOnlyWhenThatPays) {
  const Job job{.ranks = 32, .fewer_ranks = FewerRanks({32, 4, 32})};
  EXPECT_THAT(job.fewer_ranks, ElementsAre(16, 8, 7, 6, 5, 4));
  State state = Fleet({8, 8, 8});
  state.queued = {job};
  EXPECT_THAT(RanksByHost(Schedule(state).starts.at(0)), ElementsAre(Pair(0, 8), Pair(1, 8)));

  // From 8 ranks, 16 save half of what is left and 32 three quarters. A restart counts twice.
  auto worthwhile = [&](double run, double left) {
    return WorthwhileRanks(job, {8, 32, run, left, 100});
  };
  EXPECT_EQ(worthwhile(1000, 410), 16);
  EXPECT_EQ(worthwhile(1000, 390), 32);
  EXPECT_EQ(worthwhile(1000, 260), 0);
  EXPECT_EQ(worthwhile(100, 1e6), 0);

  state = Fleet({0, 8});
  state.running = {{.job = job, .ranks = 8, .slices = {{0, 8}}, .worthwhile_ranks = 32}};
  EXPECT_THAT(Stopped(Schedule(state)), IsEmpty());
  state.running[0].worthwhile_ranks = 16;
  EXPECT_EQ(Schedule(state).stops.at(0).reason, Stop::Reason::kGrow);
}

TEST(Scheduler, UnlikeGpusDoNotAddUp) {
  State state = Fleet({4, 4});
  state.model_memory = {40, 80};
  state.hosts[1].model = 1;
  state.queued = {{.ticket = 1, .ranks = 8},
                  {.ticket = 2, .needs = {.memory = 81}},
                  {.ticket = 3, .needs = {.memory = 41}},
                  {.ticket = 4}};
  const Decision decision = Schedule(state);
  EXPECT_THAT(decision.waits,
              ElementsAre(Wait::kFleetTooSmall, Wait::kFleetTooSmall, Wait::kNone, Wait::kNone));
  EXPECT_THAT(RanksByHost(decision.starts.at(0)), ElementsAre(Pair(1, 1)));
  EXPECT_THAT(RanksByHost(decision.starts.at(1)), ElementsAre(Pair(0, 1)));
}

TEST(Scheduler, TeamsSplitTheFleetByShareWhoeverCameFirst) {
  State state = Fleet({8});
  state.teams[1].share = 3;
  for (int i = 0; i < 20; ++i) state.queued.push_back({.ticket = i, .team = i / 10});
  std::map<int, int> started;
  for (const Start& start : Schedule(state).starts) ++started[state.queued[start.job].team];
  EXPECT_THAT(started, ElementsAre(Pair(0, 2), Pair(1, 6)));
}

TEST(Scheduler, QuotaHoldsOneTeamBackAndNoOther) {
  State state = Fleet({8});
  state.teams[0].quota = 4;
  state.queued = {{.ticket = 1, .ranks = 5},
                  {.ticket = 2, .ranks = 3},
                  {.ticket = 3, .ranks = 2},
                  {.ticket = 4, .team = 1, .ranks = 5}};
  EXPECT_THAT(Schedule(state).waits,
              ElementsAre(Wait::kQuotaTooSmall, Wait::kNone, Wait::kQuotaInUse, Wait::kNone));
}

TEST(Scheduler, UrgentJobPreemptsNoMoreThanItNeedsTheLeastUrgentFirst) {
  State state = Fleet({0});
  AddRunning(state, {.ticket = 1, .priority = 1, .ranks = 4});
  AddRunning(state, {.ticket = 2, .ranks = 3});
  AddRunning(state, {.ticket = 3, .ranks = 1});
  state.queued = {{.ticket = 4, .priority = 2, .ranks = 3}};
  const Decision decision = Schedule(state);
  EXPECT_THAT(Stopped(decision), ElementsAre(1));
  EXPECT_THAT(decision.waits, ElementsAre(Wait::kOthersYielding));
}

TEST(Scheduler, NothingIsPreemptedInVainOrForAnEqual) {
  State state = Fleet({0});
  AddRunning(state, {.ticket = 1, .priority = 2, .ranks = 4});
  AddRunning(state, {.ticket = 2, .ranks = 4});
  state.queued = {{.ticket = 3, .priority = 2, .ranks = 8}, {.ticket = 4, .team = 1}};
  EXPECT_THAT(Stopped(Schedule(state)), IsEmpty());
}

TEST(Scheduler, BackfillUsesIdleGpusAndThenGivesThemToTheLargeJob) {
  State state = Fleet({4});
  AddRunning(state, {.ticket = 1, .ranks = 4});
  state.queued = {{.ticket = 2, .ranks = 8}, {.ticket = 3, .ranks = 2}, {.ticket = 4, .ranks = 2}};
  const Decision first = Schedule(state);
  ASSERT_EQ(first.starts.size(), 2);
  EXPECT_TRUE(first.starts[0].backfill && first.starts[1].backfill);

  State later = Fleet({4});
  AddRunning(later, state.queued[1], /*backfill=*/true);
  AddRunning(later, state.queued[2], /*backfill=*/true);
  later.queued = {state.queued[0], {.ticket = 5}};
  const Decision second = Schedule(later);
  EXPECT_THAT(Stopped(second), UnorderedElementsAre(0, 1));
  EXPECT_THAT(second.starts, IsEmpty());
}

}  // namespace
}  // namespace temper::scheduler
