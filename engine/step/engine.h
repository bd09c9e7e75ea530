// One rank's model, state and optimiser. It knows nothing of files or of the job around it.
#ifndef TEMPER_ENGINE_STEP_ENGINE_H_
#define TEMPER_ENGINE_STEP_ENGINE_H_

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/model/decoder.h"
#include "engine/objective/objective.h"
#include "engine/state/model_state.h"
#include "engine/step/fitter.h"
#include "engine/step/plan.h"
#include "engine/step/schedule.h"
#include "engine/step/units.h"

namespace temper::engine {

struct EngineOptions {
  bool deterministic = false;
  // As in StreamOptions.
  std::array<int, kStreamCount> delay_microseconds{};
  // A stall before each pack, to test what is reported of slow input.
  int data_delay_microseconds = 0;
};

// What any one rank can make all do at a step's end.
struct Votes {
  bool stop = false;
  bool save = false;
  bool trace = false;
};

// This rank's share of a step. Every rank has the same `passes`, `counts` and `sequences`.
struct StepWork {
  int passes = 0;
  // The row for a pass, if this rank has one.
  std::function<std::optional<Pack>(int pass)> pack;
  StepCounts counts;
  // Over all ranks. This rank's are those from `first_sequence` on, row after row.
  int64_t sequences = 0;
  int64_t first_sequence = 0;
  TopIds top;  // Optional, for scoring. It takes this rank's targets, row after row.
  // This rank's, asked for as late in the step as can be.
  std::function<Votes()> votes = [] { return Votes(); };
};

// The same on every rank.
struct StepResult {
  std::vector<std::array<double, 2>> sums;  // Each sequence's losses, and its hits.
  std::map<std::string, double> named;      // The model's own metrics.
  double grad_norm = 0;
  Votes votes;
};

class Engine {
 public:
  struct Parts {
    const ModelConfig& config;
    const ModelLayout& layout;
    const Objective& objective;
    const Plan& plan;
    Device& device;
    Communicator* communicator;  // Null for one rank.
  };
  // Allocates every pool. The references must outlive this.
  Engine(const Parts& parts, int rank, const EngineOptions& options);

  // Both wait for the device once, for the result. The update may still run when Train returns, so
  // that the next step is queued behind it. Await it before changing the state in any other way.
  StepResult Train(const StepWork& work, const AdamStep& adam);
  StepResult Score(const StepWork& work);
  void AwaitUpdate();
  // Nothing else may be called afterwards. The destructor frees nothing, since that would wait for
  // a device that may have hung.
  void FreeMemory();

  const ModelConfig& config() const { return parts_.config; }
  const Objective& objective() const { return parts_.objective; }
  const ModelLayout& layout() const { return parts_.layout; }
  const Plan& plan() const { return parts_.plan; }
  const Topology& topology() const { return topology_; }
  Device& device() const { return parts_.device; }
  Ops& ops() { return *ops_; }
  Streams& streams() { return streams_; }
  // The state of one piece of this rank's shards, on the device or on the host.
  AdamState StateOf(const Piece& piece) const;
  // A unit that is held only in FP8 is not filled through StateOf, but as ModelState says.
  bool HoldsOnlyFp8(int unit) const { return shapes_[unit].only_fp8(); }
  void LoadQuantised(int unit, const ModelState::ShardReader& read) {
    state_.LoadQuantised(unit, read);
  }

 private:
  struct Memory {
    Memory(const Parts& parts, const std::vector<UnitShape>& shapes, const Topology& topology);

    std::vector<Tensor> blocks;
    std::optional<StateMemory> state;
    std::optional<StepBuffers> step;
    std::optional<Activations> activations;
  };
  // What stays the same for a step's passes.
  struct Run {
    const StepWork& work;
    std::optional<uint64_t> dropout_seed;  // Only a step that trains has one.
    std::optional<Pack> pack;
    int64_t sequences_done = 0;
    int64_t targets_done = 0;

    bool backward() const { return dropout_seed.has_value(); }
    Pass PassOf(const Action& action) const {
      return {action.pass == 0, action.pass == work.passes - 1};
    }
  };

  // As in ScheduleShape::Unit.
  bool Transposable(int unit) const;
  void RunPasses(Run run);
  Access AccessOf(const Action& action, bool writes_gradients) const;
  void Compute(const Action& action, const Run& run);
  void RunHead(const UnitTensors& unit, const Run& run);
  void Move(const Action& action, const Run& run);
  StepResult ReadTotals(const StepWork& work, bool tallied);
  Tensor Totals(int64_t first, int64_t count = 1) const {
    return memory_.step->totals.Cols(first, count);
  }
  int64_t FirstSum() const { return StepBuffers::kFirstTally + layout().tally_count; }
  // Those that the step uses.
  Tensor TotalsOf(const StepWork& work) const { return Totals(0, FirstSum() + 2 * work.sequences); }

  const Parts parts_;
  const Topology topology_;
  const EngineOptions options_;
  const std::vector<UnitShape> shapes_;
  const Memory memory_;
  const std::unique_ptr<Ops> ops_;
  Streams streams_;
  ModelState state_;
  Decoder decoder_;
  bool updating_ = false;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STEP_ENGINE_H_
