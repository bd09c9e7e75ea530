// Kernels on flat vectors: sums, rounding and random values.
#include "kernels/seeded_normal.h"
#include "kernels/stretches.cuh"
#include "kernels/vectors.h"

namespace temper::kernels {
namespace {

constexpr int kBatch = 4;  // Loads that a summing thread has in flight.

// Sums of a few elements are fp32, and everything above them fp64.
template <int kWidth, bool kSquare>
__global__ void __launch_bounds__(kBlock) SumKernel(const float* x, int64_t size, double* sums) {
  using Values = Lanes<float, kWidth>;
  __shared__ double warp_sums[kWarp];
  constexpr int64_t kTile = kBlock * kBatch * kWidth;
  double sum = 0;
  for (int64_t first = blockIdx.x * kTile; first < size; first += gridDim.x * kTile) {
    Values values[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int64_t i = first + (b * kBlock + threadIdx.x) * kWidth;
      if (i < size) values[b] = Values::At(x + i);
    }
    float part = 0;
#pragma unroll
    for (const Values& v : values) {
      for (int i = 0; i < kWidth; ++i) part += kSquare ? v[i] * v[i] : v[i];
    }
    sum += part;
  }
  sum = BlockSum(sum, warp_sums);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void AddBlockSumsKernel(const double* sums, int count, double scale, double* total) {
  __shared__ double warp_sums[kWarp];
  double sum = 0;
  for (int i = threadIdx.x; i < count; i += kBlock) sum += sums[i];
  sum = BlockSum(sum, warp_sums);
  if (threadIdx.x == 0) *total += scale * sum;
}

template <bool kSquare>
void Sum(const float* x, int64_t size, double scale, double* total, Partials partials,
         cudaStream_t stream) {
  auto* sums = reinterpret_cast<double*>(partials.data);
  int count = 0;
  const auto launch = [&](auto width, int64_t first, int64_t length) {
    const auto kernel = SumKernel<width(), kSquare>;
    const int64_t tiles = DivideUp(length, kBlock * kBatch * width());
    // Up to three stretches share the memory, and a sum takes two floats.
    const unsigned blocks = ResidentBlocks(kernel, kBlock, std::min(tiles, partials.size / 6));
    kernel<<<blocks, kBlock, 0, stream>>>(x + first, length, sums + count);
    count += blocks;
  };
  ForEachStretch(size, launch, x);
  AddBlockSumsKernel<<<1, kBlock, 0, stream>>>(sums, count, scale, total);
}

__global__ void RoundToBf16Kernel(const float* x, int64_t size, uint16_t* y) {
  if (const int64_t i = ThreadInGrid(); i < size) y[i] = ToBf16(x[i]);
}

__global__ void FillNormalKernel(void* x, bool bf16, int64_t size, uint64_t seed, int64_t first,
                                 float deviation) {
  const int64_t i = ThreadInGrid();
  if (i >= size) return;
  const float value = deviation * SeededNormal(seed, first + i);
  if (bf16) {
    static_cast<uint16_t*>(x)[i] = ToBf16(value);
  } else {
    static_cast<float*>(x)[i] = value;
  }
}

}  // namespace

void AddSum(const float* x, int64_t size, double* total, Partials partials, cudaStream_t stream) {
  Sum<false>(x, size, 1, total, partials, stream);
}

void AddSquares(const float* x, int64_t size, double scale, double* total, Partials partials,
                cudaStream_t stream) {
  Sum<true>(x, size, scale, total, partials, stream);
}

void RoundToBf16(const float* x, int64_t size, uint16_t* y, cudaStream_t stream) {
  if (size == 0) return;
  RoundToBf16Kernel<<<DivideUp(size, kBlock), kBlock, 0, stream>>>(x, size, y);
}

void FillNormal(void* x, bool bf16, int64_t size, uint64_t seed, int64_t first, float deviation,
                cudaStream_t stream) {
  if (size == 0) return;
  FillNormalKernel<<<DivideUp(size, kBlock), kBlock, 0, stream>>>(x, bf16, size, seed, first,
                                                                  deviation);
}

}  // namespace temper::kernels
