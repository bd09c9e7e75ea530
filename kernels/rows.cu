// Kernels that move whole rows: the embedding, and the choice of supervised tokens.
#include "kernels/device.cuh"
#include "kernels/rows.h"

namespace temper::kernels {
namespace {

// A thread moves the same vector of this many rows, to keep enough loads in flight.
constexpr int kRows = 4;

__global__ void GatherRowsKernel(Matrix x, const int32_t* sources, int64_t count, Matrix y) {
  const auto [group, col] = ThisVector(y);
  uint4 bits[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = group * kRows + r;
    const int64_t source = row >= count ? -1 : sources == nullptr ? row : sources[row];
    bits[r] = LoadIf(source >= 0, x, source, col);
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (group * kRows + r < y.rows) *Address(y, group * kRows + r, col) = bits[r];
  }
}

// One thread adds up all the rows of an id, so the table needs no atomics.
__global__ void AddRowsByIdKernel(Matrix x, RowRuns runs, int64_t first_id, int64_t ids,
                                  float* table) {
  const auto [run, col] = ThisVector(x);
  if (run >= runs.count) return;
  const int first = runs.starts[run];
  const int end = runs.starts[run + 1];
  const int64_t row = runs.ids[runs.rows[first]] - first_id;
  if (row < 0 || row >= ids) return;
  float* target = table + row * x.cols + col;
  Floats sum = LoadFloats(target);
#pragma unroll 4
  for (int i = first; i < end; ++i) {
    const Floats values = Unpack(Load(x, runs.rows[i], col));
    for (int c = 0; c < kVector; ++c) sum[c] += values[c];
  }
  StoreFloats(target, sum);
}

__global__ void ScaleRowsKernel(Matrix x, float factor) {
  const int64_t row = ThreadInGrid() / x.cols;
  if (row >= x.rows) return;
  uint16_t& element = *Address<uint16_t>(x, row, ThreadInGrid() - row * x.cols);
  element = ToBf16(LowHalf(element) * factor);
}

}  // namespace

void CopyRows(Matrix x, Matrix y, cudaStream_t stream) {
  GatherRows(x, nullptr, y.rows, y, stream);
}

void GatherRows(Matrix x, const int32_t* sources, int64_t count, Matrix y, cudaStream_t stream) {
  if (y.rows == 0) return;
  const unsigned blocks = BlocksForVectors({.rows = DivideUp(y.rows, kRows), .cols = y.cols});
  GatherRowsKernel<<<blocks, kBlock, 0, stream>>>(x, sources, std::min(count, y.rows), y);
}

void AddRowsById(Matrix x, RowRuns runs, int64_t first_id, int64_t ids, float* table,
                 cudaStream_t stream) {
  if (runs.count == 0) return;
  const unsigned blocks = BlocksForVectors({.rows = runs.count, .cols = x.cols});
  AddRowsByIdKernel<<<blocks, kBlock, 0, stream>>>(x, runs, first_id, ids, table);
}

void ScaleRows(Matrix x, float factor, cudaStream_t stream) {
  if (x.rows * x.cols == 0) return;
  ScaleRowsKernel<<<DivideUp(x.rows * x.cols, kBlock), kBlock, 0, stream>>>(x, factor);
}

}  // namespace temper::kernels
