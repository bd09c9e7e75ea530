// Factors as the FP8 kernels take them.
#ifndef TEMPER_ENGINE_OPS_CUDA_FACTORS_H_
#define TEMPER_ENGINE_OPS_CUDA_FACTORS_H_

#include <cstdint>

#include "engine/ops/cuda/runtime.h"
#include "engine/ops/ops.h"
#include "kernels/fp8/fp8.h"

namespace temper::cuda_ops {

// Of an FP8 matrix's rows and columns.
inline constexpr int64_t kFp8Multiple = 16;

inline float* AsScale(const Tensor& t, Caller caller = Caller::current()) {
  Require(t.size() == 1 && t.dtype == DType::kF32 && RowsAreAligned(t),
          "a scale: one fp32, aligned to 16 bytes", caller);
  return t.as<float>();
}

// Any FP8 forms that x has must be of type `dtype`.
inline kernels::fp8::Forms AsForms(const Factor& x, DType dtype,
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

}  // namespace temper::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_FACTORS_H_
