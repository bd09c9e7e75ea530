// With r = 1 / sqrt(mean x^2 + epsilon) and s = offset + weight:
//   y = x r s
//   dx = r dy s - x r^3 mean(dy s x),   d_weight = the sum over rows of dy x r
// A block holds a row in registers, so each element is read once. The backward pass computes r
// again, and each of its blocks takes many rows and keeps their d_weight in registers.
#ifndef TEMPER_KERNELS_RMS_NORM_CUH_
#define TEMPER_KERNELS_RMS_NORM_CUH_

#include "kernels/device.cuh"
#include "kernels/rms_norm.h"

namespace temper::kernels::rms_norm {

// Vectors a thread.
inline constexpr int kForward = 4;
inline constexpr int kBackward = 2;

constexpr int ThreadsFor(int64_t cols, int vectors) {
  return DivideUp(cols, vectors * kVector * kWarp) * kWarp;
}

__device__ inline int Column(int vector) { return (vector * blockDim.x + threadIdx.x) * kVector; }

template <int kCount>
struct RowPart {
  uint4 bits[kCount];

  // Zeros past the matrix, or without one.
  __device__ RowPart(const Matrix& m, int64_t row) {
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      bits[v] = LoadIf(row < m.rows && Column(v) < m.cols, m, row, Column(v));
    }
  }
  __device__ Floats operator[](int v) const { return Unpack(bits[v]); }
};

// Both passes hand each vector of their result to write(row, col, values). `part` is this thread's
// of x's row, and `sums` is for BlockSum.
template <typename Write>
__device__ void NormaliseRow(RowPart<kForward> part, const Matrix& x, const NormScale& scale,
                             int64_t row, float* sums, Write&& write) {
  float squares = 0;
#pragma unroll
  for (int v = 0; v < kForward; ++v) squares += SumOfSquares(part[v]);
  const float r = rsqrtf(BlockSum(squares, sums) / static_cast<int>(x.cols) + scale.epsilon);
#pragma unroll
  for (int v = 0; v < kForward; ++v) {
    if (Column(v) >= x.cols) break;
    Floats out = LoadScale(scale, Column(v));
    for (int i = 0; i < kVector; ++i) out[i] *= part[v][i] * r;
    write(row, Column(v), out);
  }
}

template <typename Write>
__device__ void BackwardRows(const Matrix& dy, const Matrix& x, const NormScale& scale,
                             const Matrix& d_residual, float* partials, Write&& write) {
  // Rows use the two in turn, so that each one's barrier frees the other's slots.
  __shared__ float2 sums[2][kWarp];
  const float inverse_width = 1.0F / static_cast<int>(x.cols);
  Floats factors[kBackward] = {};
  Floats d_weight[kBackward] = {};
#pragma unroll
  for (int v = 0; v < kBackward; ++v) {
    if (Column(v) < x.cols) factors[v] = LoadScale(scale, Column(v));
  }

  RowPart<kBackward> next_x(x, blockIdx.x);
  RowPart<kBackward> next_dy(dy, blockIdx.x);
  RowPart<kBackward> next_addends(d_residual, blockIdx.x);
  int turn = 0;
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x, turn ^= 1) {
    const RowPart<kBackward> xs = next_x;
    const RowPart<kBackward> dys = next_dy;
    const RowPart<kBackward> addends = next_addends;
    next_x = {x, row + gridDim.x};
    next_dy = {dy, row + gridDim.x};
    next_addends = {d_residual, row + gridDim.x};

    float squares = 0;
    float dot = 0;
#pragma unroll
    for (int v = 0; v < kBackward; ++v) {
      squares += SumOfSquares(xs[v]);
      for (int i = 0; i < kVector; ++i) dot += dys[v][i] * factors[v][i] * xs[v][i];
    }
    const float2 total = BlockSum(float2{squares, dot}, sums[turn]);
    const float r = rsqrtf(total.x * inverse_width + scale.epsilon);
    const float along_x = total.y * inverse_width * r * r * r;
#pragma unroll
    for (int v = 0; v < kBackward; ++v) {
      Floats out = addends[v];
      for (int i = 0; i < kVector; ++i) {
        const float scaled = dys[v][i] * r;
        out[i] += scaled * factors[v][i] - xs[v][i] * along_x;
        d_weight[v][i] += scaled * xs[v][i];
      }
      if (Column(v) < x.cols) write(row, Column(v), out);
    }
  }
#pragma unroll
  for (int v = 0; v < kBackward; ++v) {
    if (Column(v) < x.cols) StoreFloats(partials + blockIdx.x * x.cols + Column(v), d_weight[v]);
  }
}

}  // namespace temper::kernels::rms_norm

#endif  // TEMPER_KERNELS_RMS_NORM_CUH_
