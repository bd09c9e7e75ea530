#include "engine/job/rows.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace temper::engine {
namespace {

TEST(Rows, HoldEachExampleOfAStepOnceWhateverTheirLength) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 200; ++round) {
    std::vector<int32_t> lengths(1 + random() % 60);
    for (int32_t& length : lengths) length = 1 + static_cast<int32_t>(random() % 40);
    const Packs packs = PackEpoch(lengths, 100, round, 0);
    const auto ranks = static_cast<int>(1 + random() % 5);
    for (const int64_t row_tokens : {40, 64, 100, 200, 400}) {
      std::vector<int32_t> dealt;
      int most = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const Packs rows = DealRows(packs, lengths, 100, row_tokens, rank, ranks).rows;
        most = std::max(most, static_cast<int>(rows.size()));
        for (const auto& row : rows) {
          int64_t tokens = 0;
          for (const int32_t example : row) tokens += lengths[example];
          ASSERT_TRUE(tokens > 0 && tokens <= row_tokens);
          dealt.insert(dealt.end(), row.begin(), row.end());
        }
      }
      std::vector<int32_t> all(lengths.size());
      std::iota(all.begin(), all.end(), 0);
      std::ranges::sort(dealt);
      ASSERT_EQ(dealt, all);
      ASSERT_EQ(DealRows(packs, lengths, 100, row_tokens, ranks - 1, ranks).passes, most);
    }
  }
}

}  // namespace

}  // namespace temper::engine
