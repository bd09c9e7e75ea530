#include "engine/step/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "engine/families/families.h"
#include "engine/ops/forms.h"
#include "engine/state/master.h"
#include "tests/engine/configs.h"

namespace temper::engine {
namespace {

using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;
using ::testing::FloatNear;
using ::testing::Pointwise;

Ids Example(int length, uint32_t seed) {
  std::mt19937 random(seed);
  Ids ids(length);
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % 50);
  return ids;
}

Pack PackOf(const std::vector<Ids>& examples) {
  Pack pack{.bounds = {0}};
  for (const Ids& example : examples) {
    for (size_t i = 0; i < example.size(); ++i) {
      if (i > 0) {
        pack.target_rows.push_back(static_cast<int32_t>(pack.ids.size()) - 1);
        pack.target_ids.push_back(example[i]);
      }
      pack.ids.push_back(example[i]);
    }
    pack.bounds.push_back(static_cast<int32_t>(pack.ids.size()));
  }
  return pack;
}

// A tiny qwen3_5 model with random weights and gates that decay slowly.
class TinyModel {
 public:
  // With a seed, everything has a random home.
  explicit TinyModel(uint32_t homes_seed = 0)
      : plan_(MakePlan(homes_seed)),
        engine_({request_.config, layout_, *objective_, plan_, *device_, nullptr}, 0, {}) {
    uint64_t seed = 0;
    for (const Piece& piece : PiecesOf(layout_, {})) {
      const Tensor weights = engine_.StateOf(piece).weights;
      engine_.ops().FillNormal(weights, ++seed, 0, 0.4F);
      if (piece.parameter->init == Init::kLogDecay)
        std::fill_n(weights.as<float>(), piece.size, -5);
    }
  }

  // The losses of `count` targets from `first` on, each measured with the whole pack in place.
  Floats Losses(const Pack& pack, int first, int count) {
    Floats losses;
    for (int i = first; i < first + count; ++i) {
      Pack one{pack.ids, pack.bounds, {pack.target_rows[i]}, {pack.target_ids[i]}};
      double loss = 0;
      for (const auto& sums :
           engine_.Score({1, [&](int) { return one; }, {1}, pack.examples()}).sums) {
        loss += sums[0];
      }
      losses.push_back(static_cast<float>(loss));
    }
    return losses;
  }

  // Those of a second step, which follow from the first one's update.
  Floats Gradients(const Pack& pack) {
    for (const int step : {1, 2}) {
      engine_.Train({2, [&](int) { return pack; }, {1}, 2 * pack.examples()},
                    {.learning_rate = 0.01, .epsilon = 1, .step = step});
    }
    Floats all;
    for (const Piece& piece : PiecesOf(layout_, {})) {
      const auto* values = engine_.StateOf(piece).gradients.as<float>();
      all.insert(all.end(), values, values + piece.size);
    }
    return all;
  }

 private:
  static ModelConfig Config() {
    ModelConfig config = ParseModelConfig(With(kTinyHybrid, R"("num_hidden_layers": 5)"));
    config.shape.max_tokens = 96;
    return config;
  }

  Plan MakePlan(uint32_t seed) const {
    std::mt19937 random(seed);
    const auto draw = [&](uint32_t choices) { return seed == 0 ? 0 : random() % choices; };
    const std::vector<UnitShape> shapes = UnitShapesOf(request_.config, layout_, DType::kF32);
    StateSettings settings{std::vector<Offloaded>(shapes.size())};
    for (int unit = 0; unit < layout_.small_unit; ++unit) {
      settings.offloaded[unit] = {draw(2) == 1, draw(2) == 1, draw(2) == 1};
    }
    const StatePlan state(request_, shapes, {}, settings);
    Fitter fitter(request_, layout_, shapes, {.tokens = 96, .tile_tokens = 96, .logit_rows = 48});
    Plan plan = fitter.Smallest(state, false);
    for (size_t n = 0; n < plan.homes.size(); ++n) {
      for (int stage = 0; stage < std::ssize(layout_.layers[n].stages()); ++stage) {
        plan.homes[n].Set(stage, static_cast<Home>(draw(stage == 0 ? 2 : 3)));
      }
    }
    fitter.Measure(state, plan);
    plan.forecast.link_bytes[kToGpu] = 1;
    return plan;
  }

  const PlanRequest request_{.config = Config(), .micro_batches = 2, .sequences = 4};
  const std::unique_ptr<Objective> objective_ = MakeSupervisedObjective();
  const ModelLayout layout_{request_.config};
  const std::unique_ptr<Device> device_ = MakeCpuDevice(64);
  const Plan plan_;
  Engine engine_;
};

TEST(Engine, PackedExampleIgnoresItsNeighbours) {
  TinyModel model;
  const Ids second = Example(5, 0);
  const Floats losses = model.Losses(PackOf({Example(70, 1), second}), 69, 4);
  EXPECT_EQ(model.Losses(PackOf({Example(70, 2), second}), 69, 4), losses);
  EXPECT_THAT(model.Losses(PackOf({second}), 0, 4), Pointwise(FloatNear(1e-5), losses));

  // Without the boundary, the same tokens do feel the first example.
  Pack joined = PackOf({Example(70, 1), second});
  joined.bounds = {0, 75};
  EXPECT_THAT(model.Losses(joined, 69, 4), ::testing::Not(Pointwise(FloatNear(1e-2), losses)));
}

TEST(Engine, RepeatedExampleHasEqualLosses) {
  TinyModel model;
  const Ids example = Example(9, 0);
  const Pack pack = PackOf({example, example, example});
  const Floats first = model.Losses(pack, 0, 8);
  EXPECT_THAT(model.Losses(pack, 8, 8), Pointwise(FloatNear(1e-5), first));
  EXPECT_THAT(model.Losses(pack, 16, 8), Pointwise(FloatNear(1e-5), first));
}

TEST(Engine, AnyHomesGiveTheSameGradients) {
  const Pack pack = PackOf({Example(7, 0), Example(3, 1)});
  const Floats expected = TinyModel().Gradients(pack);
  ASSERT_GT(std::ranges::max(expected), 0);
  for (uint32_t seed = 1; seed <= 100; ++seed) {
    ASSERT_EQ(TinyModel(seed).Gradients(pack), expected) << seed;
  }
}

TEST(Stash, ShortRowLeavesOutTheRestOfEachMatrix) {
  std::vector<std::byte> device(100);
  std::vector<std::byte> host(100);
  const auto matrix = [&](int first, int64_t cols) {
    return Tensor::Matrix(device.data() + first, DType::kBF16, 5, cols);
  };
  const Stash stash{Tensor::Vector(device.data(), DType::kByte, 100),
                    Tensor::Vector(host.data(), DType::kByte, 100),
                    {matrix(0, 2), matrix(30, 4)}};
  const auto used = [&](int64_t tokens) {
    std::vector<std::pair<int64_t, int64_t>> stretches;
    for (const Stash& part : stash.Used(tokens)) {
      EXPECT_EQ(part.host.data - host.data(), part.device.data - device.data());
      stretches.emplace_back(part.device.data - device.data(), part.device.bytes());
    }
    return stretches;
  };
  using ::testing::ElementsAre;
  using ::testing::Pair;
  EXPECT_THAT(used(5), ElementsAre(Pair(0, 100)));
  EXPECT_THAT(used(2), ElementsAre(Pair(0, 8), Pair(20, 26), Pair(70, 30)));
}

TEST(Master, SplitRoundsAndJoinRestoresEveryBit) {
  for (uint64_t bits = 0; bits >> 32 == 0; bits += 65'521) {
    const auto value = std::bit_cast<float>(static_cast<uint32_t>(bits));
    ASSERT_EQ(std::bit_cast<uint32_t>(Join(Split(value))), bits);
  }
  EXPECT_EQ(Split(0.999F).weight, 0x3F80);  // 1.0, where truncating gives 0.996.
}

TEST(Master, Bf16SwallowsNoUpdate) {
  const auto ops = MakeOps(*MakeCpuDevice(64), {}, false, {});
  SplitMaster weight = Split(1);
  float gradient = 0.5;
  float first = 0;
  float second = 0;
  double squared_norm = 0.25;
  const auto one = [](auto& value, DType dtype) { return Tensor::Vector(&value, dtype, 1); };
  for (int step = 1; step <= 1000; ++step) {
    // A checkpoint holds the fp32 master.
    if (step == 501) weight = Split(Join(weight));
    ops->AdamW({one(weight.weight, DType::kBF16), one(weight.remainder, DType::kI16),
                one(gradient, DType::kF32), one(first, DType::kF32), one(second, DType::kF32)},
               {.learning_rate = 1e-5, .beta1 = 0.9, .beta2 = 0.95, .epsilon = 1e-8, .step = step},
               one(squared_norm, DType::kF64));
  }
  EXPECT_NEAR(Join(weight), 0.99, 1e-4);
  EXPECT_NEAR(Join({weight.weight, 0}), 0.99, 0.002);
}

}  // namespace
}  // namespace temper::engine
