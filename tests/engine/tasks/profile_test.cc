#include "engine/tasks/profile.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace temper::engine {
namespace {

using ::testing::DoubleNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

// Kernels of 40, 20 and 10 ms, the second of them queued while recomputing and the third
// started early, and a collective.
constexpr char kTrace[] = R"trace({"traceEvents": [
  {"ph": "M", "name": "process_name"},
  {"ph": "X", "cat": "user_annotation", "name": "recompute", "ts": 100, "dur": 50},
  {"ph": "X", "cat": "cuda_runtime", "name": "launch", "ts": 10, "dur": 5, "args": {"correlation": 1}},
  {"ph": "X", "cat": "cuda_driver", "name": "launch", "ts": 110, "dur": 5, "args": {"correlation": 2}},
  {"ph": "X", "cat": "cuda_runtime", "name": "launch", "ts": 160, "dur": 5, "args": {"correlation": 3}},
  {"ph": "X", "cat": "kernel", "name": "nvjet_a", "ts": 20, "dur": 40000, "args": {"correlation": 1}},
  {"ph": "X", "cat": "kernel", "name": "nvjet_a", "ts": 40020, "dur": 20000, "args": {"correlation": 2}},
  {"ph": "X", "cat": "kernel", "name": "void temper::kernels::(anonymous namespace)::Norm<1>(int)",
   "ts": 55020, "dur": 15000, "args": {"correlation": 3}},
  {"ph": "X", "cat": "kernel", "name": "ncclDevKernel", "ts": 0, "dur": 5000, "args": {"stream": 1}}
]})trace";

ProfileFacts Facts() {
  return {.seconds = 0.075, .tokens_per_micro_batch = 8192, .peak_gemm_seconds = 0.003};
}

TEST(Profile, DividesTheStepIntoItsParts) {
  ProfileFacts facts = Facts();
  facts.seconds = 0.1;
  facts.fill = 0.9;
  facts.waits = {0, 0.002, 0.003, 0.001, 0, 0.005};
  const Profile profile = AnalyseTrace(kTrace, facts);
  std::vector<double> milliseconds;
  milliseconds.reserve(profile.parts.size());
  for (const Profile::Entry& part : profile.parts) milliseconds.push_back(1e3 * part.seconds);
  EXPECT_THAT(milliseconds, Pointwise(DoubleNear(1e-6), {36, 9, 18, 7, 19, 2, 4, 5}));
  EXPECT_EQ(profile.largest_loss, "host");
  EXPECT_EQ(profile.gpu_kernels[0].calls, 2);
  EXPECT_EQ(profile.gpu_kernels[1].name, "Norm<1>");
}

TEST(Profile, NamesTheSettingToChange) {
  ProfileFacts facts = Facts();
  EXPECT_THAT(AnalyseTrace(kTrace, facts).advice, HasSubstr("raise resources.ranks"));
  facts.recomputes_all = true;
  EXPECT_THAT(AnalyseTrace(kTrace, facts).advice, HasSubstr("training.recompute: auto"));
  facts.tokens_per_micro_batch = 128;
  EXPECT_THAT(AnalyseTrace(kTrace, facts).advice, HasSubstr("too small"));
  facts.fill = 0.3;
  EXPECT_THAT(AnalyseTrace(kTrace, facts).advice, HasSubstr("Only 30% of the slots"));
}

TEST(Profile, RanksOfLikeSpeedHaveNoLaggard) {
  ProfileFacts facts = Facts();
  facts.rank_seconds = {1, 1.05, 0.98};
  EXPECT_EQ(AnalyseTrace(kTrace, facts).lagging_rank, std::nullopt);
  facts.rank_seconds[2] = 1.3;
  EXPECT_EQ(AnalyseTrace(kTrace, facts).lagging_rank, 2);
}

}  // namespace
}  // namespace temper::engine
