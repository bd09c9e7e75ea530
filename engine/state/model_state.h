#ifndef TEMPER_ENGINE_STATE_MODEL_STATE_H_
#define TEMPER_ENGINE_STATE_MODEL_STATE_H_

#include <functional>
#include <memory>
#include <vector>

#include "engine/state/placement.h"

namespace temper::engine {

// One rank's share of every FSDP unit. All methods but Quantise and Transpose are for use outside
// Streams' Fork and Join.
class ModelState {
 public:
  // `communicator` is null for one rank. The references must outlive this.
  ModelState(const std::vector<UnitShape>& shapes, const StateSettings& settings,
             const StateMemory& memory, const Topology& topology, Streams& streams, Ops& ops,
             Communicator* communicator);

  Placement& placement(int unit) const { return *placements_[unit]; }
  // The whole unit once it is fetched, in the form that the model computes with. With
  // `transposed`, its matrices were fetched as their transposes.
  Operand Weights(int unit, bool transposed) const;

  // Writes the weights of a shard from `first` on. They are zeros before.
  using ShardReader = std::function<void(int64_t first, Tensor weights)>;
  // Fills a unit that is held only in FP8. Reads it twice, first for its scale. All ranks must
  // call.
  void LoadQuantised(int unit, const ShardReader& read);
  // Brings the FP8 copies up to date with the weights.
  void Quantise();
  // Replaces a sharded unit's FP8 copy by this rank's shard of the transposes of the matrices that
  // were fetched. Once all ranks have, a fetch brings those. Quantise undoes it after an update.
  void Transpose(int unit, bool transposed);
  // The replicated units' gradients are added to by all of a step's passes, and summed over all
  // ranks once.
  void ZeroReplicatedGradients();
  void SumReplicatedGradients();
  // Adds this rank's part of the squared norm of all gradients to `total`.
  void AddSquares(Tensor total);
  // Begins with the unit that the next step needs first.
  void Update(const AdamStep& step, Tensor squared_norm, int first_unit);

  // Sums in place over all ranks.
  void SumOverRanks(Tensor values);

 private:
  const std::vector<UnitShape>& shapes_;
  const StateMemory& memory_;
  const Topology& topology_;
  Streams& streams_;
  Ops& ops_;
  Communicator* const communicator_;
  std::vector<std::unique_ptr<Placement>> placements_;
  std::vector<Tensor> replicated_gradients_;
  bool quantised_ = false;  // Since the weights last changed.
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STATE_MODEL_STATE_H_
