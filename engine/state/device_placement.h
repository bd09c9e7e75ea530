#ifndef TEMPER_ENGINE_STATE_DEVICE_PLACEMENT_H_
#define TEMPER_ENGINE_STATE_DEVICE_PLACEMENT_H_

#include <utility>
#include <vector>

#include "engine/state/placement.h"

namespace temper::engine {

// A shard that the model uses where it lies.
class DevicePlacement : public Placement {
 public:
  DevicePlacement(const PlacementSite& site, int64_t first, std::vector<Stretch> trained)
      : site_(site), first_(first), trained_(std::move(trained)) {}

  Tensor Weights() const override;
  Tensor Gradients() const override { return site_.unit.shard.gradients; }
  void Fetch(bool /*again*/) override {}
  void FetchGradients(Pass /*pass*/) override {}
  Write WriteOf(Pass pass) const override { return pass.first ? Write::kOverwrite : Write::kAdd; }
  void Reduce(Pass /*pass*/) override {}
  void AddSquares(double scale, Tensor total) override;
  void Update(const AdamStep& step, Tensor squared_norm) override;

 protected:
  const PlacementSite& site() const { return site_; }
  // Updates the shard's elements `first` to `first + size`. `step.first` is that of the first.
  virtual void UpdateStretch(int64_t first, int64_t size, AdamStep step, Tensor squared_norm);

 private:
  const PlacementSite site_;
  const int64_t first_;
  const std::vector<Stretch> trained_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STATE_DEVICE_PLACEMENT_H_
