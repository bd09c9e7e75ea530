// What the CUDA operations share: error checks, handles, and tensors as kernels take them.
#ifndef TEMPER_ENGINE_OPS_CUDA_RUNTIME_H_
#define TEMPER_ENGINE_OPS_CUDA_RUNTIME_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <source_location>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "engine/core/tensor.h"
#include "kernels/matrix.h"

namespace temper::engine::cuda_ops {

using Caller = std::source_location;

inline void Check(cudaError_t error, Caller caller = Caller::current()) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string(cudaGetErrorString(error)) + " in " +
                           caller.function_name());
}

inline void CheckLaunch(Caller caller = Caller::current()) { Check(cudaGetLastError(), caller); }

inline void Require(bool holds, const char* what, Caller caller = Caller::current()) {
  if (!holds) throw std::invalid_argument(std::string(caller.function_name()) + " needs " + what);
}

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

inline bool RowsAreAligned(const Tensor& t) {
  constexpr int kBytes = 16;
  return reinterpret_cast<uintptr_t>(t.data) % kBytes == 0 &&
         (t.rows <= 1 || t.stride * SizeOf(t.dtype) % kBytes == 0);
}

inline kernels::Matrix AsMatrix(const Tensor& t, Caller caller = Caller::current()) {
  if (t.empty()) return {};
  Require(t.dtype == DType::kBF16 && RowsAreAligned(t), "bf16 rows aligned to 16 bytes", caller);
  return {t.as<uint16_t>(), t.rows, t.cols, t.stride};
}

inline float* AsFloats(const Tensor& t, Caller caller = Caller::current()) {
  if (t.empty()) return nullptr;
  Require(t.dtype == DType::kF32 && (t.rows == 1 || t.stride == t.cols), "contiguous fp32", caller);
  return t.as<float>();
}

// For fp32 that kernels move 16 bytes at a time.
inline float* AsAlignedFloats(const Tensor& t, Caller caller = Caller::current()) {
  Require(t.empty() || RowsAreAligned(t), "fp32 aligned to 16 bytes", caller);
  return AsFloats(t, caller);
}

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_RUNTIME_H_
