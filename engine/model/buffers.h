// Lays out the matrices of one layer, each with a row a token.
#ifndef TEMPER_ENGINE_MODEL_BUFFERS_H_
#define TEMPER_ENGINE_MODEL_BUFFERS_H_

#include <cstdint>
#include <vector>

#include "engine/core/arena.h"
#include "engine/model/config.h"
#include "engine/model/parameters.h"

namespace temper::engine {

// Where an activation is between the forward and the backward pass.
enum class Home : uint8_t { kDevice, kHost, kRecomputed };

// For each stage of a layer. Stage 0 is the layer's input, which cannot be recomputed.
class Homes {
 public:
  Home operator[](int stage) const { return static_cast<Home>(bits_ >> 2 * stage & 3); }
  void Set(int stage, Home home) {
    bits_ = (bits_ & ~(uint64_t{3} << 2 * stage)) | static_cast<uint64_t>(home) << 2 * stage;
  }
  uint64_t bits() const { return bits_; }

 private:
  uint64_t bits_ = 0;
};

// What decides the buffers' sizes besides the model.
struct RowSettings {
  DType dtype = DType::kF32;
  int64_t tokens = 0;        // The longest row.
  int64_t tile_tokens = 0;   // The most at a time, for a sublayer that takes each token alone.
  int64_t row_multiple = 1;  // Of the rows that go into the head.
  int64_t logit_rows = 1;    // How many of them go at a time.
  OpsMemory ops;
};

struct LayerArenas {
  Arena kept;       // Until the backward pass.
  Arena stashed;    // The same, but spends the time between the passes on the host.
  Arena lasting;    // Throughout the layer's forward or backward pass.
  Arena transient;  // Throughout one sublayer's.
  Arena scales;     // For ever, since FP8 kernels are quickest if a scale is right already.
  std::vector<Tensor> stashed_by_token;  // The matrices in `stashed` that have a row a token.
};

// LoRA's buffers for one GEMM.
struct LoraBuffers {
  Tensor low_rank;  // scale x A^T, from the forward to the backward pass.
  Tensor d_low_rank;
  Tensor dropped;  // The input after dropout, or that gradient.
};

// Without FP8, an operand has only its plain form.
class Buffers {
 public:
  // The stages of the sublayer in hand begin at `first_stage` of the layer's `homes`.
  Buffers(const ModelConfig& config, const RowSettings& settings, Homes homes, int first_stage,
          LayerArenas& arenas)
      : config_(config),
        settings_(settings),
        homes_(homes),
        first_stage_(first_stage),
        arenas_(arenas),
        rows_(settings.tokens) {}

  const OpsShape& shape() const { return config_.shape; }
  const RowSettings& settings() const { return settings_; }
  // The same with matrices of fewer rows.
  Buffers WithRows(int64_t rows) const;

  bool Recomputes(int stage) const { return homes_[first_stage_ + stage] == Home::kRecomputed; }
  Arena& For(int stage) const;
  // For what is too narrow to be worth recomputing: it shares the home of the layer's input.
  Arena& WithInput() const { return homes_[0] == Home::kHost ? arenas_.stashed : arenas_.kept; }
  Arena& transient() const { return arenas_.transient; }

  Tensor Plain(Arena& arena, int64_t width) const;
  Operand WithFp8(Tensor plain, Arena& arena, DType type, int64_t width) const;
  Operand WithTransposed(Operand operand, Arena& arena, DType type) const;
  // An activation that only GEMMs read. Adapters read its plain form, even in FP8.
  Operand GemmInput(Arena& arena, int64_t width, bool plain) const;
  // The gradient of a linear layer's result, in the forms that its backward GEMMs need.
  Operand GemmGradient(Tensor plain, const LinearSlots& slots) const;
  Tensor Scale() const;
  // Call this before the transient arena is first rewound.
  LoraBuffers ForLora(const LinearSlots& slots) const;

 private:
  Tensor ByToken(Arena& arena, DType dtype, int64_t rows, int64_t width) const;

  const ModelConfig& config_;
  const RowSettings& settings_;
  const Homes homes_;
  const int first_stage_;
  LayerArenas& arenas_;
  int64_t rows_;
};

// Some tokens of each form that `x` has.
Operand TokensOf(const Operand& x, int64_t first, int64_t count);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_BUFFERS_H_
