#include "engine/step/planner.h"

#include <algorithm>
#include <format>
#include <numeric>
#include <string>
#include <vector>

#include "engine/core/error.h"
#include "engine/core/units.h"

namespace temper::engine {
namespace {

// An H100 does about this many floating-point operations in the time that it moves a bf16 value.
constexpr double kFlopsPerValueMoved = 500;

// The time to rebuild one value of a stage, in values moved. Only the order matters.
double RebuildCost(const ModelConfig& config, Mixer mixer, int stage) {
  const auto product = [](int64_t inputs) {
    return 4 + 2 * static_cast<double>(inputs) / kFlopsPerValueMoved;
  };
  switch (stage) {
    case kProjected:
    case kGateUp:
      return product(config.shape.hidden);
    case kMiddle:
      return product(config.MixedWidth(mixer)) + 4;
    case kMixed:
      return 12;
    case kGated:
      return 3;
    default:
      return 2;
  }
}

struct Drop {
  int layer;
  int stage;
  double cost;
};

std::vector<Drop> CheapestFirst(const ModelConfig& config) {
  std::vector<Drop> drops;
  for (int layer = 0; layer < config.layer_count(); ++layer) {
    const Mixer mixer = config.layers[layer];
    for (int stage = 0; stage < kStageCount; ++stage) {
      if (stage == kGated && !config.Gated(mixer)) continue;
      drops.push_back({layer, stage, RebuildCost(config, mixer, stage)});
    }
  }
  std::ranges::stable_sort(drops, {}, &Drop::cost);
  return drops;
}

// Plans for one request and one group size.
class Planner {
 public:
  Planner(const MemoryRequest& request, int group)
      : request_(request), layout_(request.config), drops_(CheapestFirst(request.config)) {
    const OpsShape& shape = request.config.shape;
    ActivationSettings& settings = plan_.activations;
    settings.dtype = request.dtype;
    settings.row_multiple = request.gpu ? 256 : 8;
    // Fewer, taller chunks add to the head's gradient less often.
    settings.logit_rows = std::min<int64_t>(
        RoundUp(CeilDiv(shape.max_tokens, 2), settings.row_multiple), request.gpu ? 4096 : 512);
    settings.ops = request.ops_memory(shape);
    settings.recomputed.resize(request.config.layers.size());
    plan_.group = group;
    plan_.limit = request.limit;
  }

  // The smallest plan that the job allows.
  MemoryPlan Smallest() {
    for (const Drop& drop : drops_) Set(drop, request_.recompute != Recompute::kNone);
    Measure();
    return plan_;
  }

  // The fastest plan that fits, or else the smallest.
  MemoryPlan Fastest() {
    Smallest();
    if (request_.recompute != Recompute::kAuto || !Fits()) return plan_;
    // Dearest first, keep whatever still fits.
    for (auto drop = drops_.rbegin(); drop != drops_.rend(); ++drop) {
      Set(*drop, false);
      Measure();
      if (!Fits()) Set(*drop, true);
    }
    // With memory to spare, the head takes all of its rows at once.
    ActivationSettings& settings = plan_.activations;
    const int64_t chunk = settings.logit_rows;
    if (request_.gpu && request_.limit > 0) {
      settings.logit_rows =
          std::min(2 * chunk, RoundUp(request_.config.shape.max_tokens, settings.row_multiple));
      Measure();
      if (!Fits()) settings.logit_rows = chunk;
    }
    Measure();
    return plan_;
  }

  bool Fits() const { return request_.limit == 0 || plan_.Total() <= request_.limit; }

 private:
  void Set(const Drop& drop, bool recomputed) {
    plan_.activations.recomputed[drop.layer][drop.stage] = recomputed;
  }

  void Measure() {
    Arenas arenas;
    const RankMemory memory(request_.config, layout_, {0, request_.ranks, plan_.group},
                            plan_.activations, arenas);
    std::ranges::transform(arenas, plan_.pools.begin(), &Arena::bytes);
    plan_.pools[kWorkspace] += plan_.activations.ops.library;
    if (request_.gpu) {
      plan_.pools[kRuntime] = kCudaRuntimeBytes + (request_.ranks > 1 ? kNcclRuntimeBytes : 0);
    }
  }

  const MemoryRequest& request_;
  const ParameterLayout layout_;
  const std::vector<Drop> drops_;
  MemoryPlan plan_;
};

int64_t RecomputedProducts(const MemoryPlan& plan) {
  int64_t count = 0;
  for (const Stages stages : plan.activations.recomputed) {
    count += (stages & Stages(1 << kProjected | 1 << kMiddle | 1 << kGateUp)).count();
  }
  return count;
}

std::string WhatWouldFit(const MemoryRequest& request) {
  const auto fits = [&](const auto& change) {
    MemoryRequest changed = request;
    change(changed);
    return MinimumMemory(changed) <= request.limit;
  };
  std::vector<std::string> ways;
  if (fits([](MemoryRequest& r) { r.recompute = Recompute::kAuto; })) {
    ways.emplace_back("training.recompute: auto");
  }
  if (request.group != 0 && fits([](MemoryRequest& r) { r.group = 0; })) {
    ways.emplace_back("resources.shard_group: 0");
  }
  // Every count up to a few hosts, and then doubling.
  for (int ranks = request.ranks + 1; request.group == 0 && ranks <= 4096;
       ranks += ranks < 64 ? 1 : ranks) {
    if (!fits([&](MemoryRequest& r) { r.ranks = ranks; })) continue;
    ways.push_back(std::format("resources.ranks: {}", ranks));
    break;
  }
  for (int64_t tokens = request.config.shape.max_tokens / 2; tokens >= 64; tokens /= 2) {
    if (!fits([&](MemoryRequest& r) { r.config.shape.max_tokens = tokens; })) continue;
    ways.push_back(std::format("training.tokens_per_micro_batch: {}", tokens));
    break;
  }
  if (ways.empty()) return "neither more ranks nor fewer tokens alone would make it fit";
  std::string text = "it would fit with " + ways.front();
  for (size_t i = 1; i < ways.size(); ++i) text += ", or with " + ways[i];
  return text;
}

}  // namespace

int64_t MemoryPlan::Total() const { return std::reduce(pools.begin(), pools.end()); }

int64_t MinimumMemory(const MemoryRequest& request) {
  const auto least = [&](int group) { return Planner(request, group).Smallest().Total(); };
  if (request.group != 0) return least(request.group);
  return request.config.lora ? std::min(least(1), least(request.ranks)) : least(request.ranks);
}

MemoryPlan PlanMemory(const MemoryRequest& request) {
  if (request.group != 0 && request.ranks % request.group != 0) {
    throw JobError("resources.shard_group",
                   std::format("resources.shard_group is {}, which does not divide {} ranks",
                               request.group, request.ranks));
  }
  // Ranks that each hold the frozen model exchange only the adapters' gradients.
  if (request.config.lora && request.group == 0) {
    Planner replicated(request, 1);
    if (MemoryPlan plan = replicated.Fastest(); replicated.Fits()) return plan;
  }
  Planner planner(request, request.group != 0 ? request.group : request.ranks);
  MemoryPlan plan = planner.Fastest();
  if (!planner.Fits()) {
    throw JobError(
        "resources.ranks",
        std::format("the job does not fit: each rank needs {} and has {}; {}",
                    FormatBytes(plan.Total()), FormatBytes(request.limit), WhatWouldFit(request)));
  }
  // Sharding within hosts keeps the gathers off the network, but is not worth more products.
  if (request.group == 0 && request.ranks_per_host > 0 && request.ranks_per_host < request.ranks &&
      request.ranks % request.ranks_per_host == 0) {
    Planner within_hosts(request, request.ranks_per_host);
    MemoryPlan hybrid = within_hosts.Fastest();
    if (within_hosts.Fits() && RecomputedProducts(hybrid) <= RecomputedProducts(plan)) {
      return hybrid;
    }
  }
  return plan;
}

int64_t BytesSentPerStep(const ModelConfig& config, DType dtype, const Topology& topology,
                         int rounds) {
  const ParameterLayout layout(config);
  const auto all_reduce = [](int64_t size, int ranks) {
    return 2 * size * SizeOf(DType::kF32) * (ranks - 1) / ranks;
  };
  int64_t bytes = 0;
  for (const int unit : {layout.small_unit, layout.matrix_unit}) {
    if (layout.units[unit].trained) bytes += all_reduce(layout.units[unit].size, topology.ranks);
  }
  for (const Action& action :
       ScheduleStep({config.layer_count(), config.tied, rounds, true, layout.frozen()})) {
    if (!action.communicates()) continue;
    const int64_t shard = ShardOf(layout, action.unit, topology).capacity;
    const bool gather = action.kind == Action::kGather;
    const bool fp8 = config.shape.fp8 && action.buffer != kTableBuffer;
    bytes +=
        shard * (topology.group - 1) * SizeOf(gather ? (fp8 ? DType::kE4M3 : dtype) : DType::kF32);
    if (!gather && action.round == rounds - 1) bytes += all_reduce(shard, topology.replicas());
  }
  return bytes;
}

}  // namespace temper::engine
