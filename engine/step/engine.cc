#include "engine/step/engine.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <thread>

#include "engine/core/progress.h"
#include "engine/device/trace.h"

namespace temper::engine {
namespace {

constexpr std::array kActionNames = {"begin",          "embed", "forward", "head",  "backward",
                                     "embed_backward", "end",   "gather",  "reduce"};

Wait WaitFor(const Action& collective) {
  return collective.kind == Action::kGather ? kOnGather : kOnReduce;
}

RankMemory Allocate(const ModelConfig& config, const ParameterLayout& layout,
                    const MemoryPlan& plan, const Topology& topology, Device& device) {
  PoolBytes bytes = plan.pools;
  bytes[kWorkspace] -= plan.activations.ops.library;
  Arenas arenas;
  for (int pool = 0; pool < kRuntime; ++pool) arenas[pool] = Arena(device.Allocate(bytes[pool]));
  return {config, layout, topology, plan.activations, arenas};
}

}  // namespace

Engine::Engine(const ModelConfig& config, const ParameterLayout& layout, const MemoryPlan& plan,
               const Topology& topology, const EngineOptions& options, Device& device,
               Communicator* communicator)
    : config_(config),
      layout_(layout),
      topology_(topology),
      options_(options),
      device_(device),
      communicator_(communicator),
      memory_(Allocate(config, layout, plan, topology, device)),
      ops_(device.MakeOps(config.shape, options.deterministic, memory_.ops_scratch)),
      decoder_(
          config, layout, plan.activations, memory_.activations, *ops_,
          {memory_.shards[layout.small_unit].weights, memory_.shards[layout.matrix_unit].weights},
          {memory_.small_gradients, memory_.shards[layout.matrix_unit].gradients}),
      waits_(device),
      delays_(topology.rank + 1) {}

AdamState Engine::StateOf(const Piece& piece) const {
  return Slice(memory_.shards[piece.unit], piece.offset, piece.size);
}

Tensor Engine::ShardOfWeights(int unit) const {
  return unit < std::ssize(memory_.quantised) ? memory_.quantised[unit].fp8
                                              : memory_.shards[unit].weights;
}

Operand Engine::LayerWeights(const Action& action) const {
  if (!config_.shape.fp8) return Weights(action);
  return {{}, Weights(action), {}, memory_.quantised[action.unit].scale};
}

Tensor Engine::Weights(const Action& action) const {
  const Tensor shard = ShardOfWeights(action.unit);
  if (!topology_.sharded()) return shard;
  return memory_.weight_buffers[action.buffer].Cols(0, shard.cols * topology_.group);
}

Tensor Engine::Gradients(const Action& action) const {
  const Tensor shard = memory_.shards[action.unit].gradients;
  if (!topology_.sharded() || layout_.frozen()) return shard;
  return memory_.gradient_buffers[action.buffer].Cols(0, shard.cols * topology_.group);
}

void Engine::Compute(const Action& action, const Pack* pack, float scale, bool backward) {
  // A buffer starts each micro-batch anew; unsharded gradients start each step anew.
  const bool fresh = (topology_.sharded() || action.round == 0) &&
                     !(action.kind == Action::kEmbedBackward && config_.tied);
  const Write write = fresh ? Write::kOverwrite : Write::kAdd;
  if (pack == nullptr) {
    // A rank without a pack joins every collective with zeros.
    if (backward && fresh && action.kind >= Action::kHead && !layout_.frozen()) {
      device_.Zero(Gradients(action));
    }
    return;
  }
  if (action.kind == Action::kBackward) {
    const TraceScope scope(kRecomputeScope);
    decoder_.Recompute(action.unit, LayerWeights(action));
  }
  const TraceScope scope(kActionNames[action.kind]);
  switch (action.kind) {
    case Action::kEmbed:
      decoder_.Embed(*pack, Weights(action));
      break;
    case Action::kForward:
      decoder_.Forward(action.unit, LayerWeights(action));
      break;
    case Action::kHead:
      ops_->AddSum(decoder_.Head(Weights(action), scale, backward, write, Gradients(action)),
                   Totals(kLossSum));
      break;
    case Action::kBackward:
      decoder_.Backward(action.unit, LayerWeights(action), write, Gradients(action));
      break;
    default:
      if (fresh) device_.Zero(Gradients(action));
      decoder_.EmbedBackward(Gradients(action));
  }
  NoteProgress();
}

void Engine::Communicate(const Action& action, bool last_round) {
  const TraceScope scope(kActionNames[action.kind]);
  const AdamState& shard = memory_.shards[action.unit];
  if (action.kind == Action::kGather) {
    if (topology_.sharded())
      communicator_->Gather(Peers::kGroup, ShardOfWeights(action.unit), Weights(action));
    return;
  }
  if (topology_.sharded()) {
    communicator_->ReduceScatter(
        Gradients(action), action.round == 0 ? Write::kOverwrite : Write::kAdd, shard.gradients);
  }
  if (last_round && topology_.replicas() > 1) {
    communicator_->AllReduce(Peers::kReplicas, shard.gradients, Stream::kCommunication);
  }
}

void Engine::Follow(const Action& action, const Action& before) {
  if (action.communicates()) return device_.Wait(Stream::kCommunication, action.after);
  waits_.During(WaitFor(before), [&] { device_.Wait(Stream::kCompute, action.after); });
}

std::optional<Pack> Engine::NextPack(const StepWork& work, int round) {
  const TraceScope scope("read_pack");
  std::optional<Pack> pack;
  waits_.During(kOnData, [&] {
    std::this_thread::sleep_for(std::chrono::microseconds(options_.data_delay_microseconds));
    pack = work.pack(round);
  });
  return pack;
}

// A layer's matrices share one scale, so that a shard needs no more than that wherever it is cut.
void Engine::QuantiseWeights() {
  const TraceScope scope("quantise_weights");
  const Tensor largest = memory_.largest_weights;
  device_.Zero(largest);
  for (int n = 0; n < config_.layer_count(); ++n) {
    ops_->RaiseLargest(memory_.shards[n].weights, largest.Cols(n, 1));
  }
  if (topology_.sharded()) waits_.During(kOnReduce, [&] { communicator_->Maximise(largest); });
  for (int n = 0; n < config_.layer_count(); ++n) {
    const Operand& out = memory_.quantised[n];
    ops_->QuantiseWeights(memory_.shards[n].weights, largest.Cols(n, 1), out.fp8, out.scale);
  }
  quantised_ = true;
}

void Engine::RunPasses(const StepWork& work, bool backward) {
  waits_.IdleOn(std::nullopt);
  if (config_.shape.fp8 && !quantised_) QuantiseWeights();
  device_.Zero(memory_.totals);
  const float scale = 1.0F / static_cast<float>(work.targets);
  const std::vector<Action> actions =
      ScheduleStep({config_.layer_count(), config_.tied, work.rounds, backward, layout_.frozen()});
  const bool two_streams = communicator_ != nullptr;
  std::optional<Pack> pack;
  for (int index = 0; index < std::ssize(actions); ++index) {
    const Action& action = actions[index];
    const Stream stream = action.communicates() ? Stream::kCommunication : Stream::kCompute;
    if (two_streams && action.after >= 0) Follow(action, actions[action.after]);
    const int delay = action.communicates() ? options_.communication_delay_microseconds
                                            : options_.compute_delay_microseconds;
    if (delay > 0) device_.Stall(stream, static_cast<int>(delays_() % delay));

    if (action.kind == Action::kEmbed) pack = NextPack(work, action.round);
    if (action.communicates()) {
      // The host can be held up here, and on a CPU it does the whole collective.
      const auto communicate = [&] { Communicate(action, action.round == work.rounds - 1); };
      if (two_streams) waits_.During(WaitFor(action), communicate);
    } else if (action.unit >= 0) {
      Compute(action, pack ? &*pack : nullptr, scale, backward);
    }
    if (two_streams && action.awaited) device_.Record(index, stream);
  }
}

void Engine::SumOverRanks(Tensor values) {
  if (communicator_ == nullptr || values.empty()) return;
  waits_.During(kOnReduce,
                [&] { communicator_->AllReduce(Peers::kAll, values, Stream::kCompute); });
}

void Engine::Update(const AdamStep& adam) {
  const TraceScope scope("update");
  quantised_ = false;
  AdamStep undecayed = adam;
  undecayed.weight_decay = 0;
  for (int unit = 0; unit < std::ssize(layout_.units); ++unit) {
    if (!layout_.units[unit].trained) continue;
    const Shard shard = ShardOf(layout_, unit, topology_);
    const int64_t decayed =
        std::clamp<int64_t>(layout_.units[unit].decayed - shard.first, 0, shard.size);
    const AdamState& state = memory_.shards[unit];
    if (decayed > 0) ops_->AdamW(Slice(state, 0, decayed), adam, Totals(kSquaredNorm));
    if (decayed < shard.size) {
      ops_->AdamW(Slice(state, decayed, shard.size - decayed), undecayed, Totals(kSquaredNorm));
    }
  }
}

StepResult Engine::ReadTotals(const StepWork& work) {
  std::array<double, kTotalCount> totals{};
  device_.CopyOut(memory_.totals, totals.data());
  waits_.IdleOn(kOnHost);
  if (communicator_ != nullptr) communicator_->Check();
  return {.loss = totals[kLossSum] / static_cast<double>(work.targets),
          .grad_norm = std::sqrt(totals[kSquaredNorm]),
          .votes = {totals[kStopVotes] > 0, totals[kSaveVotes] > 0, totals[kTraceVotes] > 0}};
}

StepResult Engine::Train(const StepWork& work, const AdamStep& adam) {
  const auto whole = {memory_.shards[layout_.small_unit].gradients,
                      memory_.shards[layout_.matrix_unit].gradients};
  for (const Tensor& gradients : whole) {
    if (!gradients.empty()) device_.Zero(gradients);
  }
  RunPasses(work, /*backward=*/true);
  for (const Tensor& gradients : whole) SumOverRanks(gradients);
  for (int unit = 0; unit < std::ssize(layout_.units); ++unit) {
    // Each gradient counts once, however many ranks hold it.
    const int holders = layout_.Whole(unit) ? topology_.ranks : topology_.replicas();
    const int64_t size = ShardOf(layout_, unit, topology_).size;
    if (size == 0 || !layout_.units[unit].trained) continue;
    ops_->AddSquares(memory_.shards[unit].gradients.Cols(0, size), 1.0 / holders,
                     Totals(kSquaredNorm));
  }
  const auto [stop, save, trace] = work.votes();
  const std::array<double, 3> votes = {stop ? 1.0 : 0.0, save ? 1.0 : 0.0, trace ? 1.0 : 0.0};
  device_.CopyIn(votes.data(), Totals(kStopVotes, votes.size()));
  SumOverRanks(memory_.totals);
  Update(adam);
  return ReadTotals(work);
}

double Engine::Evaluate(const StepWork& work) {
  RunPasses(work, /*backward=*/false);
  SumOverRanks(memory_.totals);
  return ReadTotals(work).loss;
}

double Engine::MeasureGather() {
  // Between steps, any gradient is free to be overwritten.
  const Peers peers = topology_.sharded() ? Peers::kGroup : Peers::kAll;
  const PeerSet set(topology_, peers);
  const Tensor free = layout_.frozen() ? memory_.shards[layout_.matrix_unit].gradients
                                       : Gradients({.unit = 0, .buffer = 0});
  const int64_t size =
      std::min(free.bytes(), Weights({.unit = 0, .buffer = 0}).bytes()) / 4 / set.count;
  const auto seconds_for = [&](int gathers) {
    device_.Synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < gathers; ++i) {
      communicator_->Gather(peers, free.Cols(set.own * size, size), free.Cols(0, set.count * size));
    }
    device_.Synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  // The first collective of each set of peers connects them.
  device_.Synchronize();
  communicator_->AllReduce(Peers::kAll, memory_.totals, Stream::kCommunication);
  if (topology_.replicas() > 1) {
    communicator_->AllReduce(Peers::kReplicas, memory_.totals, Stream::kCommunication);
  }
  seconds_for(1);
  constexpr int kGathers = 3;
  return static_cast<double>(kGathers * (set.count - 1) * size * 4) / seconds_for(kGathers);
}

}  // namespace temper::engine
