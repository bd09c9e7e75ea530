#include "engine/state/device_placement.h"

namespace temper::engine {

Tensor DevicePlacement::Weights() const {
  return site_.unit.fp8_copy.empty() ? site_.unit.shard.weights : site_.unit.fp8_copy;
}

void DevicePlacement::AddSquares(double scale, Tensor total) {
  site_.streams.Compute({{Gradients()}, {}}, [&] {
    for (auto stretch = trained_.begin(); stretch != trained_.end();) {
      const int64_t first = stretch->first;
      int64_t end = first;
      for (; stretch != trained_.end() && stretch->first == end; ++stretch) end += stretch->size;
      site_.ops.AddSquares(Gradients().Cols(first, end - first), scale, total);
    }
  });
}

void DevicePlacement::Update(const AdamStep& step, Tensor squared_norm) {
  for (const Stretch& stretch : trained_) {
    AdamStep own = step;
    own.first = first_ + stretch.first;
    if (!stretch.decays) own.weight_decay = 0;
    UpdateStretch(stretch.first, stretch.size, own, squared_norm);
  }
}

void DevicePlacement::UpdateStretch(int64_t first, int64_t size, AdamStep step,
                                    Tensor squared_norm) {
  const AdamState state = Slice(site_.unit.shard, first, size);
  site_.streams.Compute({{state.gradients}, {state.weights}},
                        [&] { site_.ops.AdamW(state, step, squared_norm); });
}

std::unique_ptr<Placement> PlaceOnDevice(const PlacementSite& site, int64_t first,
                                         std::vector<Stretch> trained) {
  return std::make_unique<DevicePlacement>(site, first, std::move(trained));
}

}  // namespace temper::engine
