// One rank's model, state and optimiser. It knows nothing of files or of the job around it.
#ifndef TEMPER_ENGINE_STEP_ENGINE_H_
#define TEMPER_ENGINE_STEP_ENGINE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <random>

#include "engine/comm/communicator.h"
#include "engine/device/device.h"
#include "engine/device/waits.h"
#include "engine/model/decoder.h"
#include "engine/step/planner.h"

namespace temper::engine {

struct EngineOptions {
  bool deterministic = false;
  // The longest random stall before each piece of a stream's work, to test the schedule's waits.
  int compute_delay_microseconds = 0;
  int communication_delay_microseconds = 0;
  // A stall before each pack, to test what is reported of slow input.
  int data_delay_microseconds = 0;
};

// What any one rank can make all do at a step's end.
struct Votes {
  bool stop = false;
  bool save = false;
  bool trace = false;
};

// This rank's share of a step. Every rank has the same `rounds` and `targets`.
struct StepWork {
  int rounds = 0;
  // The pack for a round, if this rank has one.
  std::function<std::optional<Pack>(int round)> pack;
  int64_t targets = 0;  // Over all ranks.
  // This rank's, asked for as late in the step as can be.
  std::function<Votes()> votes = [] { return Votes(); };
};

// The same on every rank.
struct StepResult {
  double loss = 0;
  double grad_norm = 0;
  Votes votes;
};

class Engine {
 public:
  // Allocates every pool. `communicator` is null for one rank. References must outlive this.
  Engine(const ModelConfig& config, const ParameterLayout& layout, const MemoryPlan& plan,
         const Topology& topology, const EngineOptions& options, Device& device,
         Communicator* communicator);

  // Both wait for the device once, at the end.
  StepResult Train(const StepWork& work, const AdamStep& adam);
  double Evaluate(const StepWork& work);

  // Times a gather as large as a layer's, and returns the bytes received a second.
  double MeasureGather();

  const ParameterLayout& layout() const { return layout_; }
  const Topology& topology() const { return topology_; }
  Device& device() { return device_; }
  Ops& ops() { return *ops_; }
  WaitClock& waits() { return waits_; }
  // The state of one piece of this rank's shards.
  AdamState StateOf(const Piece& piece) const;

 private:
  void QuantiseWeights();
  void RunPasses(const StepWork& work, bool backward);
  void Follow(const Action& action, const Action& before);
  std::optional<Pack> NextPack(const StepWork& work, int round);
  void Compute(const Action& action, const Pack* pack, float scale, bool backward);
  void Communicate(const Action& action, bool last_round);
  void SumOverRanks(Tensor values);
  void Update(const AdamStep& adam);
  StepResult ReadTotals(const StepWork& work);

  // The whole unit, where the action finds or leaves it.
  Tensor Weights(const Action& action) const;
  Operand LayerWeights(const Action& action) const;
  // This rank's part of a unit's weights, in the form that the model computes with.
  Tensor ShardOfWeights(int unit) const;
  Tensor Gradients(const Action& action) const;
  Tensor Totals(Total first, int count = 1) const { return memory_.totals.Cols(first, count); }

  const ModelConfig& config_;
  const ParameterLayout& layout_;
  const Topology topology_;
  const EngineOptions options_;
  Device& device_;
  Communicator* const communicator_;
  const RankMemory memory_;
  const std::unique_ptr<Ops> ops_;
  Decoder decoder_;
  WaitClock waits_;
  bool quantised_ = false;  // Since the weights last changed.
  std::minstd_rand delays_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STEP_ENGINE_H_
