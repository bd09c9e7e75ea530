#include "engine/job/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace temper::engine {
namespace {

constexpr int kCapacity = 8192;

// As bench/workload.py draws them.
std::vector<int32_t> ChatLengths(int count) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  std::lognormal_distribution<double> length(std::log(1259) - 0.45 * 0.45 / 2, 0.45);
  std::vector<int32_t> lengths(count);
  for (int32_t& n : lengths) n = std::min(static_cast<int>(length(random)), kCapacity);
  return lengths;
}

TEST(Packing, EveryExampleIsInOnePackThatHoldsIt) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const int64_t capacity = 1 + random() % 300;
    std::vector<int32_t> lengths(seed == 0 ? 20'000 : 1 + random() % 200);
    for (int32_t& n : lengths) n = static_cast<int32_t>(1 + random() % capacity);
    std::vector<int> uses(lengths.size());
    for (const auto& pack : PackEpoch(lengths, capacity, seed, 0)) {
      int64_t tokens = 0;
      for (const int32_t example : pack) {
        tokens += lengths[example];
        ++uses[example];
      }
      ASSERT_TRUE(tokens > 0 && tokens <= capacity) << seed;
    }
    ASSERT_EQ(uses, std::vector<int>(lengths.size(), 1)) << seed;
  }
}

TEST(Packing, FillsRowsOfChats) {
  const std::vector<int32_t> lengths = ChatLengths(30'000);
  const double tokens = std::reduce(lengths.begin(), lengths.end(), 0.0);
  EXPECT_GE(tokens / kCapacity / PackEpoch(lengths, kCapacity, 0, 0).size(), 0.99);
}

TEST(Packing, OrderIsSeededAndFreshEachEpoch) {
  const std::vector<int32_t> lengths = ChatLengths(500);
  const Packs packs = PackEpoch(lengths, kCapacity, 7, 0);
  EXPECT_EQ(PackEpoch(lengths, kCapacity, 7, 0), packs);
  EXPECT_NE(PackEpoch(lengths, kCapacity, 7, 1), packs);
  EXPECT_NE(PackEpoch(lengths, kCapacity, 8, 0), packs);
}

TEST(Packing, LengthDoesNotDriftEvenIfTheFileIsSorted) {
  std::vector<int32_t> lengths = ChatLengths(100'000);
  std::ranges::sort(lengths);
  const double mean = std::reduce(lengths.begin(), lengths.end(), 0.0) / lengths.size();
  const Packs packs = PackEpoch(lengths, kCapacity, 0, 0);
  for (size_t tenth = 0; tenth < 10; ++tenth) {
    double tokens = 0;
    double examples = 0;
    for (size_t p = packs.size() * tenth / 10; p < packs.size() * (tenth + 1) / 10; ++p) {
      for (const int32_t example : packs[p]) tokens += lengths[example];
      examples += static_cast<double>(packs[p].size());
    }
    EXPECT_NEAR(tokens / examples, mean, 0.05 * mean) << tenth;
  }
}

TEST(Packing, PaddingCostsTheLongestExampleOfEachBatch) {
  // In batches of 12 slots: {2, 6}, {3, 4, 1}, {7}.
  EXPECT_EQ(PaddedSlots(std::vector<int32_t>{2, 6, 3, 4, 1, 7}, 12), 36);
}

}  // namespace
}  // namespace temper::engine
