// The argument types that the kernels share. A kernel's launcher queues it on a stream and leaves
// any launch error for cudaGetLastError.
#ifndef TEMPER_KERNELS_MATRIX_H_
#define TEMPER_KERNELS_MATRIX_H_

#include <cuda_runtime_api.h>

#include <cstdint>

namespace temper::kernels {

// Kernels move bf16 in vectors of this many, which is 16 bytes.
inline constexpr int kVector = 8;
// A warp holds a whole head, a vector to each thread.
inline constexpr int kMaxHeadDim = 32 * kVector;

// Rows of bf16, each starting on a vector. Unless a kernel says otherwise, a row is whole vectors.
// An optional argument that is absent has no data.
struct Matrix {
  uint16_t* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;
};

// Memory for partial sums, with any content. Each block of a kernel writes its own, and a second
// kernel adds them up in a fixed order, so that no result depends on timing.
struct Partials {
  float* data = nullptr;
  int64_t size = 0;
};

// How an RMS norm scales: y = x / sqrt(mean x^2 + epsilon) * (offset + weight).
struct NormScale {
  const float* weight = nullptr;
  float offset = 0;
  float epsilon = 0;
};

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_MATRIX_H_
