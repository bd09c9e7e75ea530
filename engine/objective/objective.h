// What is minimised.
#ifndef TEMPER_ENGINE_OBJECTIVE_OBJECTIVE_H_
#define TEMPER_ENGINE_OBJECTIVE_OBJECTIVE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "engine/ops/head.h"
#include "engine/ops/ops.h"

namespace temper::engine {

// What is known of a step before it runs, over all ranks.
struct StepCounts {
  int64_t targets = 0;
};

struct StepMetrics {
  double loss = 0;
  // These reach metrics.jsonl, the API and Prometheus under their names.
  std::map<std::string, double> named;
};

// Adds up some sums over a step's rows and ranks, and then makes its metrics of them.
class Objective {
 public:
  virtual ~Objective() = default;

  virtual int sum_count() const = 0;
  virtual int64_t ScratchBytes(int64_t rows) const = 0;

  struct Row {
    Ops& ops;  // With the row's pack set.
    Head& head;
    // One row a target, and then zeros. With `backward`, they are replaced by their gradient.
    Tensor states;
    bool backward;
    Tensor scratch;
    Tensor sums;  // fp64, added to.
  };
  virtual void Run(const Row& row, const StepCounts& counts) const = 0;
  virtual StepMetrics Summarise(std::span<const double> sums, const StepCounts& counts) const = 0;
};

// Supervised fine-tuning.
std::unique_ptr<Objective> MakeSupervisedObjective();

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_OBJECTIVE_OBJECTIVE_H_
