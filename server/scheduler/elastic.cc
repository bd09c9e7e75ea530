#include "server/scheduler/elastic.h"

#include <algorithm>

namespace temper::scheduler {
namespace {

// Larger counts must divide a step evenly, as odd ones spread badly over hosts.
constexpr int kLargestOddCount = 8;
// The new devices may be taken back at any time, so the gain has to be well above the cost.
constexpr double kGainPerCost = 2;
// An attempt runs for this many restarts' time before it grows, which bounds what resizing wastes.
constexpr double kRunPerCost = 3;

int Passes(int micro_batches, int ranks) { return (std::max(micro_batches, 1) - 1) / ranks + 1; }

}  // namespace

std::vector<int> FewerRanks(const Elasticity& job) {
  std::vector<int> counts;
  if (job.min_ranks == 0) return counts;
  const int batches = job.micro_batches_per_step;
  for (int ranks = job.min_ranks; ranks < job.ranks; ranks += job.shard_group) {
    if (counts.empty() || (Passes(batches, ranks) < Passes(batches, counts.back()) &&
                           (ranks <= kLargestOddCount || batches % ranks == 0))) {
      counts.push_back(ranks);
    }
  }
  std::ranges::reverse(counts);
  return counts;
}

int WorthwhileRanks(const Job& job, const Pace& pace) {
  if (pace.seconds_run < kRunPerCost * pace.restart_seconds) return 0;
  auto pays = [&](int ranks) {
    const double time = static_cast<double>(Passes(pace.micro_batches_per_step, ranks)) /
                        Passes(pace.micro_batches_per_step, pace.ranks);
    return pace.seconds_left * (1 - time) > kGainPerCost * pace.restart_seconds;
  };
  const auto least = std::find_if(job.fewer_ranks.rbegin(), job.fewer_ranks.rend(), pays);
  if (least != job.fewer_ranks.rend()) return *least;
  return pays(job.ranks) ? job.ranks : 0;
}

}  // namespace temper::scheduler
