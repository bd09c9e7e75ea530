// Where each of the source's tensors lies in the engine's flat units.
#ifndef TEMPER_ENGINE_MODEL_PARAMETERS_H_
#define TEMPER_ENGINE_MODEL_PARAMETERS_H_

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/core/tensor.h"
#include "engine/model/config.h"

namespace temper {

// How transformers initialises a tensor.
enum class Init : uint8_t { kNormal, kZeros, kOnes, kLogDecay };

// One tensor of the source checkpoint.
struct Parameter {
  std::string name;
  std::vector<int64_t> shape;
  Init init;
  int64_t offset;  // In its unit.
  int64_t size;
};

// Parameters that are stored, gathered and reduced as one flat tensor.
struct Unit {
  std::vector<Parameter> parameters;
  int64_t size = 0;
  int64_t decayed = 0;  // Weight decay applies to this many leading elements.
};

// A matrix in a unit, made of one or more adjacent parameters. Empty if the model lacks it.
struct Slot {
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t cols = 0;

  Tensor In(Tensor unit) const {
    return rows == 0 ? Tensor() : unit.Cols(offset, rows * cols).Reshaped(rows, cols);
  }
};

template <typename T>
struct LayerOf {
  // In the layer's own unit.
  T mixer_in, mixer_out, gate_up, down;
  // In the pool of small parameters.
  T mixer_in_bias, mixer_out_bias, gate_up_bias, down_bias;
  T mixer_norm, mlp_norm, q_norm, k_norm, filter, a_log, dt_bias, gated_norm;
};

// A layer's weights, or their gradients.
using LayerTensors = LayerOf<Tensor>;
LayerTensors BindLayer(const LayerOf<Slot>& slots, Tensor unit, Tensor small);

// Unit n holds layer n's matrices, without gaps. Then come the embedding, the head unless it is
// tied, and the pool of all small parameters.
struct ParameterLayout {
  explicit ParameterLayout(const ModelConfig& config);

  int64_t ParameterCount() const;

  std::vector<Unit> units;
  int embedding_unit;
  int head_unit;
  int small_unit;
  std::vector<LayerOf<Slot>> layers;
  Slot table;  // The embedding or the head in its unit.
  Slot final_norm;
};

inline constexpr char kHeadName[] = "lm_head.weight";

}  // namespace temper

#endif  // TEMPER_ENGINE_MODEL_PARAMETERS_H_
