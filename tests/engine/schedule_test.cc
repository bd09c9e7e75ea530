// Checks a schedule as two GPU streams would run it: in any order that the waits allow.
#include "engine/step/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <format>
#include <map>
#include <vector>

namespace temper::engine {
namespace {

template <typename Check>
void ForEveryShape(const Check& check) {
  for (int layers = 1; layers <= 70; ++layers) {
    for (int variant = 0; variant < 24; ++variant) {
      const ScheduleShape shape{layers, variant % 2 == 0, 1 + variant / 8, variant % 4 < 2,
                                variant % 8 >= 4};
      SCOPED_TRACE(std::format("{} layers, tied {}, {} rounds, backward {}, frozen {}", layers,
                               shape.tied, shape.rounds, shape.backward, shape.frozen));
      check(shape, ScheduleStep(shape));
    }
  }
}

// Whether one action is sure to end before another starts, by vector clocks.
class Order {
 public:
  explicit Order(const std::vector<Action>& actions) : actions_(actions) {
    std::array<Clock, 2> streams = {Clock{-1, -1}, Clock{-1, -1}};
    for (int i = 0; i < std::ssize(actions); ++i) {
      Clock& clock = streams[actions[i].communicates()];
      if (const int after = actions[i].after; after >= 0) {
        for (const int s : {0, 1}) clock[s] = std::max(clock[s], clocks_.at(after)[s]);
      }
      clock[actions[i].communicates()] = i;
      clocks_.push_back(clock);
    }
  }
  bool Before(int a, int b) const { return a <= clocks_[b][actions_[a].communicates()]; }

 private:
  using Clock = std::array<int, 2>;
  const std::vector<Action>& actions_;
  std::vector<Clock> clocks_;
};

bool ReadsWeights(const Action& action) {
  return action.kind >= Action::kEmbed && action.kind <= Action::kBackward;
}

// An action that waits only for earlier ones cannot be part of a cycle.
TEST(Schedule, WaitsHaveNoCycle) {
  ForEveryShape([](const ScheduleShape&, const std::vector<Action>& actions) {
    for (int i = 0; i < std::ssize(actions); ++i) {
      if (actions[i].after < 0) continue;
      ASSERT_LT(actions[i].after, i);
      ASSERT_TRUE(actions[actions[i].after].awaited);
    }
  });
}

TEST(Schedule, AllWorkLiesBetweenTheUpdates) {
  ForEveryShape([](const ScheduleShape&, const std::vector<Action>& actions) {
    const Order order(actions);
    const int last = static_cast<int>(actions.size()) - 1;
    for (int i = 0; i <= last; ++i) ASSERT_TRUE(order.Before(0, i) && order.Before(i, last)) << i;
  });
}

TEST(Schedule, WeightsAreGatheredBeforeUseAndNeverOverwrittenInUse) {
  ForEveryShape([](const ScheduleShape&, const std::vector<Action>& actions) {
    const Order order(actions);
    std::map<int, int> last_gather;
    std::map<int, int> last_use;
    for (int i = 0; i < std::ssize(actions); ++i) {
      const int buffer = actions[i].buffer;
      if (actions[i].kind == Action::kGather) {
        ASSERT_TRUE(order.Before(last_use[buffer], i)) << i;
        last_gather[buffer] = i;
      } else if (ReadsWeights(actions[i])) {
        ASSERT_EQ(actions[last_gather.at(buffer)].unit, actions[i].unit) << i;
        ASSERT_TRUE(order.Before(last_gather[buffer], i)) << i;
        last_use[buffer] = i;
      }
    }
  });
}

TEST(Schedule, EveryGradientIsReducedOnceBeforeItsBufferIsReused) {
  ForEveryShape([](const ScheduleShape& shape, const std::vector<Action>& actions) {
    const Order order(actions);
    const bool trains = shape.backward && !shape.frozen;
    std::map<int, int> unreduced;  // By buffer, the last action that wrote it.
    std::map<int, int> last_reduce;
    std::map<int, int> reduces_of_unit;
    for (int i = 0; i < std::ssize(actions); ++i) {
      const Action& action = actions[i];
      if (action.kind == Action::kReduce) {
        const Action& writer = actions[unreduced.at(action.buffer)];
        ASSERT_TRUE(writer.unit == action.unit && writer.round == action.round) << i;
        ASSERT_TRUE(order.Before(unreduced[action.buffer], i)) << i;
        unreduced.erase(action.buffer);
        last_reduce[action.buffer] = i;
        ++reduces_of_unit[action.unit];
      } else if (trains && action.kind >= Action::kHead && action.kind < Action::kEnd) {
        const bool joins_head = shape.tied && action.kind == Action::kEmbedBackward;
        ASSERT_EQ(unreduced.contains(action.buffer), joins_head) << i;
        ASSERT_TRUE(order.Before(last_reduce[action.buffer], i)) << i;
        unreduced[action.buffer] = i;
      }
    }
    ASSERT_TRUE(unreduced.empty());
    ASSERT_EQ(std::ssize(reduces_of_unit), trains ? shape.layers + (shape.tied ? 1 : 2) : 0);
    for (const auto& [unit, count] : reduces_of_unit) ASSERT_EQ(count, shape.rounds);
  });
}

TEST(Schedule, NextLayersGatherCanOverlapThisLayer) {
  ForEveryShape([](const ScheduleShape&, const std::vector<Action>& actions) {
    const Order order(actions);
    int previous = -1;
    for (int i = 0; i < std::ssize(actions); ++i) {
      if (actions[i].kind != Action::kForward && actions[i].kind != Action::kBackward) continue;
      if (previous >= 0 && actions[previous].kind == actions[i].kind && actions[i].after >= 0 &&
          actions[previous].round == actions[i].round) {
        ASSERT_FALSE(order.Before(previous, actions[i].after)) << i;
      }
      previous = i;
    }
  });
}

TEST(Schedule, LastTwoLayersStayGatheredBetweenThePasses) {
  const auto actions = ScheduleStep({.layers = 64, .rounds = 1});
  EXPECT_EQ(std::ranges::count(actions, Action::kGather, &Action::kind), 1 + 64 + 1 + 62);
}

}  // namespace
}  // namespace temper::engine
