// Within the forward pass, the backward pass and the update, compute and each link work side by
// side, and the slowest sets the time. The ratios below were measured on an H100.
#include "engine/step/forecast.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace temper::engine {
namespace {

// Shares of the GEMMs' rate. Pairwise work gets half of its share on examples of kHalfRateLength.
constexpr double kPairwiseRate = 0.85;
constexpr double kHalfRateLength = 1400;
constexpr double kScanRate = 0.23;
constexpr double kFp8Rate = 1.7;
constexpr double kLoraRate = 0.93;
constexpr double kGroupedRate = 0.86;  // With the sorting before them and the sum after.
// A kernel that does some arithmetic on what it moves reaches this share of a copy's rate.
constexpr double kMovingRate = 0.8;
// The backward pass over the forward pass, for all but GEMMs.
constexpr double kBackwardFactor = 2.4;
// The share of its time by which a busy link slows compute. A collective holds some SMs.
constexpr double kHostLinkDrag = 0.04;
constexpr double kNetworkDrag = 0.08;
// Rows that a split leaves are about this full.
constexpr double kSplitFill = 0.9;

// A grouped GEMM has few rows for each matrix, and so hides less of moving its weights and their
// gradients. These are the bytes a weight that a row's first tile shows beyond those of any other
// GEMM, and that each further tile shows.
struct TileBytes {
  double first, further;
};
constexpr TileBytes kTrainedTile{1.8, 9};
constexpr TileBytes kFrozenTile{0.9, 2.2};

}  // namespace

struct Forecaster::Phase {
  double compute = 0;
  double network = 0;
  double offloaded_weights = 0;  // Of the bytes to the GPU.
  std::array<double, kLinkCount> bytes{};

  void Send(const Topology& topology, const Rates& rates, Peers peers, double whole_bytes) {
    const bool between = topology.CrossesHosts(peers);
    const double sent = topology.RingBytes(peers, whole_bytes);
    bytes[between ? kBetweenHosts : kWithinHost] += sent;
    network += sent / (topology.LinkShare(peers) *
                       (between ? rates.between_hosts_bytes : rates.within_host_bytes));
  }

  double HostLink(const Rates& rates) const {
    return std::max({bytes[kToGpu] / rates.upload_bytes, bytes[kToHost] / rates.download_bytes,
                     (bytes[kToGpu] + bytes[kToHost]) / rates.both_ways_bytes});
  }
  double Seconds(const Rates& rates) const {
    const double link = HostLink(rates);
    // Compute stalls on a weight that is late, so a plan must survive their taking twice as long.
    const double uploads = (bytes[kToGpu] + offloaded_weights) / rates.upload_bytes;
    return std::max(
        {compute + kHostLinkDrag * link + kNetworkDrag * network, link, uploads, network});
  }
};

Forecaster::Forecaster(const PlanRequest& request, const ModelLayout& layout,
                       const std::vector<UnitShape>& shapes, int64_t row_tokens)
    : request_(request), shapes_(shapes) {
  const int64_t micro_batch = request.config.shape.max_tokens;
  const auto slots = static_cast<double>(request.micro_batches * micro_batch);
  const bool split = row_tokens < micro_batch;
  passes_ = static_cast<int>(
      std::ceil(slots * (split ? request.fill / kSplitFill : 1) / static_cast<double>(row_tokens)));
  tokens_ = slots * request.fill / passes_;
  row_fill_ = tokens_ / static_cast<double>(row_tokens);

  const Rates& rates = request.rates;
  // LoRA's own GEMMs take as long in FP8.
  const double gemm_rate = rates.gemm_flops / ((request.config.shape.fp8 ? 1 / kFp8Rate : 1) +
                                               (request.config.lora ? 1 / kLoraRate - 1 : 0));
  for (size_t n = 0; n < layout.layers.size(); ++n) {
    const double gemms = shapes[n].trained.empty() ? 1 : 2;
    std::vector<double>& stages = stages_.emplace_back();
    double grouped_weights = 0;
    for (const Stage& stage : layout.layers[n].stages()) {
      stages.push_back(Seconds(stage.cost, gemm_rate, 1, 1));
      backward_ += Seconds(stage.cost, gemm_rate, gemms, kBackwardFactor);
      grouped_weights += stage.cost.grouped_weights;
    }
    const Cost& output = layout.layers[n].output_cost();
    forward_.push_back(std::reduce(stages.begin(), stages.end(), Seconds(output, gemm_rate, 1, 1)));
    backward_ += Seconds(output, gemm_rate, gemms, kBackwardFactor);
    grouped_weights += output.grouped_weights;
    const TileBytes& bytes = shapes[n].trained.empty() ? kFrozenTile : kTrainedTile;
    backward_ += grouped_weights * bytes.first / rates.memory_bytes;
    further_tile_ += grouped_weights * bytes.further / rates.memory_bytes;
  }
  backward_ += Seconds(Cost::Gemm(layout.head.weight.cols, layout.head.weight.rows),
                       rates.gemm_flops, layout.head.trained ? 3 : 2, 0);
  // However short a row is, its pass reads the weights and writes their gradients. About a third of
  // that is not hidden. It also transposes those in FP8.
  for (const UnitShape& shape : shapes) {
    const double bytes = (shape.trained.empty() ? 4 : 10) / 3.0 + (shape.quantised ? 2 : 0);
    backward_ += static_cast<double>(shape.size) * bytes / rates.memory_bytes;
  }
}

double Forecaster::Seconds(const Cost& cost, double gemm_rate, double gemms, double others) const {
  const Rates& rates = request_.rates;
  const double length = request_.mean_length;
  const double lanes = static_cast<double>(cost.scan_lanes) * std::max(1.0, tokens_ / length);
  const double scan_rate = kScanRate * std::clamp(lanes / rates.sms, 1e-3, 1.0);
  const double pairwise = cost.pairwise_flops * (length + kHalfRateLength) / kPairwiseRate;
  return tokens_ * (gemms * (cost.gemm_flops + cost.grouped_flops / kGroupedRate) / gemm_rate +
                    others * ((pairwise + cost.scan_flops / scan_rate) / rates.gemm_flops +
                              2 * cost.values_moved / (kMovingRate * rates.memory_bytes)));
}

double Forecaster::StashSeconds(int64_t bytes) const {
  const Rates& rates = request_.rates;
  return kHostLinkDrag * row_fill_ * static_cast<double>(bytes) *
         (1 / rates.upload_bytes + 1 / rates.download_bytes);
}

void Forecaster::AddUnit(const Plan& plan, int unit, Pass pass, Phase& forward, Phase& backward,
                         Phase& exposed) const {
  const UnitShape& shape = shapes_[unit];
  const Topology& topology = plan.topology;
  const Rates& rates = request_.rates;
  const StateSettings& state = plan.state;
  const auto shard = static_cast<double>(shape.ShardIn(topology).capacity);
  const bool trained = !shape.trained.empty();
  if (shape.role == UnitShape::kReplicated) {
    if (trained && pass.last) exposed.Send(topology, rates, Peers::kAll, 2 * 4 * shard);
    return;
  }
  const int layers = request_.config.layer_count();
  // Nothing hides the first fetches and the last reductions of a step.
  const bool outermost = unit == 0 || unit == layers;
  const auto weight_bytes = shard * static_cast<double>(shape.quantised ? 1 : SizeOf(shape.dtype));
  const auto fetch = [&](Phase& phase, bool again) {
    const bool copied = again && state.copies_within_hosts && unit < layers;
    if (!copied && state.offloaded[unit].weights) {
      phase.bytes[kToGpu] += weight_bytes;
      phase.offloaded_weights += weight_bytes;
    }
    phase.Send(topology, rates, copied ? Peers::kHost : Peers::kGroup,
               weight_bytes * topology.group);
  };
  // Two layers are still in their buffers when the passes turn, and so is a tied table.
  const bool stays = state.keeps_gathered || (unit == layers && request_.config.tied);
  if (pass.first || (!stays && unit >= 2)) {
    fetch(pass.first && outermost ? exposed : forward, !pass.first);
  }
  if (!stays && unit < layers - 2) fetch(backward, true);

  if (!trained || (state.reduces_once && !pass.last)) return;
  Phase& reduce = pass.last && outermost ? exposed : backward;
  reduce.Send(topology, rates, Peers::kGroup,
              (state.bf16_reductions ? 2 : 4) * shard * topology.group);
  if (pass.last) reduce.Send(topology, rates, Peers::kReplicas, 2 * 4 * shard);
  if (!state.offloaded[unit].gradients) return;
  reduce.bytes[kToHost] += 4 * shard;
  if (!pass.first && !state.reduces_once) backward.bytes[kToGpu] += 4 * shard;
}

Forecast Forecaster::Predict(const Plan& plan) const {
  const Rates& rates = request_.rates;
  Forecast forecast{
      .tokens = request_.fill *
                static_cast<double>(request_.micro_batches * request_.config.shape.max_tokens)};
  const auto add = [&](const Phase& phase, int times, double seconds) {
    forecast.seconds += times * seconds;
    for (int link = 0; link < kLinkCount; ++link) {
      forecast.link_bytes[link] += times * phase.bytes[link];
    }
  };
  double recomputing = 0;
  for (size_t n = 0; n < stages_.size(); ++n) {
    for (int stage = 0; stage < std::ssize(stages_[n]); ++stage) {
      if (plan.homes[n][stage] == Home::kRecomputed) recomputing += stages_[n][stage];
    }
  }
  forecast.recomputing_seconds = passes_ * recomputing;

  const auto tiles = static_cast<double>(CeilDiv(plan.rows.tokens, plan.rows.tile_tokens));
  const auto add_passes = [&](Pass pass, int times) {
    if (times <= 0) return;
    Phase forward{std::reduce(forward_.begin(), forward_.end())};
    Phase backward{backward_ + recomputing + (tiles - 1) * further_tile_};
    Phase exposed;
    for (size_t n = 0; n < plan.stashed_bytes.size(); ++n) {
      const double bytes = row_fill_ * static_cast<double>(plan.stashed_bytes[n]);
      backward.bytes[kToGpu] = forward.bytes[kToHost] += bytes;
      // The layer after the next needs the buffer, so one layer cannot make up for another.
      forward.compute += std::max(0.0, bytes / rates.download_bytes - forward_[n]);
    }
    for (int unit = 0; unit < std::ssize(shapes_); ++unit) {
      AddUnit(plan, unit, pass, forward, backward, exposed);
    }
    add(forward, times, forward.Seconds(rates));
    add(backward, times, backward.Seconds(rates));
    add(exposed, times, exposed.network + exposed.HostLink(rates));
  };
  add_passes({true, passes_ == 1}, 1);
  add_passes({false, false}, passes_ - 2);
  add_passes({false, true}, std::min(1, passes_ - 1));

  Phase norm;
  Phase update;
  for (size_t unit = 0; unit < shapes_.size(); ++unit) {
    if (shapes_[unit].trained.empty()) continue;
    const auto shard = static_cast<double>(shapes_[unit].ShardIn(plan.topology).capacity);
    const Offloaded& offloaded = plan.state.offloaded[unit];
    const double optimizer = 2 + (plan.state.bf16_moments ? 4 : 8);
    const double both_ways = (offloaded.weights ? 2 : 0) + (offloaded.optimizer ? optimizer : 0);
    const double gradients = offloaded.gradients ? 4 : 0;
    norm.compute += shard * 4 / rates.memory_bytes;
    norm.bytes[kToGpu] += shard * gradients;
    update.compute += shard * (4 + 2 * (2 + optimizer)) / rates.memory_bytes;
    update.bytes[kToGpu] += shard * (both_ways + gradients);
    update.bytes[kToHost] += shard * both_ways;
  }
  add(norm, 1, norm.Seconds(rates));
  add(update, 1, update.Seconds(rates));
  return forecast;
}

}  // namespace temper::engine
