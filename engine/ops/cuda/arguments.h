// The structures of ops.h as kernels take them.
#ifndef TEMPER_ENGINE_OPS_CUDA_ARGUMENTS_H_
#define TEMPER_ENGINE_OPS_CUDA_ARGUMENTS_H_

#include <cmath>
#include <cstdint>

#include "engine/ops/cuda/runtime.h"
#include "engine/ops/ops.h"
#include "kernels/adamw.h"
#include "kernels/fp8/fp8.h"
#include "kernels/gated_delta/gated_delta.h"
#include "kernels/seeded_normal.h"

namespace temper::engine::cuda_ops {

// Of an FP8 matrix's rows and columns.
inline constexpr int64_t kFp8Multiple = 16;

inline float* AsScale(const Tensor& t, Caller caller = Caller::current()) {
  Require(t.size() == 1 && t.dtype == DType::kF32 && RowsAreAligned(t),
          "a scale: one fp32, aligned to 16 bytes", caller);
  return t.as<float>();
}

// Any FP8 forms that x has must be of type `dtype`.
inline kernels::fp8::Forms AsForms(const Operand& x, DType dtype,
                                   Caller caller = Caller::current()) {
  kernels::fp8::Forms forms = {.plain = AsMatrix(x.plain, caller)};
  forms.plain.rows = x.rows();
  forms.plain.cols = x.cols();
  Require(x.rows() % kFp8Multiple == 0 && x.cols() % kFp8Multiple == 0,
          "rows and columns in multiples of 16", caller);
  const auto bytes = [&](const Tensor& t, int64_t rows, int64_t cols) -> kernels::fp8::Bytes {
    if (t.empty()) return {};
    Require(t.dtype == dtype && t.rows == rows && t.cols == cols && RowsAreAligned(t),
            "E4M3 activations and E5M2 gradients, whose forms agree in size and are aligned to 16 "
            "bytes",
            caller);
    return {t.as<uint8_t>(), t.stride};
  };
  forms.values = bytes(x.fp8, x.rows(), x.cols());
  forms.transposed = bytes(x.transposed, x.cols(), x.rows());
  if (x.has_fp8()) forms.scale = AsScale(x.scale, caller);
  return forms;
}

inline kernels::fp8::Forms Activation(const Operand& x, Caller caller = Caller::current()) {
  return AsForms(x, DType::kE4M3, caller);
}

inline kernels::fp8::Forms Gradient(const Operand& x, Caller caller = Caller::current()) {
  return AsForms(x, DType::kE5M2, caller);
}

inline uint16_t* AsBf16(const Tensor& x) {
  Require(x.empty() || x.dtype == DType::kBF16, "bf16");
  return x.as<uint16_t>();
}

template <typename Void = const void>
kernels::GatedDeltaColumns<Void> Columns(const Tensor& t) {
  Require(t.dtype == DType::kBF16, "bf16");
  return {t.data, t.stride};
}

inline void* DataOrNull(const Tensor& t) { return t.bytes() == 0 ? nullptr : t.data; }

inline kernels::GatedDeltaInputs AsDeltaInputs(const DeltaInputs& in) {
  return {Columns(in.qkv), Columns(in.a), Columns(in.b), AsFloats(in.a_log), AsFloats(in.dt_bias)};
}

inline kernels::AdamVectors AsAdamVectors(const AdamState& state) {
  Require(state.first_moments.dtype == state.second_moments.dtype, "moments of one type");
  const bool narrow = state.first_moments.dtype == DType::kBF16;
  const auto moments = [&](const Tensor& t) -> void* {
    if (narrow) return AsBf16(t);
    return AsFloats(t);
  };
  kernels::AdamVectors vectors = {.gradients = AsFloats(state.gradients),
                                  .first_moments = moments(state.first_moments),
                                  .second_moments = moments(state.second_moments),
                                  .bf16_moments = narrow,
                                  .size = state.weights.size()};
  if (state.weights.dtype == DType::kBF16) {
    Require(state.remainders.size() == vectors.size, "a remainder for each bf16 weight");
    vectors.high_halves = state.weights.as<uint16_t>();
    vectors.remainders = state.remainders.as<int16_t>();
  } else {
    vectors.weights = AsFloats(state.weights);
  }
  return vectors;
}

inline kernels::AdamFactors AsAdamFactors(const AdamStep& step) {
  const auto correction = [&](double beta) { return 1 - std::pow(beta, step.step); };
  return {.weight_kept = static_cast<float>(1 - step.learning_rate * step.weight_decay),
          .first_rate = static_cast<float>(1 - step.beta1),
          .beta2 = static_cast<float>(step.beta2),
          .second_rate = static_cast<float>(1 - step.beta2),
          .step_size = static_cast<float>(step.learning_rate / correction(step.beta1)),
          .second_correction = static_cast<float>(1 / std::sqrt(correction(step.beta2))),
          .epsilon = static_cast<float>(step.epsilon),
          .max_grad_norm = static_cast<float>(step.max_grad_norm),
          .seed = kernels::SeededBits(step.seed, step.step),
          .first = step.first};
}

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_ARGUMENTS_H_
