#include "engine/state/model_state.h"

#include <algorithm>
#include <utility>

#include "engine/device/trace.h"
#include "kernels/seeded_normal.h"

namespace temper::engine {
namespace {

std::vector<Stretch> StretchesIn(const Shard& shard, const std::vector<Stretch>& all) {
  std::vector<Stretch> own;
  for (const Stretch& stretch : all) {
    const int64_t first = std::max(stretch.first, shard.first);
    const int64_t end = std::min(stretch.first + stretch.size, shard.first + shard.size);
    if (first < end) own.push_back({first - shard.first, end - first, stretch.decays});
  }
  return own;
}

}  // namespace

ModelState::ModelState(const std::vector<UnitShape>& shapes, const StateSettings& settings,
                       const StateMemory& memory, const Topology& topology, Streams& streams,
                       Ops& ops, Communicator* communicator)
    : shapes_(shapes),
      memory_(memory),
      topology_(topology),
      streams_(streams),
      ops_(ops),
      communicator_(communicator) {
  for (size_t u = 0; u < shapes.size(); ++u) {
    const PlacementSite site{memory.units[u], memory, topology, streams, ops, communicator};
    const Shard shard = shapes[u].ShardIn(topology);
    std::vector<Stretch> trained = StretchesIn(shard, shapes[u].trained);
    std::unique_ptr<Placement> placement =
        settings.offloaded[u].any()
            ? PlaceOnHost(site, shard.first, std::move(trained), settings.offloaded[u])
            : PlaceOnDevice(site, shard.first, std::move(trained));
    if (shapes[u].role == UnitShape::kReplicated) {
      if (!shapes[u].trained.empty()) replicated_gradients_.push_back(placement->Gradients());
    } else {
      if (topology.replicas() > 1) placement = Replicate(site, std::move(placement));
      if (topology.sharded()) {
        placement = ShardOverGroup(site, std::move(placement), settings.reduces_once);
      }
    }
    placements_.push_back(std::move(placement));
  }
}

Operand ModelState::Weights(int unit, bool transposed) const {
  const Tensor weights = placements_[unit]->Weights();
  if (!shapes_[unit].quantised) return weights;
  const Tensor scale = memory_.units[unit].scale;
  return transposed ? Operand({}, {}, weights, scale) : Operand({}, weights, {}, scale);
}

void ModelState::LoadQuantised(int unit, const ShardReader& read) {
  const UnitMemory& memory = memory_.units[unit];
  const Tensor fp8 = memory.shard.weights;
  const Tensor largest = memory_.largest_weights.Cols(0, 1);
  const auto for_each = [&](const auto& call) {
    for (int64_t at = 0; at < fp8.cols; at += memory_.loading_window.cols) {
      const int64_t size = std::min(memory_.loading_window.cols, fp8.cols - at);
      const Tensor window = memory_.loading_window.Cols(0, size);
      streams_.device().Zero(window);
      read(at, window);
      call(window, fp8.Cols(at, size));
    }
  };
  streams_.device().Zero(largest);
  for_each([&](Tensor window, Tensor /*to*/) { ops_.RaiseLargest(window, largest); });
  if (topology_.sharded()) communicator_->Maximise(largest);
  for_each(
      [&](Tensor window, Tensor to) { ops_.QuantiseWeights(window, largest, to, memory.scale); });
}

// A layer's matrices share one scale, so that a shard needs no more than that wherever it is cut.
void ModelState::Quantise() {
  const Tensor largest = memory_.largest_weights;
  if (std::exchange(quantised_, true) || std::ranges::none_of(shapes_, &UnitShape::has_fp8_copy)) {
    return;
  }
  const TraceScope scope("quantise_weights");
  const auto for_each = [&](const auto& call) {
    int index = 0;
    for (const UnitMemory& unit : memory_.units) {
      if (!unit.fp8_copy.empty()) call(unit, largest.Cols(index++, 1));
    }
  };
  streams_.device().Zero(largest);
  for_each([&](const UnitMemory& unit, Tensor own) { ops_.RaiseLargest(unit.shard.weights, own); });
  if (topology_.sharded()) {
    streams_.Join();  // Collectives run one at a time.
    streams_.waits().During(kOnReduce, [&] { communicator_->Maximise(largest); });
  }
  for_each([&](const UnitMemory& unit, Tensor own) {
    streams_.Compute({{}, {unit.fp8_copy}}, [&] {
      ops_.QuantiseWeights(unit.shard.weights, own, unit.fp8_copy, unit.scale);
    });
  });
}

void ModelState::Transpose(int unit, bool transposed) {
  const UnitMemory& memory = memory_.units[unit];
  const Shard shard = shapes_[unit].ShardIn(topology_);
  streams_.Compute({{memory.whole_weights}, {memory.fp8_copy}}, [&] {
    for (auto [start, rows, cols] : shapes_[unit].matrices) {
      if (transposed) std::swap(rows, cols);
      const Tensor matrix = memory.whole_weights.Cols(start, rows * cols).Reshaped(rows, cols);
      for (const Stretch& own : StretchesIn(shard, {{start, rows * cols}})) {
        ops_.TransposeWeights({{}, matrix, {}, memory.scale}, shard.first + own.first - start,
                              memory.fp8_copy.Cols(own.first, own.size));
      }
    }
  });
}

void ModelState::ZeroReplicatedGradients() {
  for (const Tensor& gradients : replicated_gradients_) streams_.device().Zero(gradients);
}

void ModelState::SumReplicatedGradients() {
  for (const Tensor& gradients : replicated_gradients_) SumOverRanks(gradients);
}

void ModelState::SumOverRanks(Tensor values) {
  if (communicator_ == nullptr) return;
  streams_.waits().During(kOnReduce,
                          [&] { communicator_->AllReduce(Peers::kAll, values, Stream::kCompute); });
}

void ModelState::AddSquares(Tensor total) {
  streams_.Fork();
  for (size_t u = 0; u < shapes_.size(); ++u) {
    if (shapes_[u].trained.empty()) continue;
    const bool replicated = shapes_[u].role == UnitShape::kReplicated;
    placements_[u]->AddSquares(replicated ? 1.0 / topology_.ranks : 1, total);
  }
  streams_.Join();
}

void ModelState::Update(const AdamStep& step, Tensor squared_norm, int first_unit) {
  const TraceScope scope("update");
  quantised_ = false;
  streams_.Fork();
  for (size_t i = 0; i < shapes_.size(); ++i) {
    const size_t u = (first_unit + i) % shapes_.size();
    AdamStep own = step;
    own.seed = kernels::SeededBits(step.seed, u);
    placements_[u]->Update(own, squared_norm);
  }
  streams_.Join();
}

}  // namespace temper::engine
