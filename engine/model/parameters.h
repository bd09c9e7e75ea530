// Where each of the source's tensors lies in the engine's flat units.
#ifndef TEMPER_ENGINE_MODEL_PARAMETERS_H_
#define TEMPER_ENGINE_MODEL_PARAMETERS_H_

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/core/tensor.h"
#include "engine/model/config.h"

namespace temper::engine {

// How transformers or PEFT initialises a tensor.
enum class Init : uint8_t { kNormal, kZeros, kOnes, kLogDecay, kUniform };

// One tensor of the source checkpoint, or of an adapter.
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
  bool trained = true;
};

// A matrix in a unit, made of one or more adjacent parameters. Empty if the model lacks it, or
// if the unit is.
struct Slot {
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t cols = 0;

  Tensor In(Tensor unit) const {
    return rows == 0 || unit.empty() ? Tensor()
                                     : unit.Cols(offset, rows * cols).Reshaped(rows, cols);
  }
};

// One product, which may serve several of the source's projections.
struct LinearSlots {
  // A projection that has an adapter.
  struct Part {
    int64_t first_output;
    Slot b;
  };

  Slot weight;  // In the layer's own unit.
  Slot bias;    // In the pool of small parameters.
  Slot a;       // In the unit of whole matrices: the parts' A, one below the other.
  std::vector<Part> parts;
};

enum Projection : uint8_t { kMixerIn, kMixerOut, kMlpIn, kMlpOut, kProjectionCount };
// The most that one product serves.
inline constexpr int kMaxParts = 4;

template <typename T>
struct LayerOf {
  T mixer_norm, mlp_norm, q_norm, k_norm, filter, a_log, dt_bias, gated_norm;
};

struct LayerSlots {
  std::array<LinearSlots, kProjectionCount> linears;
  LayerOf<Slot> small;
  Slot gates;  // In the unit of whole matrices, if ModelConfig::ApartWidth says so.
};

// A layer's small parameters, or their gradients.
using LayerTensors = LayerOf<Tensor>;
LayerTensors BindLayer(const LayerOf<Slot>& slots, Tensor small);

// Unit n holds layer n's matrices, without gaps. Then come the embedding, the head unless it is
// tied, and two units that every rank holds whole: the pool of all small parameters, and the narrow
// matrices, which are LoRA's or the gates that FP8 leaves out.
struct ParameterLayout {
  explicit ParameterLayout(const ModelConfig& config);

  int64_t ParameterCount(bool trained_only = false) const;
  // Whether every rank holds all of a unit.
  bool Whole(int unit) const { return unit >= small_unit; }
  bool frozen() const { return !units[small_unit].trained; }

  std::vector<Unit> units;
  int embedding_unit;
  int head_unit;
  int small_unit;
  int matrix_unit;
  std::vector<LayerSlots> layers;
  LinearSlots head;  // The embedding lies in its unit as the head's weight does.
  Slot final_norm;
};

inline constexpr char kHeadName[] = "lm_head.weight";

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_PARAMETERS_H_
