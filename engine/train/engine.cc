#include "engine/train/engine.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

#include "engine/core/progress.h"

namespace temper {
namespace {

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
      decoder_(config, layout, plan.activations, memory_.activations, *ops_,
               memory_.shards[layout.small_unit].weights,
               memory_.shards[layout.small_unit].gradients),
      delays_(topology.rank + 1) {}

AdamState Engine::StateOf(const Piece& piece) const {
  return Slice(memory_.shards[piece.unit], piece.offset, piece.size);
}

Tensor Engine::Weights(const Action& action) const {
  const Tensor shard = memory_.shards[action.unit].weights;
  if (!topology_.sharded()) return shard;
  return memory_.weight_buffers[action.buffer].Cols(0, shard.cols * topology_.group);
}

Tensor Engine::Gradients(const Action& action) const {
  const Tensor shard = memory_.shards[action.unit].gradients;
  if (!topology_.sharded()) return shard;
  return memory_.gradient_buffers[action.buffer].Cols(0, shard.cols * topology_.group);
}

void Engine::Compute(const Action& action, const Pack* pack, float scale, bool backward) {
  // A buffer starts each micro-batch anew; unsharded gradients start each step anew.
  const bool fresh = (topology_.sharded() || action.round == 0) &&
                     !(action.kind == Action::kEmbedBackward && config_.tied);
  const Write write = fresh ? Write::kOverwrite : Write::kAdd;
  if (pack == nullptr) {
    // A rank without a pack joins every collective with zeros.
    if (backward && fresh && action.kind >= Action::kHead) device_.Zero(Gradients(action));
    return;
  }
  switch (action.kind) {
    case Action::kEmbed:
      decoder_.Embed(*pack, Weights(action));
      break;
    case Action::kForward:
      decoder_.Forward(action.unit, Weights(action));
      break;
    case Action::kHead:
      ops_->AddSum(
          decoder_.Head(Weights(action), scale, write, backward ? Gradients(action) : Tensor()),
          Totals(kLossSum));
      break;
    case Action::kBackward:
      decoder_.Backward(action.unit, Weights(action), write, Gradients(action));
      break;
    default:
      if (fresh) device_.Zero(Gradients(action));
      decoder_.EmbedBackward(Gradients(action));
  }
  NoteProgress();
}

void Engine::Communicate(const Action& action, bool last_round) {
  const AdamState& shard = memory_.shards[action.unit];
  if (action.kind == Action::kGather) {
    if (topology_.sharded()) communicator_->Gather(Peers::kGroup, shard.weights, Weights(action));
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

void Engine::RunPasses(const StepWork& work, bool backward) {
  device_.Zero(memory_.totals);
  const float scale = 1.0F / static_cast<float>(work.targets);
  const std::vector<Action> actions =
      ScheduleStep({config_.layer_count(), config_.tied, work.rounds, backward});
  const bool two_streams = communicator_ != nullptr;
  std::optional<Pack> pack;
  for (int index = 0; index < std::ssize(actions); ++index) {
    const Action& action = actions[index];
    const Stream stream = action.communicates() ? Stream::kCommunication : Stream::kCompute;
    if (two_streams && action.after >= 0) device_.Wait(stream, action.after);
    const int delay = action.communicates() ? options_.communication_delay_microseconds
                                            : options_.compute_delay_microseconds;
    if (delay > 0) device_.Stall(stream, static_cast<int>(delays_() % delay));

    if (action.kind == Action::kEmbed) pack = work.pack(action.round);
    if (action.communicates()) {
      Communicate(action, action.round == work.rounds - 1);
    } else if (action.unit >= 0) {
      Compute(action, pack ? &*pack : nullptr, scale, backward);
    }
    if (two_streams && action.awaited) device_.Record(index, stream);
  }
}

void Engine::Update(const AdamStep& adam) {
  AdamStep undecayed = adam;
  undecayed.weight_decay = 0;
  for (int unit = 0; unit < std::ssize(layout_.units); ++unit) {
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
  if (communicator_ != nullptr) communicator_->Check();
  return {.loss = totals[kLossSum] / static_cast<double>(work.targets),
          .grad_norm = std::sqrt(totals[kSquaredNorm]),
          .stop = totals[kStopVotes] > 0,
          .save = totals[kSaveVotes] > 0};
}

StepResult Engine::Train(const StepWork& work, const AdamStep& adam) {
  const Tensor small_gradients = memory_.shards[layout_.small_unit].gradients;
  device_.Zero(small_gradients);
  RunPasses(work, /*backward=*/true);
  if (communicator_ != nullptr) {
    communicator_->AllReduce(Peers::kAll, small_gradients, Stream::kCompute);
  }
  for (int unit = 0; unit < std::ssize(layout_.units); ++unit) {
    // Each gradient counts once, however many ranks hold it.
    const int holders = unit == layout_.small_unit ? topology_.ranks : topology_.replicas();
    const int64_t size = ShardOf(layout_, unit, topology_).size;
    if (size == 0) continue;
    ops_->AddSquares(memory_.shards[unit].gradients.Cols(0, size), 1.0 / holders,
                     Totals(kSquaredNorm));
  }
  const std::array<double, 2> votes = {work.wants_stop() ? 1.0 : 0.0, work.wants_save ? 1.0 : 0.0};
  device_.CopyIn(votes.data(), Totals(kStopVotes, 2));
  if (communicator_ != nullptr) {
    communicator_->AllReduce(Peers::kAll, memory_.totals, Stream::kCompute);
  }
  Update(adam);
  return ReadTotals(work);
}

double Engine::Evaluate(const StepWork& work) {
  RunPasses(work, /*backward=*/false);
  if (communicator_ != nullptr) {
    communicator_->AllReduce(Peers::kAll, memory_.totals, Stream::kCompute);
  }
  return ReadTotals(work).loss;
}

double Engine::MeasureGather() {
  // Between steps, layer 0's whole gradient is free to be overwritten.
  const Peers peers = topology_.sharded() ? Peers::kGroup : Peers::kAll;
  const PeerSet set(topology_, peers);
  const Tensor free = Gradients({.unit = 0, .buffer = 0});
  const int64_t size =
      std::max<int64_t>(1, Weights({.unit = 0, .buffer = 0}).bytes() / 4 / set.count);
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

}  // namespace temper
