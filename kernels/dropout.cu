// A thread takes one vector. The mask is drawn again wherever it is needed, and never stored.
#include "kernels/device.cuh"
#include "kernels/dropout.h"
#include "kernels/seeded_normal.h"

namespace temper::kernels {
namespace {

__device__ int32_t KeyOf(const DropoutRows& rows, int64_t row) {
  const int64_t index = rows.first + row;
  if (index >= rows.count) return 0;
  return rows.keys[rows.tokens == nullptr ? index : rows.tokens[index]];
}

__global__ void DropoutKernel(Matrix x, DropoutRows rows, uint32_t threshold, float scale,
                              uint64_t seed, bool add, Matrix y) {
  FollowPrevious();
  const auto [row, col] = ThisVector(y);
  if (row >= y.rows) return;
  const Floats in = Unpack(Load(x, row, col));
  Floats out = Unpack(LoadIf(add, y, row, col));
  const DropoutDraws draws(seed, KeyOf(rows, row));
  constexpr int kEach = DropoutDraws::kColumnsADraw;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    out[i] += in[i] * (draws.Bits(col / kEach + i / kEach, i % kEach) >= threshold ? scale : 0);
  }
  Store(y, row, col, out);
}

}  // namespace

void Dropout(Matrix x, DropoutRows rows, float rate, uint64_t seed, bool add, Matrix y,
             cudaStream_t stream) {
  if (y.rows == 0) return;
  Launch(DropoutKernel, {BlocksForVectors(y), kBlock, stream}, x, rows,
         DropoutDraws::Threshold(rate), 1 / (1 - rate), seed, add, y);
}

}  // namespace temper::kernels
