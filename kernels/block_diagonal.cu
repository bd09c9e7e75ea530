// Joins the B matrices of LoRA's parts, so that one GEMM serves them all. A thread writes a vector.
#include "kernels/block_diagonal.h"
#include "kernels/device.cuh"

namespace temper::kernels {
namespace {

__global__ void BlockDiagonalKernel(DiagonalBlocks blocks, Matrix out) {
  FollowPrevious();
  const auto [row, col] = ThisVector(out);
  if (row >= out.rows) return;
  Floats x = {};
#pragma unroll
  for (int b = 0; b < kMaxDiagonalBlocks; ++b) {
    const Matrix& block = blocks.matrices[b];
    const int64_t own_row = row - blocks.first_rows[b];
    if (own_row < 0 || own_row >= block.rows) continue;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const int64_t own_col = col + i - b * block.cols;
      if (own_col < 0 || own_col >= block.cols) continue;
      x[i] = LowHalf(*Address<uint16_t>(block, own_row, own_col));
    }
  }
  Store(out, row, col, x);
}

}  // namespace

void BlockDiagonal(const DiagonalBlocks& blocks, Matrix out, cudaStream_t stream) {
  Launch(BlockDiagonalKernel, {BlocksForVectors(out), kBlock, stream}, blocks, out);
}

}  // namespace temper::kernels
