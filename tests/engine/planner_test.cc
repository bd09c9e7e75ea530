#include "engine/step/planner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "engine/core/error.h"
#include "engine/core/units.h"
#include "engine/model/lora.h"
#include "engine/ops/cuda/cuda_ops.h"
#include "engine/tasks/job_plan.h"
#include "tests/engine/configs.h"

namespace temper::engine {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int64_t kH100 = 79 * kGiB;

MemoryRequest Request27b(int ranks, int64_t limit) {
  MemoryRequest request{
      .config = ParseModelConfig(kQwen27b),
      .dtype = DType::kBF16,
      .gpu = true,
      .ops_memory = [](const OpsShape& shape) { return CudaOpsMemory(shape, false); },
      .ranks = ranks,
      .limit = limit};
  request.config.shape.max_tokens = 8192;
  return request;
}

int LayersRecomputing(const MemoryPlan& plan, Stage stage) {
  int count = 0;
  for (const Stages stages : plan.activations.recomputed) count += stages[stage] ? 1 : 0;
  return count;
}

TEST(Planner, StateTakesSixteenBytesAParameterOverTheRanks) {
  const PoolBytes pools = PlanMemory(Request27b(32, 0)).pools;
  const double state = 26.896e9 * 16 / 32;
  EXPECT_NEAR(pools[kWeights] + pools[kGradients] + pools[kOptimizer], state, 0.005 * state);
}

TEST(Planner, OneRankHasNoBuffers) {
  const PoolBytes pools = PlanMemory(Request27b(1, 0)).pools;
  EXPECT_EQ(pools[kWeightBuffers] + pools[kGradientBuffers], 0);
}

TEST(Planner, RecomputesOnlyWhatDoesNotFitCheapestFirst) {
  const MemoryPlan roomy = PlanMemory(Request27b(32, 0));
  for (const Stages stages : PlanMemory(Request27b(32, roomy.Total())).activations.recomputed) {
    EXPECT_TRUE(stages.none());
  }
  const MemoryPlan tight = PlanMemory(Request27b(32, roomy.Total() - 2 * kGiB));
  EXPECT_GT(LayersRecomputing(tight, kMixerNorm), 0);
  for (const Stage dear : {kProjected, kMixed, kMiddle, kGateUp}) {
    EXPECT_EQ(LayersRecomputing(tight, dear), 0);
  }
}

TEST(Planner, FillsTheDeviceWithoutPassingIt) {
  for (const int ranks : {8, 16, 32, 256}) {
    const MemoryPlan plan = PlanMemory(Request27b(ranks, kH100));
    EXPECT_LE(plan.Total(), kH100);
    EXPECT_GT(plan.Total(), kH100 - 100 * kMiB);
  }
}

TEST(Planner, MinimumIsTheLowestLimitThatFits) {
  const int64_t least = MinimumMemory(Request27b(16, 0));
  EXPECT_EQ(PlanMemory(Request27b(16, least)).Total(), least);
  EXPECT_THAT([&] { PlanMemory(Request27b(16, least - 1)); },
              ThrowsMessage<JobError>(HasSubstr("resources.ranks: 17")));
}

TEST(Planner, ShardsWithinHostsUnlessThatCostsProducts) {
  MemoryRequest request = Request27b(32, kH100);
  request.ranks_per_host = 8;
  EXPECT_EQ(PlanMemory(request).group, 32);
  request.limit = 180 * kGiB;
  EXPECT_EQ(PlanMemory(request).group, 8);
  request.group = 5;
  EXPECT_THAT([&] { PlanMemory(request); }, ThrowsMessage<JobError>(HasSubstr("does not divide")));
}

TEST(Planner, ReplicatesAFrozenModelThatFits) {
  MemoryRequest request = Request27b(8, kH100);
  request.config.lora = ResolveLora(request.config, 16, 32, {});
  const MemoryPlan plan = PlanMemory(request);
  EXPECT_EQ(plan.group, 1);
  // Each adapter has 16 times its layer's inputs and outputs: 116.7 million numbers in all.
  const double adapters = 16.0 * (64 * 3 * 22528 + 48 * (15360 + 11264 + 2 * 5168 + 11264) +
                                  16 * (17408 + 2 * 6144 + 11264));
  EXPECT_NEAR(plan.pools[kGradients], 4 * adapters, 1024);
  EXPECT_NEAR(BytesSentPerStep(request.config, DType::kBF16, {0, 8, 1}, 4),
              4 * adapters * 2 * 7 / 8, 1024);
  request.limit = 40 * kGiB;
  EXPECT_EQ(PlanMemory(request).group, 8);
}

TEST(Planner, CountsTheBytesOfTwoGathersAndAReduceScatter) {
  // All but two layers are gathered twice in bf16, the two tables once, and all reduced in fp32.
  const double tables = 2 * 248320.0 * 5120;
  const double layers = 26.896e9 - tables;
  const double expected = (layers * (2 + 2 * 62.0 / 64 + 4) + tables * (2 + 4)) * 31 / 32;
  EXPECT_NEAR(BytesSentPerStep(ParseModelConfig(kQwen27b), DType::kBF16, {0, 32, 32}, 1), expected,
              0.002 * expected);
}

TEST(Disk, HoldsOneCheckpointMoreThanItKeeps) {
  EXPECT_EQ(DiskNeeded(100, 10, /*existing=*/0, /*saves=*/1, /*keep=*/2), 110);
  EXPECT_EQ(DiskNeeded(100, 10, /*existing=*/0, /*saves=*/9, /*keep=*/2), 300);
  EXPECT_EQ(DiskNeeded(100, 10, /*existing=*/2, /*saves=*/9, /*keep=*/2), 100);
  EXPECT_EQ(DiskNeeded(100, 10, /*existing=*/2, /*saves=*/0, /*keep=*/2), 10);
}

}  // namespace
}  // namespace temper::engine
