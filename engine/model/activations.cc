#include "engine/model/activations.h"

#include <algorithm>
#include <array>

namespace temper::engine {
namespace {

// The residual stream's parts that belong to no layer.
struct Ends {
  Ends(const ModelConfig& config, const RowSettings& settings, int layers, Arena& workspace) {
    const int64_t hidden = config.shape.hidden;
    output = workspace.Matrix(settings.dtype, settings.tokens, hidden);
    d_stream = workspace.Matrix(settings.dtype, settings.tokens, hidden);
    if (!config.shape.fp8) return;
    d_stream.fp8 = workspace.Matrix(DType::kE5M2, settings.tokens, hidden);
    d_scales = workspace.Matrix(DType::kF32, layers, 1);
  }

  Operand GradientAfter(int layer) const {
    if (layer < 0 || !d_stream.has_fp8()) return d_stream.plain;
    return {d_stream.plain, d_stream.fp8, {}, d_scales.Rows(layer, 1)};
  }

  Tensor output;
  Operand d_stream;
  Tensor d_scales;
};

Tensor LayOutInput(const ModelConfig& config, const RowSettings& settings, Arena& arena) {
  return arena.Matrix(settings.dtype, settings.tokens, config.shape.hidden);
}

int64_t Largest(std::span<const LayerBytes* const> layers, int64_t LayerBytes::* part) {
  int64_t largest = 0;
  for (const LayerBytes* layer : layers) largest = std::max(largest, layer->*part);
  return largest;
}

}  // namespace

LayerBytes::LayerBytes(const ModelConfig& config, const Layer& layer, const RowSettings& settings,
                       Homes homes) {
  LayerArenas arenas;
  Arena input;
  LayOutInput(config, settings, homes[0] == Home::kHost ? input : arenas.kept);
  const LayerPass measured(config, layer, settings, homes, arenas);
  kept = arenas.kept.bytes();
  stashed_input = input.bytes();
  stashed = arenas.stashed.bytes();
  lasting = arenas.lasting.bytes();
  transient = arenas.transient.bytes();
  scales = arenas.scales.bytes();
}

std::vector<Stash> Stash::Used(int64_t tokens) const {
  if (device.empty()) return {};
  std::vector<Stash> used;
  int64_t first = 0;
  const auto end_at = [&](int64_t end) {
    if (end > first)
      used.push_back({device.Cols(first, end - first), host.Cols(first, end - first)});
  };
  for (const Tensor& matrix : by_token) {
    if (tokens >= matrix.rows) continue;
    end_at(matrix.Rows(tokens, 0).data - device.data);
    first = matrix.Rows(matrix.rows, 0).data - device.data;
  }
  end_at(device.cols);
  return used;
}

HeadBuffers::HeadBuffers(const ModelConfig& config, const ModelLayout& layout,
                         const RowSettings& settings, Arena& workspace) {
  const auto chunk = [&](int64_t width) {
    return workspace.Matrix(settings.dtype, settings.logit_rows, width);
  };
  const int64_t hidden = config.shape.hidden;
  normed = workspace.Matrix(settings.dtype, settings.tokens, hidden);
  picked =
      workspace.Matrix(settings.dtype, RoundUp(settings.tokens, settings.row_multiple), hidden);
  logits = chunk(config.shape.vocab);
  if (layout.head.parts.empty()) return;
  lora = {chunk(layout.head.a.rows), chunk(layout.head.a.rows),
          config.lora->dropout > 0 ? chunk(hidden) : Tensor()};
}

ActivationBytes::ActivationBytes(const ModelConfig& config, const ModelLayout& layout,
                                 const RowSettings& settings,
                                 std::span<const LayerBytes* const> layers)
    : staging(2 * (Largest(layers, &LayerBytes::stashed_input) +
                   Largest(layers, &LayerBytes::stashed))) {
  const auto count = static_cast<int>(layers.size());
  Arena ends;
  Arena head;
  const Ends measured_ends(config, settings, count, ends);
  const HeadBuffers measured_head(config, layout, settings, head);
  int64_t shared = head.bytes();
  for (int n = 0; n < count; ++n) {
    const LayerBytes& layer = *layers[n];
    kept += layer.kept;
    if (LeavesDevice(n, count)) host += layer.stashed_input + layer.stashed;
    workspace += layer.scales;
    shared = std::max(shared, layer.lasting + layer.transient);
  }
  workspace += ends.bytes() + shared;
}

Activations::Activations(const ModelConfig& config, const ModelLayout& layout,
                         const RowSettings& settings, const std::vector<Homes>& homes,
                         const ActivationMemory& memory) {
  const int count = config.layer_count();
  std::vector<LayerBytes> sizes;
  std::vector<const LayerBytes*> all;
  sizes.reserve(count);
  all.reserve(count);
  for (int n = 0; n < count; ++n) {
    all.push_back(&sizes.emplace_back(config, layout.layers[n], settings, homes[n]));
  }
  Arena kept(memory.kept);
  Arena staging(memory.staging);
  Arena host(memory.host);
  Arena workspace(memory.workspace);
  const auto take = [](Arena& arena, int64_t bytes) { return arena.Vector(DType::kByte, bytes); };
  const auto two = [&](int64_t LayerBytes::* part) {
    return std::array{take(staging, Largest(all, part)), take(staging, Largest(all, part))};
  };
  const std::array inputs = two(&LayerBytes::stashed_input);
  const std::array stages = two(&LayerBytes::stashed);
  const Ends ends(config, settings, count, workspace);
  std::vector<Tensor> scales;
  scales.reserve(count);
  for (const LayerBytes& size : sizes) scales.push_back(take(workspace, size.scales));
  const int64_t shared = workspace.Mark();

  for (int n = 0; n < count; ++n) {
    const LayerBytes& size = sizes[n];
    LayerArenas arenas{.kept = Arena(take(kept, size.kept)),
                       .stashed = Arena(stages[n % 2]),
                       .lasting = Arena(take(workspace, size.lasting)),
                       .transient = Arena(take(workspace, size.transient)),
                       .scales = Arena(scales[n])};
    workspace.Rewind(shared);
    Arena input(inputs[n % 2]);
    edges.push_back(
        {LayOutInput(config, settings, homes[n][0] == Home::kHost ? input : arenas.kept),
         ends.output, ends.GradientAfter(n - 1), ends.GradientAfter(n)});
    if (n > 0) edges[n - 1].output = edges[n].input;
    layers.emplace_back(config, layout.layers[n], settings, homes[n], arenas);

    const auto stash = [&](Tensor place, int64_t bytes, const std::vector<Tensor>& by_token) {
      return Stash{place.Cols(0, bytes), take(host, LeavesDevice(n, count) ? bytes : 0), by_token};
    };
    stashed_inputs.push_back(stash(inputs[n % 2], size.stashed_input, {edges[n].input}));
    stashed_stages.push_back(stash(stages[n % 2], size.stashed, arenas.stashed_by_token));
  }
  for (int n = 0; n < count; ++n) layers[n].Connect(edges[n]);
  head.emplace(config, layout, settings, workspace);
}

}  // namespace temper::engine
