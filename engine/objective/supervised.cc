// The mean cross-entropy of a step's targets.
#include <algorithm>

#include "engine/objective/objective.h"

namespace temper::engine {
namespace {

class Supervised final : public Objective {
 public:
  int sum_count() const override { return 1; }
  int64_t ScratchBytes(int64_t rows) const override { return rows * SizeOf(DType::kF32); }

  void Run(const Row& row, const StepCounts& counts) const override {
    const float scale = 1.0F / static_cast<float>(counts.targets);
    const Tensor all_losses = Tensor::Vector(row.scratch.data, DType::kF32, row.states.rows);
    for (int64_t first = 0; first < row.states.rows; first += row.head.chunk_rows()) {
      const int64_t count = std::min(row.head.chunk_rows(), row.states.rows - first);
      const Tensor x = row.states.Rows(first, count);
      const Tensor losses = all_losses.Cols(first, count);
      if (const auto plain = row.backward ? row.head.AsPlain(count) : std::nullopt) {
        row.ops.HeadLoss(x, plain->weight, first, scale, plain->logits, losses, plain->write,
                         plain->d_weight);
        continue;
      }
      const Tensor logits = row.head.Forward(x, first);
      row.ops.CrossEntropy(logits, first, scale, losses);
      if (row.backward) row.head.Backward(logits, x, first);
    }
    row.ops.AddSum(all_losses, row.sums);
  }

  StepMetrics Summarise(std::span<const double> sums, const StepCounts& counts) const override {
    return {sums[0] / static_cast<double>(counts.targets)};
  }
};

}  // namespace

std::unique_ptr<Objective> MakeSupervisedObjective() { return std::make_unique<Supervised>(); }

}  // namespace temper::engine
