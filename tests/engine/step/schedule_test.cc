// Plays a schedule in the order that it is queued, whose result Streams preserves.
#include "engine/step/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <format>
#include <map>
#include <random>
#include <set>
#include <vector>

namespace temper::engine {
namespace {

// Sharded units take turns in two buffers and a third for the tables. With `scattered`, only some
// units need one, as when some live on the host.
ScheduleShape ShapeOf(int layers, int variant, std::mt19937& random) {
  ScheduleShape shape{layers, variant % 2 == 0, 1 + variant / 16, variant % 4 < 2};
  const bool frozen = variant % 8 >= 4;
  const bool scattered = variant % 16 >= 8;
  int weights = 0;
  int gradients = 0;
  for (int unit = 0; unit < layers + (shape.tied ? 1 : 2); ++unit) {
    const auto buffer = [&](int& turn) {
      return scattered && random() % 2 == 0 ? -1 : unit < layers ? turn++ % 2 : 2;
    };
    shape.units.push_back({buffer(weights), frozen ? -1 : buffer(gradients), !frozen,
                           !frozen && !scattered && unit < layers && random() % 4 > 0});
  }
  return shape;
}

template <typename Check>
void ForEveryShape(const Check& check) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int layers = 1; layers <= 70; layers += 1 + layers / 8) {
    for (int variant = 0; variant < 48; ++variant) {
      const ScheduleShape shape = ShapeOf(layers, variant, random);
      SCOPED_TRACE(std::format("{} layers, variant {}", layers, variant));
      check(shape, ScheduleStep(shape));
    }
  }
}

TEST(Schedule, WeightsAreInTheirBufferWhenTheyAreUsed) {
  ForEveryShape([](const ScheduleShape& shape, const std::vector<Action>& actions) {
    std::map<int, int> holds;
    std::set<int> fetched;
    for (const Action& action : actions) {
      const int buffer = shape.units[action.unit].weight_buffer;
      if (action.kind == Action::kFetch) {
        ASSERT_GE(buffer, 0);
        ASSERT_EQ(action.again, !fetched.insert(action.unit).second);
        holds[buffer] = action.unit;
      } else if (action.kind <= Action::kBackward && buffer >= 0) {
        ASSERT_EQ(holds.at(buffer), action.unit);
      }
    }
  });
}

TEST(Schedule, OnlyBackwardPassesGetTransposesAndTheLastGetsAllThatItFetches) {
  ForEveryShape([](const ScheduleShape& shape, const std::vector<Action>& actions) {
    struct Buffer {
      int unit = -1;
      bool transposed = false;
    };
    std::map<int, Buffer> buffers;
    std::map<int, bool> transposed_shards;
    for (const Action& action : actions) {
      const ScheduleShape::Unit& unit = shape.units[action.unit];
      Buffer& buffer = buffers[unit.weight_buffer];
      if (action.kind == Action::kFetch) {
        buffer = {action.unit, transposed_shards[action.unit]};
      } else if (action.kind == Action::kTranspose) {
        ASSERT_TRUE(unit.transposable && shape.backward && buffer.unit == action.unit);
        ASSERT_EQ(action.transposed, buffer.transposed);
        transposed_shards[action.unit] = !buffer.transposed;
      } else if (action.kind <= Action::kBackward) {
        ASSERT_EQ(action.transposed, buffer.transposed);
        if (action.kind != Action::kBackward) {
          ASSERT_FALSE(action.transposed);
        } else if (action.pass == shape.passes - 1 && action.unit < shape.layers - 2) {
          ASSERT_EQ(action.transposed, unit.transposable);
        }
      }
    }
  });
}

TEST(Schedule, EveryPassAddsToItsUnitsSumsAndIsReducedOnce) {
  ForEveryShape([](const ScheduleShape& shape, const std::vector<Action>& actions) {
    struct Sums {
      int unit = -1;
      int passes = 0;
      bool written = false;
    };
    std::map<int, Sums> buffers;
    std::map<int, int> at_home;
    for (const Action& action : actions) {
      const ScheduleShape::Unit& unit = shape.units[action.unit];
      if (!unit.trained || !shape.backward) {
        ASSERT_TRUE(action.kind != Action::kReduce && action.kind != Action::kFetchGradients);
        continue;
      }
      // A unit without a buffer is written where it lives.
      Sums& sums = buffers[unit.gradient_buffer >= 0 ? unit.gradient_buffer : 3 + action.unit];
      if (action.kind == Action::kFetchGradients) {
        ASSERT_FALSE(sums.written);
        sums = {action.unit, at_home[action.unit]};
      } else if (action.kind == Action::kReduce) {
        ASSERT_TRUE(sums.written && sums.unit == action.unit);
        at_home[action.unit] = ++sums.passes;
        sums.written = false;
      } else if (action.kind >= Action::kHead && action.computes()) {
        ASSERT_EQ(sums.written, shape.tied && action.kind == Action::kEmbedBackward);
        if (action.pass == 0) sums = {action.unit};
        ASSERT_TRUE(sums.unit == action.unit && sums.passes == action.pass);
        sums.written = true;
      }
    }
    for (int unit = 0; unit < std::ssize(shape.units); ++unit) {
      ASSERT_EQ(at_home[unit], shape.units[unit].trained && shape.backward ? shape.passes : 0);
    }
  });
}

TEST(Schedule, StashedActivationsAreBackWhenTheyAreUsed) {
  ForEveryShape([](const ScheduleShape&, const std::vector<Action>& actions) {
    using Owner = std::pair<int, int>;  // The pass and the layer.
    std::map<int, Owner> inputs, stages, inputs_on_host, stages_on_host;
    int layers = 0;
    for (const Action& action : actions)
      layers += action.kind == Action::kForward && action.pass == 0;
    for (const Action& action : actions) {
      const int n = action.unit;
      const Owner own{action.pass, n};
      if (action.kind == Action::kEmbed) inputs[0] = {action.pass, 0};
      if (action.kind == Action::kForward) stages[n % 2] = own;
      if (action.kind == Action::kForward && n + 1 < layers)
        inputs[(n + 1) % 2] = {action.pass, n + 1};
      if (action.kind == Action::kStashInput) inputs_on_host[n] = inputs[n % 2];
      if (action.kind == Action::kStashStages) stages_on_host[n] = stages[n % 2];
      if (action.kind == Action::kRestore) {
        inputs[n % 2] = inputs_on_host.at(n);
        stages[n % 2] = stages_on_host.at(n);
      }
      if (action.kind == Action::kForward || action.kind == Action::kBackward) {
        ASSERT_TRUE(inputs[n % 2] == own && stages[n % 2] == own) << n;
      }
    }
  });
}

// What is queued after a layer's work could not run beside it.
TEST(Schedule, WhatALayerNeedsIsQueuedBeforeTheLayerBeforeItRuns) {
  ForEveryShape([](const ScheduleShape& shape, const std::vector<Action>& actions) {
    const Action* before = nullptr;
    std::vector<const Action*> since;
    for (const Action& action : actions) {
      if (!action.computes()) {
        since.push_back(&action);
        continue;
      }
      for (const Action* move : since) {
        const bool brings = move->kind == Action::kFetch || move->kind == Action::kRestore ||
                            move->kind == Action::kFetchGradients;
        if (before == nullptr || before->kind != action.kind || action.unit >= shape.layers)
          continue;
        ASSERT_FALSE(brings && move->unit == action.unit && move->pass == action.pass);
      }
      before = &action;
      since.clear();
    }
  });
}

TEST(Schedule, LastTwoLayersStayGatheredBetweenThePasses) {
  std::mt19937 random;  // NOLINT(bugprone-random-generator-seed)
  const auto actions = ScheduleStep(ShapeOf(64, 1, random));
  EXPECT_EQ(std::ranges::count(actions, Action::kFetch, &Action::kind), 1 + 64 + 1 + 62);
}

}  // namespace

}  // namespace temper::engine
