// Sums down columns, in an order that the sizes alone decide.
#include "kernels/column_sums.h"
#include "kernels/device.cuh"

namespace temper::kernels {
namespace {

constexpr int kRowsPerStrip = 64;

// A block takes 32 columns, and each of its 32 warps every 32nd row.
__global__ void __launch_bounds__(kWarp* kWarp)
    AddPartialSumsKernel(const float* partials, int rows, int cols, float* total,
                         float* second_total) {
  FollowPrevious();
  __shared__ float sums[kWarp][kWarp + 1];
  partials += int64_t{blockIdx.y} * rows * cols;
  const int first_col = blockIdx.x * kWarp;
  float sum = 0;
  if (first_col + threadIdx.x < cols) {
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < rows; row += kWarp) {
      sum += partials[row * cols + first_col + threadIdx.x];
    }
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  sum = WarpSum(sums[threadIdx.x][threadIdx.y]);
  if (threadIdx.x == 0 && first_col + threadIdx.y < cols) {
    (blockIdx.y == 0 ? total : second_total)[first_col + threadIdx.y] += sum;
  }
}

__global__ void ColumnSumsKernel(Matrix x, float* partials) {
  FollowPrevious();
  const int64_t col = ThreadInGrid() * kVector;
  if (col >= x.cols) return;
  Floats sum = {};
#pragma unroll 8
  for (int64_t row = blockIdx.y; row < x.rows; row += gridDim.y) {
    const Floats values = Unpack(Load(x, row, col));
    for (int i = 0; i < kVector; ++i) sum[i] += values[i];
  }
  for (int i = 0; i < kVector; ++i) {
    if (col + i < x.cols) partials[blockIdx.y * x.cols + col + i] = sum[i];
  }
}

}  // namespace

void AddPartialSums(const float* partials, int rows, int cols, float* total, float* second_total,
                    cudaStream_t stream) {
  if (total == nullptr) return;
  const dim3 grid(DivideUp(cols, kWarp), second_total == nullptr ? 1 : 2);
  Launch(AddPartialSumsKernel, {grid, dim3(kWarp, kWarp), stream}, partials, rows, cols, total,
         second_total);
}

void AddColumnSums(Matrix x, float* total, Partials partials, cudaStream_t stream) {
  constexpr int kThreads = 64;
  const int strips = std::min(DivideUp(x.rows, kRowsPerStrip), partials.size / x.cols);
  const dim3 grid(DivideUp(x.cols, kThreads * kVector), strips);
  Launch(ColumnSumsKernel, {grid, kThreads, stream}, x, partials.data);
  AddPartialSums(partials.data, strips, x.cols, total, nullptr, stream);
}

}  // namespace temper::kernels
