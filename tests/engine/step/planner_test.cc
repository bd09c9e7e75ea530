#include "engine/step/planner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "engine/core/error.h"
#include "engine/core/units.h"
#include "engine/families/families.h"
#include "engine/model/lora.h"
#include "engine/ops/forms.h"
#include "engine/tasks/plan.h"
#include "tests/engine/configs.h"

namespace temper::engine {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int64_t kH100 = 79 * kGiB;

PlanRequest Request27b(int ranks, int64_t limit, Policy offload = Policy::kNever) {
  PlanRequest request{
      .config = ParseModelConfig(kQwen27b),
      .dtype = DType::kBF16,
      .offload = offload,
      .keeps_order = false,
      .fixed = {.keeps_gathered = false, .copies_within_hosts = false},
      .gpu = true,
      .ops_memory = [](const OpsShape& shape) { return GpuOpsMemory(shape, false, false); },
      .ranks = ranks,
      .per_host = ranks,
      .limit = limit};
  request.config.shape.max_tokens = 8192;
  return request;
}

PlanRequest WithLora(PlanRequest request) {
  request.config.lora = ResolveLora(request.config, 16, 32, {});
  return request;
}

int Layers(const Plan& plan, Home home, const std::string& stage) {
  static const ModelLayout layout(ParseModelConfig(kQwen27b));
  int count = 0;
  for (size_t n = 0; n < plan.homes.size(); ++n) {
    const std::vector<Stage>& stages = layout.layers[n].stages();
    const auto index =
        static_cast<int>(std::ranges::find(stages, stage, &Stage::name) - stages.begin());
    count += plan.homes[n][index] == home ? 1 : 0;
  }
  return count;
}

double Sent(const Plan& plan) {
  return plan.forecast.link_bytes[kWithinHost] + plan.forecast.link_bytes[kBetweenHosts];
}

TEST(Planner, StateTakesSixteenBytesAParameterOverTheRanks) {
  const PoolBytes pools = MakePlan(Request27b(32, 0)).pools;
  const double state = 26.896e9 * 16 / 32;
  EXPECT_NEAR(pools[kWeights] + pools[kGradients] + pools[kOptimizer], state, 0.005 * state);
}

TEST(Planner, OneRankHasNoBuffers) {
  const PoolBytes pools = MakePlan(Request27b(1, 0)).pools;
  EXPECT_EQ(pools[kWeightBuffers] + pools[kGradientBuffers], 0);
}

TEST(Planner, RecomputesOnlyWhatDoesNotFitCheapestFirst) {
  const Plan roomy = MakePlan(Request27b(32, 0));
  EXPECT_EQ(MakePlan(Request27b(32, Total(roomy.pools))).forecast.recomputing_seconds, 0);
  const Plan tight = MakePlan(Request27b(32, Total(roomy.pools) - 6 * kGiB));
  EXPECT_GT(Layers(tight, Home::kRecomputed, "mixer_norm") +
                Layers(tight, Home::kRecomputed, "convolution_or_rotary"),
            0);
  for (const char* dear : {"mixer_projection", "mixer", "output_projection", "mlp_projection"}) {
    EXPECT_EQ(Layers(tight, Home::kRecomputed, dear), 0) << dear;
  }
}

TEST(Planner, FillsTheDeviceWithoutPassingIt) {
  for (const int ranks : {8, 16, 32, 256}) {
    const Plan plan = MakePlan(Request27b(ranks, kH100));
    EXPECT_LE(Total(plan.pools), kH100);
    EXPECT_GT(Total(plan.pools), kH100 - 100 * kMiB);
  }
}

TEST(Planner, LeavesRoomForNcclOnThirtyTwoGpus) {
  EXPECT_GE(MakePlan(Request27b(32, kH100)).pools[kRuntime], 2.75 * kGiB);
}

TEST(Planner, MinimumIsTheLowestLimitThatFits) {
  const int64_t least = NeedsOf(Request27b(16, 0)).least;
  EXPECT_EQ(Total(MakePlan(Request27b(16, least)).pools), least);
  EXPECT_THAT(
      [&] { MakePlan(Request27b(16, least - 1)); },
      ThrowsMessage<JobError>(AllOf(HasSubstr("resources.ranks: 17"), HasSubstr("offload: auto"))));
}

TEST(Planner, ShardsWithinHostsUnlessThatIsSlower) {
  PlanRequest request = Request27b(32, kH100);
  request.per_host = 8;
  EXPECT_EQ(MakePlan(request).topology.group, 32);
  request.limit = 180 * kGiB;
  request.rates.between_hosts_bytes = 50e9;  // One 400 Gb/s adapter a host.
  request.micro_batches = 8;
  EXPECT_EQ(MakePlan(request).topology.group, 8);
  request.fixed.group = 5;
  EXPECT_THAT([&] { MakePlan(request); }, ThrowsMessage<JobError>(HasSubstr("does not divide")));
}

TEST(Planner, ReplicatesAFrozenModelThatFitsBesideItsActivations) {
  PlanRequest request = WithLora(Request27b(8, 180 * kGiB));
  request.micro_batches = 4;
  const Plan plan = MakePlan(request);
  EXPECT_EQ(plan.topology.group, 1);
  // Each adapter has 16 times its layer's inputs and outputs: 116.7 million numbers in all.
  const double adapters = 16.0 * (64 * 3 * 22528 + 48 * (15360 + 11264 + 2 * 5168 + 11264) +
                                  16 * (17408 + 2 * 6144 + 11264));
  EXPECT_NEAR(plan.pools[kGradients], 4 * adapters, 1024);
  EXPECT_NEAR(Sent(plan), 4 * adapters * 2 * 7 / 8, 1024);
  request.limit = 40 * kGiB;
  EXPECT_EQ(MakePlan(request).topology.group, 8);
}

TEST(Planner, CountsTheBytesOfTwoGathersAndAReduceScatter) {
  // All but two layers are gathered twice in bf16, the two tables once, and all reduced in fp32.
  const double tables = 2 * 248320.0 * 5120;
  const double layers = 26.896e9 - tables;
  const double expected = (layers * (2 + 2 * 62.0 / 64 + 4) + tables * (2 + 4)) * 31 / 32;
  PlanRequest request = Request27b(32, 0);
  EXPECT_NEAR(Sent(MakePlan(request)), expected, 0.002 * expected);
  request.bf16_reductions = true;
  EXPECT_NEAR(Sent(MakePlan(request)), expected - 2 * 26.896e9 * 31 / 32, 0.002 * expected);
}

TEST(Planner, JoinsRowsOnASlowNetworkUnlessTheOrderOfSumsIsKept) {
  PlanRequest request = Request27b(32, kH100);
  request.per_host = 8;
  request.micro_batches = 4;
  request.rates.between_hosts_bytes = 10e9;
  request.fixed.group = 32;
  EXPECT_EQ(MakePlan(request).rows.tokens, 4 * 8192);
  request.keeps_order = true;
  EXPECT_EQ(MakePlan(request).rows.tokens, 8192);
}

TEST(Planner, KeepsWeightsGatheredOrCopiedWhereThatSavesASlowNetworksTime) {
  PlanRequest request = Request27b(32, 400 * kGiB);
  request.per_host = 8;
  request.rates.between_hosts_bytes = 10e9;
  request.fixed = {.group = 32};
  const StateSettings roomy = MakePlan(request).state;
  EXPECT_TRUE(roomy.keeps_gathered || roomy.copies_within_hosts);
  request.limit = 50 * kGiB;
  const StateSettings tight = MakePlan(request).state;
  EXPECT_TRUE(!tight.keeps_gathered && tight.copies_within_hosts);
}

TEST(Planner, GradientsShareMemoryWithTheActivationsOfASinglePass) {
  const auto kept = [](int micro_batches) {
    PlanRequest request = Request27b(8, kH100);
    request.micro_batches = micro_batches;
    request.fixed.row_tokens = 8192;
    return Layers(MakePlan(request), Home::kDevice, "mlp_projection") * 0.53 +
           Layers(MakePlan(request), Home::kDevice, "mixer_projection") * 0.25;
  };
  // The layers' shards are 11.3 GiB.
  EXPECT_NEAR(kept(1) - kept(2), 11, 3);
}

TEST(Planner, UsesTheHostOnlyAsFarAsItHasRoom) {
  PlanRequest request = Request27b(1, 24 * kGiB, Policy::kAuto);
  const MemoryNeeds needs = NeedsOf(request);
  EXPECT_GT(needs.least_on_host + request.limit, 26.896e9 * 16);
  request.host_limit = needs.least_on_host;
  const Plan plan = MakePlan(request);
  EXPECT_LE(Total(plan.pools), request.limit);
  EXPECT_LE(Total(plan.host_pools), request.host_limit);
  EXPECT_EQ(plan.host_pools[kCheckpoint], 0);
  request.host_limit = 300 * kGiB;
  EXPECT_THAT([&] { MakePlan(request); },
              ThrowsMessage<JobError>(AllOf(HasSubstr("beside 300.0 GiB of host memory"),
                                            HasSubstr("GiB of host memory a rank"))));
}

TEST(Planner, MemoryDoesNotGrowWithLengthTimesTheMlpsWidth) {
  const auto least = [](const char* members) {
    PlanRequest request = Request27b(1, 0, Policy::kAuto);
    request.config = ParseModelConfig(With(kQwen27b, members));
    request.config.shape.max_tokens = request.mean_length = 131072;
    return NeedsOf(WithLora(request)).least;
  };
  // One matrix of that length and the added width would be 4.25 GiB.
  EXPECT_LT(least(R"("intermediate_size": 34816)") - least(R"("intermediate_size": 17408)"),
            2 * kGiB);
}

TEST(Disk, HoldsOneCheckpointMoreThanItKeeps) {
  EXPECT_EQ(DiskNeeded(100, 10, /*existing=*/0, /*saves=*/1, /*keep=*/2), 110);
  EXPECT_EQ(DiskNeeded(100, 10, /*existing=*/0, /*saves=*/9, /*keep=*/2), 300);
  EXPECT_EQ(DiskNeeded(100, 10, /*existing=*/2, /*saves=*/9, /*keep=*/2), 100);
  EXPECT_EQ(DiskNeeded(100, 10, /*existing=*/2, /*saves=*/0, /*keep=*/2), 10);
}

}  // namespace

}  // namespace temper::engine
