// A shard of which some parts live in pinned host memory. They pass through windows on the device,
// which does all the arithmetic, so their home changes no bit.
#include <algorithm>
#include <array>

#include "engine/state/device_placement.h"

namespace temper::engine {
namespace {

class HostPlacement final : public DevicePlacement {
 public:
  HostPlacement(const PlacementSite& site, int64_t first, std::vector<Stretch> trained,
                Offloaded offloaded)
      : DevicePlacement(site, first, std::move(trained)), offloaded_(offloaded) {}

  Tensor Weights() const override {
    return offloaded_.weights ? site().unit.weight_window : DevicePlacement::Weights();
  }
  Tensor Gradients() const override {
    return offloaded_.gradients ? site().unit.gradient_window : DevicePlacement::Gradients();
  }

  void Fetch(bool /*again*/) override {
    if (offloaded_.weights) site().streams.Upload(site().unit.shard.weights, Weights());
  }
  void FetchGradients(Pass pass) override {
    if (offloaded_.gradients && !pass.first) {
      site().streams.Upload(site().unit.shard.gradients, Gradients());
    }
  }
  void Reduce(Pass /*pass*/) override {
    if (offloaded_.gradients) site().streams.Download(Gradients(), site().unit.shard.gradients);
  }

  void AddSquares(double scale, Tensor total) override {
    FetchGradients({.first = false});
    DevicePlacement::AddSquares(scale, total);
  }

 private:
  struct Part {
    Tensor AdamState::* member;
    bool on_host;
  };

  void UpdateStretch(int64_t first, int64_t size, AdamStep step, Tensor squared_norm) override {
    const std::vector<AdamState>& windows = site().all.update_windows;
    const std::array parts = {Part{&AdamState::weights, offloaded_.weights},
                              Part{&AdamState::remainders, offloaded_.optimizer},
                              Part{&AdamState::gradients, offloaded_.gradients},
                              Part{&AdamState::first_moments, offloaded_.optimizer},
                              Part{&AdamState::second_moments, offloaded_.optimizer}};
    int64_t most = size;
    for (const auto& [member, on_host] : parts) {
      if (on_host && !(site().unit.shard.*member).empty()) {
        most = std::min(most, (windows.front().*member).cols);
      }
    }
    for (int64_t at = 0; at < size; at += most, step.first += most) {
      const int64_t count = std::min(most, size - at);
      const AdamState home = Slice(site().unit.shard, first + at, count);
      const AdamState window = Slice(windows[site().all.updates++ % windows.size()], 0, count);
      AdamState state = home;
      Access access;
      for (const auto& [member, on_host] : parts) {
        if (!on_host || (home.*member).empty()) continue;
        access.writes.push_back(state.*member = window.*member);
        site().streams.Upload(home.*member, state.*member);
      }
      site().streams.Compute(access, [&] { site().ops.AdamW(state, step, squared_norm); });
      for (const auto& [member, on_host] : parts) {
        if (!on_host || (home.*member).empty() || member == &AdamState::gradients) continue;
        site().streams.Download(state.*member, home.*member);
      }
    }
  }

  const Offloaded offloaded_;
};

}  // namespace

std::unique_ptr<Placement> PlaceOnHost(const PlacementSite& site, int64_t first,
                                       std::vector<Stretch> trained, Offloaded offloaded) {
  return std::make_unique<HostPlacement>(site, first, std::move(trained), offloaded);
}

}  // namespace temper::engine
