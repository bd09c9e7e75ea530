#include "server/scheduler.h"

#include <map>

#include "gmock/gmock.h"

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

void AddRunning(State& state, const Job& job, bool backfill = false) {
  state.running.push_back({.job = job, .devices = job.ranks, .backfill = backfill});
}

std::map<int, int> RanksByHost(const Start& start) {
  std::map<int, int> ranks;
  for (const Start::Slice& slice : start.slices) ranks[slice.host] += slice.ranks;
  return ranks;
}

TEST(Scheduler, SmallJobTakesTheHostThatItFitsMostTightly) {
  State state = Fleet({8, 3, 2, 5});
  state.queued = {{.ranks = 3}};
  EXPECT_THAT(RanksByHost(Schedule(state).starts.at(0)), ElementsAre(Pair(1, 3)));
}

TEST(Scheduler, LargeJobSpansAsFewHostsAsItCan) {
  State state = Fleet({2, 8, 4, 5, 2});
  state.queued = {{.ranks = 12}};
  EXPECT_THAT(RanksByHost(Schedule(state).starts.at(0)), ElementsAre(Pair(1, 8), Pair(2, 4)));
}

TEST(Scheduler, UnlikeGpusDoNotAddUp) {
  State state = Fleet({4, 4});
  state.model_memory = {40, 80};
  state.hosts[1].model = 1;
  state.queued = {{.ticket = 1, .ranks = 8},
                  {.ticket = 2, .min_memory = 81},
                  {.ticket = 3, .min_memory = 41},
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
  EXPECT_THAT(decision.preemptions, ElementsAre(1));
  EXPECT_THAT(decision.waits, ElementsAre(Wait::kOthersYielding));
}

TEST(Scheduler, NothingIsPreemptedInVainOrForAnEqual) {
  State state = Fleet({0});
  AddRunning(state, {.ticket = 1, .priority = 2, .ranks = 4});
  AddRunning(state, {.ticket = 2, .ranks = 4});
  state.queued = {{.ticket = 3, .priority = 2, .ranks = 8}, {.ticket = 4, .team = 1}};
  EXPECT_THAT(Schedule(state).preemptions, IsEmpty());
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
  EXPECT_THAT(second.preemptions, UnorderedElementsAre(0, 1));
  EXPECT_THAT(second.starts, IsEmpty());
}

}  // namespace
}  // namespace temper::scheduler
