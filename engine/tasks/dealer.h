// How a batch reaches the engine, and how its examples' sums come back.
#ifndef TEMPER_ENGINE_TASKS_DEALER_H_
#define TEMPER_ENGINE_TASKS_DEALER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "engine/job/batches.h"
#include "engine/job/rows.h"
#include "engine/job/scores.h"
#include "engine/step/engine.h"

namespace temper::engine {

// The most packs that a rank scores between two waits for the device.
inline constexpr int kScoredAtOnce = 8;

// `packs`, so many at a time.
std::vector<Batch> CutIntoBatches(const Dataset& data, const Packs& packs, int64_t each);
// The packs in which a dataset is evaluated.
std::vector<Batch> EvaluationBatches(const Dataset& data, int64_t pack_tokens, int ranks);

// By ascending example, so that nothing made of them depends on the ranks.
struct BatchSums {
  std::vector<int32_t> examples;
  std::vector<SequenceSums> sequences;

  std::span<const SequenceSums> Of(size_t index) const {
    const size_t each = sequences.size() / examples.size();
    return std::span(sequences).subspan(index * each, each);
  }
};

// One batch, as one of the ranks that share it sees it. The references must outlive this.
class Deal {
 public:
  struct Table {
    const Engine& engine;
    bool gpu;
    int rank;
    int ranks;
  };
  // `scores` may be null.
  Deal(const Table& table, const Dataset& data, const Batch& batch, const Scores* scores);

  // This must outlive the result.
  StepWork Work() const;
  // This rank's, in the order in which the engine takes them.
  std::vector<int32_t> OwnExamples() const;
  // The share of this rank's padded rows that holds tokens.
  double Fill() const;
  BatchSums Collect(const StepResult& result) const;

 private:
  const Dataset& data_;
  const Batch& batch_;
  const Scores* const scores_;
  const Dataset::RowShape shape_;
  const DealtRows dealt_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_DEALER_H_
