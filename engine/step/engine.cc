#include "engine/step/engine.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <stdexcept>
#include <thread>
#include <utility>

#include "engine/core/progress.h"
#include "engine/device/trace.h"
#include "engine/ops/forms.h"
#include "kernels/seeded_normal.h"

namespace temper::engine {
namespace {

constexpr std::array kActionNames = {"embed",          "forward", "head",      "backward",
                                     "embed_backward", "gather",  "transpose", "fetch_gradients",
                                     "reduce",         "stash",   "stash",     "restore"};

Topology AsRank(Topology topology, int rank) {
  topology.rank = rank;
  return topology;
}

OpsShape WithRows(OpsShape shape, const RowSettings& rows) {
  shape.max_tokens = rows.tokens;
  return shape;
}

ReplicatedUnits Replicated(const ModelLayout& layout, const StateMemory& memory,
                           Tensor AdamState::* part) {
  return {memory.units[layout.small_unit].shard.*part,
          memory.units[layout.narrow_unit].shard.*part};
}

}  // namespace

Engine::Memory::Memory(const Parts& parts, const std::vector<UnitShape>& shapes,
                       const Topology& topology) {
  const Plan& plan = parts.plan;
  Device& device = parts.device;
  const auto on_device = [&](int64_t bytes) { return blocks.emplace_back(device.Allocate(bytes)); };
  const auto on_host = [&](Pool pool) {
    return blocks.emplace_back(device.AllocateOnHost(plan.host_pools[pool]));
  };
  Arenas own;
  Arenas host;
  for (const Pool pool : {kWeights, kOptimizer, kWeightBuffers, kGradientBuffers}) {
    own[pool] = Arena(on_device(plan.pools[pool]));
  }
  for (const Pool pool : {kWeights, kGradients, kOptimizer}) {
    host[pool] = Arena(on_host(pool));
  }
  // [staging | kept activations ... gradients], where the last two may overlap.
  const Tensor shared = on_device(plan.pools[kActivations] + plan.pools[kGradients]);
  const int64_t staging = plan.pools[kActivations] - plan.gradients_start;
  own[kGradients] = Arena(shared.Cols(plan.pools[kActivations], plan.pools[kGradients]));
  state.emplace(shapes, topology, plan.state, own, host);

  const Tensor workspace = on_device(plan.pools[kWorkspace] - plan.rows.ops.library);
  Arena front(workspace);
  step.emplace(plan.rows, parts.layout.tally_count, plan.sequences, front);
  activations.emplace(
      parts.config, parts.layout, plan.rows, plan.homes,
      ActivationMemory{.kept = shared.Cols(staging, shared.cols - staging),
                       .staging = shared.Cols(0, staging),
                       .host = on_host(kActivations),
                       .workspace = workspace.Cols(front.bytes(), workspace.cols - front.bytes())});
}

Engine::Engine(const Parts& parts, int rank, const EngineOptions& options)
    : parts_(parts),
      topology_(AsRank(parts.plan.topology, rank)),
      options_(options),
      shapes_(UnitShapesOf(parts.config, parts.layout, parts.plan.rows.dtype)),
      memory_(parts, shapes_, topology_),
      ops_(MakeOps(parts.device, WithRows(parts.config.shape, parts.plan.rows),
                   options.deterministic, memory_.step->ops_scratch)),
      streams_(parts.device, {.alone = parts.communicator == nullptr && !parts.plan.UsesHostLink(),
                              .delay_microseconds = options.delay_microseconds,
                              .delay_seed = static_cast<uint32_t>(rank + 1)}),
      state_(shapes_, parts.plan.state, *memory_.state, topology_, streams_, *ops_,
             parts.communicator),
      decoder_(parts.config, parts.layout, parts.plan.rows, *memory_.activations, *ops_,
               Replicated(parts.layout, *memory_.state, &AdamState::weights),
               Replicated(parts.layout, *memory_.state, &AdamState::gradients)) {}

void Engine::FreeMemory() {
  device().Synchronize();
  for (const Tensor& block : memory_.blocks) device().Free(block);
}

AdamState Engine::StateOf(const Piece& piece) const {
  return Slice(memory_.state->units[piece.unit].shard, piece.offset, piece.size);
}

Access Engine::AccessOf(const Action& action, bool writes_gradients) const {
  const Placement& placement = state_.placement(action.unit);
  const Activations& activations = *memory_.activations;
  Access access;
  if (action.kind != Action::kEmbedBackward) access.reads.push_back(placement.Weights());
  if (writes_gradients) access.writes.push_back(placement.Gradients());
  if (action.kind == Action::kForward || action.kind == Action::kBackward) {
    access.reads.push_back(activations.stashed_inputs[action.unit].device);
    access.writes.push_back(activations.stashed_stages[action.unit].device);
  }
  // These write the next layer's input.
  const int next = action.kind == Action::kEmbed ? 0 : action.unit + 1;
  if (action.kind <= Action::kForward && next < parts_.config.layer_count()) {
    access.writes.push_back(activations.stashed_inputs[next].device);
  }
  return access;
}

void Engine::Compute(const Action& action, const Run& run) {
  const Placement& placement = state_.placement(action.unit);
  const bool joins_head = action.kind == Action::kEmbedBackward && parts_.config.tied;
  const UnitTensors unit{state_.Weights(action.unit, action.transposed), placement.Gradients(),
                         joins_head ? Write::kAdd : placement.WriteOf(run.PassOf(action))};
  const bool writes_gradients =
      run.backward() && action.kind >= Action::kHead && !unit.gradients.empty();
  streams_.Compute(AccessOf(action, writes_gradients), [&] {
    // A rank without a row joins every collective with zeros.
    if (writes_gradients && unit.write == Write::kOverwrite &&
        (!run.pack || action.kind == Action::kEmbedBackward)) {
      device().Zero(unit.gradients);
    }
    if (!run.pack) return;
    switch (action.kind) {
      case Action::kEmbed:
        return decoder_.Embed(*run.pack, run.dropout_seed, unit);
      case Action::kForward:
        return decoder_.Forward(action.unit, unit);
      case Action::kHead:
        return RunHead(unit, run);
      case Action::kBackward:
        return decoder_.Backward(action.unit, unit);
      default:
        return decoder_.EmbedBackward(unit);
    }
  });
  if (run.pack) NoteProgress();
}

void Engine::RunHead(const UnitTensors& unit, const Run& run) {
  const StepWork& work = run.work;
  const int64_t targets = std::ssize(run.pack->target_ids);
  const Tensor sums = Totals(FirstSum(), 2 * work.sequences)
                          .Reshaped(work.sequences, 2)
                          .Rows(work.first_sequence + run.sequences_done, run.pack->examples());
  decoder_.RunHead(unit, run.backward(), [&](Head& head, Tensor states) {
    const HeadRow row{*ops_, head, targets, states, memory_.step->losses, memory_.step->hits, sums};
    if (run.backward()) return parts_.objective.Train(row, work.counts);
    engine::Score(row, work.top.ids.empty() ? TopIds() : work.top.Rows(run.targets_done, targets));
  });
}

void Engine::Move(const Action& action, const Run& run) {
  Placement& placement = state_.placement(action.unit);
  if (action.kind == Action::kFetch) return placement.Fetch(action.again);
  if (action.kind == Action::kTranspose) return state_.Transpose(action.unit, action.transposed);
  if (action.kind == Action::kFetchGradients) return placement.FetchGradients(run.PassOf(action));
  if (action.kind == Action::kReduce) return placement.Reduce(run.PassOf(action));
  if (!run.pack) return;
  const auto move = [&](const std::vector<Stash>& stashes) {
    for (const Stash& part : stashes[action.unit].Used(std::ssize(run.pack->ids))) {
      action.kind == Action::kRestore ? streams_.Upload(part.host, part.device)
                                      : streams_.Download(part.device, part.host);
    }
  };
  if (action.kind != Action::kStashStages) move(memory_.activations->stashed_inputs);
  if (action.kind != Action::kStashInput) move(memory_.activations->stashed_stages);
}

bool Engine::Transposable(int unit) const {
  const UnitMemory& memory = memory_.state->units[unit];
  if (memory.fp8_copy.empty() || !memory.second_copy.empty()) return false;
  const std::vector<Stage>& stages = layout().layers[unit].stages();
  for (size_t s = 0; s < stages.size(); ++s) {
    if (stages[s].cost.gemm_flops > 0 && plan().homes[unit][s] == Home::kRecomputed) return false;
  }
  return true;
}

void Engine::RunPasses(Run run) {
  if (run.work.sequences > parts_.plan.sequences) {
    throw std::logic_error("a step has more sequences than were planned for");
  }
  streams_.waits().Resume();
  // After an update, a unit's gather waits only for that unit's part of it.
  if (!std::exchange(updating_, false)) streams_.Fork();
  device().Zero(TotalsOf(run.work));
  decoder_.BeginStep(
      {run.work.counts.tokens,
       run.backward() ? Totals(StepBuffers::kFirstTally, layout().tally_count) : Tensor()});
  ScheduleShape shape{parts_.config.layer_count(), parts_.config.tied, run.work.passes,
                      run.backward()};
  for (size_t u = 0; u < shapes_.size(); ++u) {
    const UnitMemory& unit = memory_.state->units[u];
    shape.units.push_back({unit.weight_buffer, unit.gradient_buffer, !shapes_[u].trained.empty(),
                           Transposable(static_cast<int>(u))});
  }
  for (const Action& action : ScheduleStep(shape)) {
    if (action.kind != Action::kFetch || shapes_[action.unit].quantised) state_.Quantise();
    if (action.kind == Action::kEmbed) {
      const TraceScope scope("read_pack");
      streams_.waits().During(kOnData, [&] {
        std::this_thread::sleep_for(std::chrono::microseconds(options_.data_delay_microseconds));
        run.pack = run.work.pack(action.pass);
      });
    }
    const TraceScope scope(kActionNames[action.kind]);
    action.computes() ? Compute(action, run) : Move(action, run);
    if (action.kind != Action::kHead || !run.pack) continue;
    run.sequences_done += run.pack->examples();
    run.targets_done += std::ssize(run.pack->target_ids);
  }
  streams_.Join();
}

StepResult Engine::ReadTotals(const StepWork& work, bool tallied) {
  std::vector<double> totals(TotalsOf(work).cols);
  device().CopyOut(TotalsOf(work), totals.data());
  streams_.waits().IdleOn(kOnHost);
  if (parts_.communicator != nullptr) parts_.communicator->Check();
  std::vector<std::array<double, 2>> sums;
  for (size_t at = FirstSum(); at < totals.size(); at += 2) {
    sums.push_back({totals[at], totals[at + 1]});
  }
  const auto tallies = std::span(totals).subspan(StepBuffers::kFirstTally, layout().tally_count);
  return {.sums = std::move(sums),
          .named = tallied ? layout().Summarise(tallies) : std::map<std::string, double>(),
          .grad_norm = std::sqrt(totals[StepBuffers::kSquaredNorm]),
          .votes = {totals[StepBuffers::kStopVotes] > 0, totals[StepBuffers::kSaveVotes] > 0,
                    totals[StepBuffers::kTraceVotes] > 0}};
}

StepResult Engine::Train(const StepWork& work, const AdamStep& adam) {
  const Tensor squared_norm = Totals(StepBuffers::kSquaredNorm);
  state_.ZeroReplicatedGradients();
  RunPasses({work, kernels::SeededBits(~adam.seed, adam.step)});
  state_.SumReplicatedGradients();
  state_.AddSquares(squared_norm);
  const auto [stop, save, trace] = work.votes();
  const std::array<double, 3> votes = {stop ? 1.0 : 0.0, save ? 1.0 : 0.0, trace ? 1.0 : 0.0};
  device().CopyIn(votes.data(), Totals(StepBuffers::kStopVotes, votes.size()));
  state_.SumOverRanks(TotalsOf(work));
  StepResult result = ReadTotals(work, /*tallied=*/true);
  streams_.waits().Resume();
  state_.Update(adam, squared_norm, layout().embedding_unit);
  streams_.waits().IdleAfterWork(kOnHost);
  updating_ = true;
  // Such an update takes long and has waits of its own, which belong to this step.
  if (std::ranges::any_of(plan().state.offloaded, &Offloaded::any)) AwaitUpdate();
  return result;
}

void Engine::AwaitUpdate() {
  if (!std::exchange(updating_, false)) return;
  streams_.waits().Resume();
  device().Synchronize();
  streams_.waits().IdleOn(kOnHost);
}

StepResult Engine::Score(const StepWork& work) {
  RunPasses({work});
  state_.SumOverRanks(TotalsOf(work));
  return ReadTotals(work, /*tallied=*/false);
}

}  // namespace temper::engine
