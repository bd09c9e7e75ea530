#include "engine/model/parameters.h"

#include <format>
#include <functional>
#include <numeric>
#include <utility>

#include "engine/model/lora.h"

namespace temper::engine {
namespace {

// Projections that share an input, by name and output width. They are fused into one product.
using Projections = std::vector<std::pair<std::string, int64_t>>;

void Append(Unit& unit, std::string name, std::vector<int64_t> shape, Init init) {
  const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  unit.parameters.push_back({std::move(name), std::move(shape), init, unit.size, size});
  unit.size += size;
}

// Kernels read 16 bytes at a time.
int64_t Align(Unit& unit) { return unit.size = RoundUp(unit.size, 8); }

Slot AddMatrix(Unit& unit, const Projections& projections, int64_t inputs) {
  Slot slot{unit.size, 0, inputs};
  for (const auto& [name, outputs] : projections) {
    Append(unit, name + ".weight", {outputs, inputs}, Init::kNormal);
    slot.rows += outputs;
  }
  unit.decayed = unit.size;
  return slot;
}

Init NormInit(const OpsShape& shape) { return shape.norm_offset == 0 ? Init::kOnes : Init::kZeros; }

// Adds to the units that all layers share.
struct Builder {
  const ModelConfig& config;
  Unit& small;
  Unit& matrices;

  Slot AddVector(std::string name, int64_t size, Init init) const {
    const Slot slot{Align(small), 1, size};
    Append(small, std::move(name), {size}, init);
    return slot;
  }

  void AddAdapters(const Projections& projections, LinearSlots& slots) const {
    if (!config.lora) return;
    const int64_t rank = config.lora->rank;
    slots.a = {Align(matrices), 0, slots.weight.cols};
    for (const auto& [name, outputs] : projections) {
      const std::string module = ModuleOf(config, name);
      if (!config.lora->modules.contains(module)) continue;
      Append(matrices, LoraAName(module), {rank, slots.a.cols}, Init::kUniform);
      slots.a.rows += rank;
    }
    int64_t first_output = 0;
    for (const auto& [name, outputs] : projections) {
      if (const std::string module = ModuleOf(config, name);
          config.lora->modules.contains(module)) {
        slots.parts.push_back({first_output, {Align(matrices), outputs, rank}});
        Append(matrices, LoraBName(module), {outputs, rank}, Init::kZeros);
      }
      first_output += outputs;
    }
    matrices.decayed = matrices.size;
  }

  LinearSlots AddLinear(Unit& unit, const Projections& projections, int64_t inputs,
                        bool bias) const {
    LinearSlots slots{AddMatrix(unit, projections, inputs)};
    if (bias) {
      slots.bias = {Align(small), 1, slots.weight.rows};
      for (const auto& [name, outputs] : projections) {
        Append(small, name + ".bias", {outputs}, Init::kZeros);
      }
    }
    AddAdapters(projections, slots);
    return slots;
  }

  void AddAttention(const std::string& name, Unit& unit, LayerSlots& slots) const {
    const OpsShape& shape = config.shape;
    const Projections in = {{name + "q_proj", shape.gated_query_width()},
                            {name + "k_proj", shape.kv_width()},
                            {name + "v_proj", shape.kv_width()}};
    slots.linears[kMixerIn] = AddLinear(unit, in, shape.hidden, config.qkv_bias);
    slots.linears[kMixerOut] =
        AddLinear(unit, {{name + "o_proj", shape.hidden}}, shape.query_width(), config.output_bias);
    if (config.qk_norm) {
      slots.small.q_norm = AddVector(name + "q_norm.weight", shape.head_dim, NormInit(shape));
      slots.small.k_norm = AddVector(name + "k_norm.weight", shape.head_dim, NormInit(shape));
    }
  }

  void AddDelta(const std::string& name, Unit& unit, LayerSlots& slots) const {
    const OpsShape& shape = config.shape;
    Projections in = {{name + "in_proj_qkv", shape.conv_channels()},
                      {name + "in_proj_z", shape.value_width()}};
    const Projections gates = {{name + "in_proj_b", shape.value_heads},
                               {name + "in_proj_a", shape.value_heads}};
    if (config.ApartWidth(Mixer::kDelta) > 0) {
      slots.gates = AddMatrix(matrices, gates, shape.hidden);
    } else {
      in.insert(in.end(), gates.begin(), gates.end());
    }
    slots.linears[kMixerIn] = AddLinear(unit, in, shape.hidden, false);
    slots.linears[kMixerOut] =
        AddLinear(unit, {{name + "out_proj", shape.hidden}}, shape.value_width(), false);
    slots.small.a_log = AddVector(name + "A_log", shape.value_heads, Init::kLogDecay);
    slots.small.dt_bias = AddVector(name + "dt_bias", shape.value_heads, Init::kOnes);
    slots.small.gated_norm = AddVector(name + "norm.weight", shape.value_dim, Init::kOnes);
  }

  void AddMlp(const std::string& name, Unit& unit, LayerSlots& slots) const {
    const OpsShape& shape = config.shape;
    const Projections in = {{name + "gate_proj", shape.intermediate},
                            {name + "up_proj", shape.intermediate}};
    slots.linears[kMlpIn] = AddLinear(unit, in, shape.hidden, config.mlp_bias);
    slots.linears[kMlpOut] =
        AddLinear(unit, {{name + "down_proj", shape.hidden}}, shape.intermediate, config.mlp_bias);
  }
};

}  // namespace

LayerTensors BindLayer(const LayerOf<Slot>& slots, Tensor small) {
  return {slots.mixer_norm.In(small), slots.mlp_norm.In(small),  slots.q_norm.In(small),
          slots.k_norm.In(small),     slots.filter.In(small),    slots.a_log.In(small),
          slots.dt_bias.In(small),    slots.gated_norm.In(small)};
}

ParameterLayout::ParameterLayout(const ModelConfig& config)
    : embedding_unit(config.layer_count()),
      head_unit(embedding_unit + (config.tied ? 0 : 1)),
      small_unit(head_unit + 1),
      matrix_unit(small_unit + 1),
      layers(config.layers.size()) {
  const OpsShape& shape = config.shape;
  units.resize(matrix_unit + 1);
  for (int unit = 0; unit <= small_unit; ++unit) units[unit].trained = !config.lora;
  Unit& small = units[small_unit];
  const Builder builder{config, small, units[matrix_unit]};
  const auto layer_name = [&](int n) { return std::format("{}layers.{}.", config.prefix, n); };

  // Filters are the only small parameters that decay, so they come first.
  for (int n = 0; n < config.layer_count(); ++n) {
    if (config.layers[n] != Mixer::kDelta) continue;
    layers[n].small.filter = {Align(small), shape.conv_channels(), shape.conv_width};
    Append(small, layer_name(n) + "linear_attn.conv1d.weight",
           {shape.conv_channels(), 1, shape.conv_width}, Init::kNormal);
  }
  small.decayed = Align(small);

  for (int n = 0; n < config.layer_count(); ++n) {
    const std::string name = layer_name(n);
    if (config.layers[n] == Mixer::kDelta) {
      builder.AddDelta(name + "linear_attn.", units[n], layers[n]);
    } else {
      builder.AddAttention(name + "self_attn.", units[n], layers[n]);
    }
    builder.AddMlp(name + "mlp.", units[n], layers[n]);
    layers[n].small.mixer_norm =
        builder.AddVector(name + "input_layernorm.weight", shape.hidden, NormInit(shape));
    layers[n].small.mlp_norm =
        builder.AddVector(name + "post_attention_layernorm.weight", shape.hidden, NormInit(shape));
  }
  final_norm = builder.AddVector(config.prefix + "norm.weight", shape.hidden, NormInit(shape));
  head.weight = AddMatrix(units[embedding_unit], {{config.prefix + "embed_tokens", shape.vocab}},
                          shape.hidden);
  const Projections outputs = {{kHeadModule, shape.vocab}};
  if (!config.tied) AddMatrix(units[head_unit], outputs, shape.hidden);
  builder.AddAdapters(outputs, head);
}

int64_t ParameterLayout::ParameterCount(bool trained_only) const {
  int64_t count = 0;
  for (const Unit& unit : units) {
    if (trained_only && !unit.trained) continue;
    for (const Parameter& parameter : unit.parameters) count += parameter.size;
  }
  return count;
}

}  // namespace temper::engine
