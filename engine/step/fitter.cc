#include "engine/step/fitter.h"

#include <algorithm>
#include <functional>
#include <limits>

namespace temper::engine {
namespace {

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max() / 2;

int64_t Room(int64_t limit, const PoolBytes& pools) {
  return limit == 0 ? kNoLimit : limit - Total(pools);
}

int64_t NcclBytes(const PlanRequest& request, const Topology& topology, bool by_host) {
  if (request.ranks == 1) return 0;
  const int more = (topology.sharded() && topology.replicas() > 1 ? 1 : 0) + (by_host ? 1 : 0);
  return request.nccl_bytes.value_or(kNcclBytes + more * kNcclBytesForMorePeers);
}

}  // namespace

bool Fits(const Plan& plan) {
  return Room(plan.limit, plan.pools) >= 0 && Room(plan.host_limit, plan.host_pools) >= 0;
}

StatePlan::StatePlan(const PlanRequest& request, const std::vector<UnitShape>& shapes,
                     const Topology& topology, StateSettings settings)
    : topology(topology), settings(std::move(settings)) {
  Arenas device;
  Arenas host;
  const StateMemory memory(shapes, topology, this->settings, device, host);
  std::ranges::transform(device, pools.begin(), &Arena::bytes);
  std::ranges::transform(host, host_pools.begin(), &Arena::bytes);
  for (const UnitMemory& unit : memory.units) gradient_offsets.push_back(unit.gradient_offset);
  if (!request.gpu) return;
  pools[kRuntime] =
      kCudaRuntimeBytes + NcclBytes(request, topology, this->settings.copies_within_hosts);
  host_pools[kRuntime] = kHostRuntimeBytes;
}

StepBuffers::StepBuffers(const RowSettings& rows, int64_t tallies, int64_t sequences,
                         Arena& workspace)
    : ops_scratch(workspace.Vector(DType::kByte, rows.ops.scratch)),
      losses(workspace.Vector(DType::kF32, RoundUp(rows.tokens, rows.row_multiple))),
      hits(workspace.Vector(DType::kF32, losses.cols)),
      totals(workspace.Vector(DType::kF64, kFirstTally + tallies + 2 * sequences)) {}

Fitter::Fitter(const PlanRequest& request, const ModelLayout& layout,
               const std::vector<UnitShape>& shapes, const RowSettings& rows)
    : request_(request),
      layout_(layout),
      rows_(rows),
      forecaster_(request, layout, shapes, rows.tokens) {
  Arena workspace;
  const StepBuffers measured(rows, layout.tally_count, request.sequences, workspace);
  other_workspace_ = workspace.bytes() + rows.ops.library;

  const std::vector<Layer>& layers = layout.layers;
  for (int n = 0; n < std::ssize(layers); ++n) {
    kinds_.push_back(static_cast<int>(std::ranges::find(layers, layers[n].kind(), &Layer::kind) -
                                      layers.begin()));
    const auto stages = static_cast<int>(layers[n].stages().size());
    const bool never = request.recompute == Policy::kNever;
    Homes none;
    for (int stage = 1; stage < stages; ++stage) none.Set(stage, Home::kRecomputed);
    least_.push_back(never ? Homes() : none);
    const LayerBytes& base = BytesOf(n, none);
    // LoRA's activations share their home with the input.
    items_.push_back({n, 0, base.kept, 0, true});
    for (int stage = 1; stage < stages && request.recompute != Policy::kAlways; ++stage) {
      Homes one = none;
      one.Set(stage, Home::kDevice);
      const LayerBytes& with = BytesOf(n, one);
      // What is made a tile at a time cannot be kept.
      if (!never && with.transient > base.transient) continue;
      items_.push_back(
          {n, stage, with.kept - base.kept, forecaster_.StageSeconds(n, stage), never});
    }
  }
  // Later layers come first, since they can share more memory with the gradients.
  std::ranges::sort(items_, std::greater(), [](const Item& item) {
    return std::tuple(item.stage == 0, item.seconds / static_cast<double>(item.bytes), item.layer,
                      item.stage);
  });
}

const LayerBytes& Fitter::BytesOf(int layer, Homes homes) {
  // Adapters need not be on every layer.
  const int kind = request_.config.lora ? layer : kinds_[layer];
  return measured_
      .try_emplace({kind, homes.bits()}, request_.config, layout_.layers[layer], rows_, homes)
      .first->second;
}

bool Fitter::SharesGradients() const {
  return rows_.tokens >= request_.micro_batches * request_.config.shape.max_tokens;
}

Plan Fitter::Start(const StatePlan& state) const {
  return {.topology = state.topology,
          .rows = rows_,
          .sequences = request_.sequences,
          .homes = least_,
          .state = state.settings,
          .limit = request_.limit,
          .host_limit = request_.host_limit};
}

void Fitter::Measure(const StatePlan& state, Plan& plan, bool may_share) {
  std::vector<const LayerBytes*> layers;
  int64_t kept = 0;
  plan.gradients_start = 0;
  plan.stashed_bytes.clear();
  for (int n = 0; n < std::ssize(plan.homes); ++n) {
    const LayerBytes& layer = *layers.emplace_back(&BytesOf(n, plan.homes[n]));
    kept += layer.kept;
    if (LeavesDevice(n, request_.config.layer_count())) {
      plan.stashed_bytes.push_back(layer.stashed_input + layer.stashed);
    }
    // A layer's gradients are written while it and the layers before it still hold activations.
    const int64_t later = may_share && SharesGradients() ? state.gradient_offsets[n] : 0;
    plan.gradients_start = std::max(plan.gradients_start, kept - later);
  }
  const ActivationBytes bytes(request_.config, layout_, plan.rows, layers);
  plan.pools = state.pools;
  plan.pools[kActivations] = bytes.staging + plan.gradients_start;
  plan.pools[kWorkspace] = bytes.workspace + other_workspace_;
  plan.host_pools = state.host_pools;
  plan.host_pools[kActivations] = bytes.host;
}

void Fitter::Stash(const StatePlan& state, double link_share, Plan& plan) const {
  const auto layers = static_cast<int>(plan.homes.size());
  int64_t room = Room(request_.host_limit, state.host_pools);
  std::vector<double> sent(layers);
  for (const Item& item : items_) {
    const double link = link_share * forecaster_.ForwardSeconds(item.layer) *
                        request_.rates.download_bytes / forecaster_.row_fill();
    const bool pays = request_.offload == Policy::kAlways ||
                      item.seconds > 1.5 * forecaster_.StashSeconds(item.bytes);
    const bool in_time = sent[item.layer] + static_cast<double>(item.bytes) <= link;
    const int64_t taken = LeavesDevice(item.layer, layers) ? item.bytes : 0;
    if (taken > room || !(item.stage == 0 || (in_time && (pays || item.must_be_kept)))) continue;
    plan.homes[item.layer].Set(item.stage, Home::kHost);
    sent[item.layer] += static_cast<double>(item.bytes);
    room -= taken;
  }
}

Plan Fitter::Smallest(const StatePlan& state, bool stash) {
  Plan plan = Start(state);
  if (stash) Stash(state, request_.recompute == Policy::kNever ? kNoLimit : 0, plan);
  Measure(state, plan);
  plan.forecast = forecaster_.Predict(plan);
  return plan;
}

// Returns whether it kept anything more.
bool Fitter::KeepWhatFits(const StatePlan& state, Plan& plan) {
  // What may be added to the layers up to each one.
  std::vector<int64_t> room;
  int64_t left = plan.gradients_start + Room(plan.limit, plan.pools);
  for (int n = 0; n < std::ssize(plan.homes); ++n) {
    left -= BytesOf(n, plan.homes[n]).kept;
    room.push_back(left + (SharesGradients() ? state.gradient_offsets[n] : 0));
  }
  bool more = false;
  for (const Item& item : items_) {
    if (plan.homes[item.layer][item.stage] != Home::kRecomputed || item.bytes > room.back())
      continue;
    const auto later = std::span(room).subspan(item.layer);
    if (std::ranges::min(later) < item.bytes) continue;
    for (int64_t& each : later) each -= item.bytes;
    plan.homes[item.layer].Set(item.stage, Home::kDevice);
    more = true;
  }
  return more;
}

std::optional<Plan> Fitter::Fastest(const StatePlan& state, std::optional<double> link_share) {
  Plan plan = Start(state);
  if (link_share) Stash(state, *link_share, plan);
  Plan all = plan;
  for (const Item& item : items_) {
    Homes& homes = all.homes[item.layer];
    if (homes[item.stage] == Home::kRecomputed) homes.Set(item.stage, Home::kDevice);
  }
  Measure(state, all, /*may_share=*/false);
  if (!Fits(all)) Measure(state, all);
  if (Fits(all)) {
    plan = std::move(all);
  } else {
    Measure(state, plan);
    if (!Fits(plan)) return std::nullopt;
    // The workspace shrinks once no layer recomputes a stage, which makes room for more.
    while (KeepWhatFits(state, plan)) Measure(state, plan);
    if (!Fits(plan)) return std::nullopt;
  }
  plan.forecast = forecaster_.Predict(plan);
  return plan;
}

double Fitter::LeastSeconds(const StatePlan& state) const {
  Plan plan = Start(state);
  for (const Item& item : items_) plan.homes[item.layer].Set(item.stage, Home::kDevice);
  return forecaster_.Predict(plan).seconds;
}

}  // namespace temper::engine
