// Predicts a plan's time from the model's declared arithmetic and the hardware's rates.
#ifndef TEMPER_ENGINE_STEP_FORECAST_H_
#define TEMPER_ENGINE_STEP_FORECAST_H_

#include <vector>

#include "engine/model/layout.h"
#include "engine/state/placement.h"
#include "engine/step/plan.h"

namespace temper::engine {

// For rows of one length. The references must outlive this.
class Forecaster {
 public:
  Forecaster(const PlanRequest& request, const ModelLayout& layout,
             const std::vector<UnitShape>& shapes, int64_t row_tokens);

  int passes() const { return passes_; }
  // The share of a row's room that it uses, and so of its stashed bytes that move.
  double row_fill() const { return row_fill_; }
  // In one pass.
  double StageSeconds(int layer, int stage) const { return stages_[layer][stage]; }
  double ForwardSeconds(int layer) const { return forward_[layer]; }
  // What moving so many bytes to the host and back costs the GEMMs that run meanwhile.
  double StashSeconds(int64_t bytes) const;

  // Does not read the plan's pools.
  Forecast Predict(const Plan& plan) const;

 private:
  struct Phase;

  double Seconds(const Cost& cost, double gemm_rate, double gemms, double others) const;
  void AddUnit(const Plan& plan, int unit, Pass pass, Phase& forward, Phase& backward,
               Phase& exposed) const;

  const PlanRequest& request_;
  const std::vector<UnitShape>& shapes_;
  int passes_;
  double tokens_;  // In a pass.
  double row_fill_;
  std::vector<std::vector<double>> stages_;
  std::vector<double> forward_;
  double backward_ = 0;      // With the head, and without recomputation.
  double further_tile_ = 0;  // What each tile of a row after the first adds.
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STEP_FORECAST_H_
