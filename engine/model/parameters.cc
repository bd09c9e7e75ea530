#include "engine/model/parameters.h"

#include <format>
#include <functional>
#include <numeric>
#include <utility>

namespace temper {
namespace {

// Projections that share an input, by name and output width. They are fused into one product.
using Projections = std::vector<std::pair<std::string, int64_t>>;

void Append(Unit& unit, std::string name, std::vector<int64_t> shape, Init init) {
  const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  unit.parameters.push_back({std::move(name), std::move(shape), init, unit.size, size});
  unit.size += size;
}

Slot AddMatrix(Unit& unit, const Projections& projections, int64_t inputs) {
  Slot slot{unit.size, 0, inputs};
  for (const auto& [name, outputs] : projections) {
    Append(unit, name + ".weight", {outputs, inputs}, Init::kNormal);
    slot.rows += outputs;
  }
  unit.decayed = unit.size;
  return slot;
}

// Kernels read small parameters four at a time.
int64_t Align(Unit& small) { return small.size = RoundUp(small.size, 4); }

Slot AddVector(Unit& small, std::string name, int64_t size, Init init) {
  const Slot slot{Align(small), 1, size};
  Append(small, std::move(name), {size}, init);
  return slot;
}

Slot AddBias(Unit& small, const Projections& projections) {
  const int64_t offset = Align(small);
  for (const auto& [name, outputs] : projections) {
    Append(small, name + ".bias", {outputs}, Init::kZeros);
  }
  return {offset, 1, small.size - offset};
}

Init NormInit(const OpsShape& shape) { return shape.norm_offset == 0 ? Init::kOnes : Init::kZeros; }

void AddAttention(const ModelConfig& config, const std::string& name, Unit& unit, Unit& small,
                  LayerOf<Slot>& slots) {
  const OpsShape& shape = config.shape;
  const Projections in = {{name + "q_proj", shape.gated_query_width()},
                          {name + "k_proj", shape.kv_width()},
                          {name + "v_proj", shape.kv_width()}};
  const Projections out = {{name + "o_proj", shape.hidden}};
  slots.mixer_in = AddMatrix(unit, in, shape.hidden);
  slots.mixer_out = AddMatrix(unit, out, shape.query_width());
  if (config.qkv_bias) slots.mixer_in_bias = AddBias(small, in);
  if (config.output_bias) slots.mixer_out_bias = AddBias(small, out);
  if (config.qk_norm) {
    slots.q_norm = AddVector(small, name + "q_norm.weight", shape.head_dim, NormInit(shape));
    slots.k_norm = AddVector(small, name + "k_norm.weight", shape.head_dim, NormInit(shape));
  }
}

void AddDelta(const OpsShape& shape, const std::string& name, Unit& unit, Unit& small,
              LayerOf<Slot>& slots) {
  const Projections in = {{name + "in_proj_qkv", shape.conv_channels()},
                          {name + "in_proj_z", shape.value_width()},
                          {name + "in_proj_b", shape.value_heads},
                          {name + "in_proj_a", shape.value_heads}};
  slots.mixer_in = AddMatrix(unit, in, shape.hidden);
  slots.mixer_out = AddMatrix(unit, {{name + "out_proj", shape.hidden}}, shape.value_width());
  slots.a_log = AddVector(small, name + "A_log", shape.value_heads, Init::kLogDecay);
  slots.dt_bias = AddVector(small, name + "dt_bias", shape.value_heads, Init::kOnes);
  slots.gated_norm = AddVector(small, name + "norm.weight", shape.value_dim, Init::kOnes);
}

void AddMlp(const ModelConfig& config, const std::string& name, Unit& unit, Unit& small,
            LayerOf<Slot>& slots) {
  const OpsShape& shape = config.shape;
  const Projections in = {{name + "gate_proj", shape.intermediate},
                          {name + "up_proj", shape.intermediate}};
  const Projections out = {{name + "down_proj", shape.hidden}};
  slots.gate_up = AddMatrix(unit, in, shape.hidden);
  slots.down = AddMatrix(unit, out, shape.intermediate);
  if (config.mlp_bias) {
    slots.gate_up_bias = AddBias(small, in);
    slots.down_bias = AddBias(small, out);
  }
}

}  // namespace

LayerTensors BindLayer(const LayerOf<Slot>& slots, Tensor unit, Tensor small) {
  return {
      slots.mixer_in.In(unit),      slots.mixer_out.In(unit),      slots.gate_up.In(unit),
      slots.down.In(unit),          slots.mixer_in_bias.In(small), slots.mixer_out_bias.In(small),
      slots.gate_up_bias.In(small), slots.down_bias.In(small),     slots.mixer_norm.In(small),
      slots.mlp_norm.In(small),     slots.q_norm.In(small),        slots.k_norm.In(small),
      slots.filter.In(small),       slots.a_log.In(small),         slots.dt_bias.In(small),
      slots.gated_norm.In(small)};
}

ParameterLayout::ParameterLayout(const ModelConfig& config)
    : embedding_unit(config.layer_count()),
      head_unit(embedding_unit + (config.tied ? 0 : 1)),
      small_unit(head_unit + 1),
      layers(config.layers.size()) {
  const OpsShape& shape = config.shape;
  units.resize(small_unit + 1);
  Unit& small = units[small_unit];
  const auto layer_name = [&](int n) { return std::format("{}layers.{}.", config.prefix, n); };

  // Filters are the only small parameters that decay, so they come first.
  for (int n = 0; n < config.layer_count(); ++n) {
    if (config.layers[n] != Mixer::kDelta) continue;
    layers[n].filter = {Align(small), shape.conv_channels(), shape.conv_width};
    Append(small, layer_name(n) + "linear_attn.conv1d.weight",
           {shape.conv_channels(), 1, shape.conv_width}, Init::kNormal);
  }
  small.decayed = Align(small);

  for (int n = 0; n < config.layer_count(); ++n) {
    const std::string name = layer_name(n);
    if (config.layers[n] == Mixer::kDelta) {
      AddDelta(shape, name + "linear_attn.", units[n], small, layers[n]);
    } else {
      AddAttention(config, name + "self_attn.", units[n], small, layers[n]);
    }
    AddMlp(config, name + "mlp.", units[n], small, layers[n]);
    layers[n].mixer_norm =
        AddVector(small, name + "input_layernorm.weight", shape.hidden, NormInit(shape));
    layers[n].mlp_norm =
        AddVector(small, name + "post_attention_layernorm.weight", shape.hidden, NormInit(shape));
  }
  final_norm = AddVector(small, config.prefix + "norm.weight", shape.hidden, NormInit(shape));
  table = AddMatrix(units[embedding_unit], {{config.prefix + "embed_tokens", shape.vocab}},
                    shape.hidden);
  if (!config.tied) AddMatrix(units[head_unit], {{"lm_head", shape.vocab}}, shape.hidden);
}

int64_t ParameterLayout::ParameterCount() const {
  int64_t count = 0;
  for (const Unit& unit : units) {
    for (const Parameter& parameter : unit.parameters) count += parameter.size;
  }
  return count;
}

}  // namespace temper
