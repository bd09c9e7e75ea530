// Tiles in shared memory and in a warpgroup's registers, and wgmma between them.
#ifndef TEMPER_KERNELS_HOPPER_TILES_CUH_
#define TEMPER_KERNELS_HOPPER_TILES_CUH_

#include "kernels/hopper/descriptor.cuh"

namespace temper::kernels::hopper {

// bf16, as panels of 64 columns that TMA has swizzled in blocks of 8 rows.
template <int kRows, int kCols>
struct alignas(kSwizzleBytes) SharedTile {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  uint16_t elements[kRows * kCols];

  // Matrix descriptors for step `step` of a sum along the tile's rows, from row `first` on, and of
  // a sum down its columns.
  TEMPER_DEVICE uint64_t AlongRows(int first, int step) const {
    const int col = step * kStepDepth;
    return Descriptor(first * kPanelRowBytes, col / kPanelCols * kPanelBytes + col % kPanelCols * 2,
                      16);
  }
  TEMPER_DEVICE uint64_t DownColumns(int step) const {
    return Descriptor(0, step * kStepDepth * kPanelRowBytes, kPanelBytes);
  }

 private:
  TEMPER_DEVICE uint64_t Descriptor(int start, int step_bytes, int panel_bytes) const {
    return MatrixDescriptor(DescriptorStart(SharedAddress(elements) + start), step_bytes,
                            panel_bytes);
  }
};

// 64 rows of fp32. A thread holds two rows, and two neighbouring columns in every eight.
template <int kCols>
struct Accumulator {
  static constexpr int kSize = kCols / 2;
  float values[kSize];

  TEMPER_DEVICE float& operator[](int i) { return values[i]; }
  TEMPER_DEVICE float operator[](int i) const { return values[i]; }

  // Keeps the compiler from moving the values' uses across a wgmma's start or end.
  TEMPER_DEVICE void Pin() {
#pragma unroll
    for (float& value : values) PinRegister(value);
  }
};

// Which of its thread's two rows element i is in, and that row.
TEMPER_DEVICE constexpr int HalfOf(int i) { return i / 2 % 2; }
TEMPER_DEVICE int RowOf(int half) {
  return threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4 + 8 * half;
}

// Sets to minus infinity the scores on one side of the diagonal on which column = row + shift.
template <bool kAbove, int kCols>
TEMPER_DEVICE void Mask(Accumulator<kCols>& scores, int shift) {
  const int diagonal = RowOf(0) + shift - threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    const int place = i / 4 * 8 + i % 2 - 8 * HalfOf(i);
    if (kAbove ? place > diagonal : place < diagonal) scores[i] = -INFINITY;
  }
}

// An accumulator rounded to bf16, which is also the layout of a wgmma's left operand.
template <int kCols>
struct RegisterOperand {
  static constexpr int kSize = kCols / 4;
  uint32_t pairs[kSize];

  TEMPER_DEVICE void Round(const Accumulator<kCols>& x) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) pairs[i] = PackPair(x[2 * i], x[2 * i + 1]);
  }
  TEMPER_DEVICE void Pin() {
#pragma unroll
    for (uint32_t& pair : pairs) PinRegister(pair);
  }
};

// Starts sums = a b^T, for the 64 rows of `a` from `first` on.
template <int kCols, int kRows, int kDepth>
TEMPER_DEVICE void StartGemm(const SharedTile<kRows, kDepth>& a, int first,
                             const SharedTile<kCols, kDepth>& b, Accumulator<kCols>& sums) {
  BeginWgmmas();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth; ++step) {
    WgmmaFromShared<kCols, false, false>(sums.values, a.AlongRows(first, step),
                                         b.AlongRows(0, step), step > 0);
  }
  CommitWgmmas();
}

// Starts sums += a b.
template <int kCols, int kDepth>
TEMPER_DEVICE void StartAdding(RegisterOperand<kDepth>& a, const SharedTile<kDepth, kCols>& b,
                               Accumulator<kCols>& sums) {
  a.Pin();
  sums.Pin();
  BeginWgmmas();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth; ++step) {
    WgmmaFromRegisters<kCols, true>(sums.values, a.pairs + 4 * step, b.DownColumns(step), true);
  }
  CommitWgmmas();
}

// Waits for all but the latest kRunning GEMMs, which makes `results` readable.
template <int kRunning = 0, typename... Results>
TEMPER_DEVICE void Finish(Results&... results) {
  WaitForWgmmas<kRunning>();
  (results.Pin(), ...);
}

// Writes the first `rows` rows of x, each times its thread's factor, at (first_row, first_col).
// Neighbouring threads swap a pair, so that each writes 8 bytes and each row gets whole sectors.
template <int kCols>
TEMPER_DEVICE void StoreRows(const Accumulator<kCols>& x, const FloatArray<2>& factors, int rows,
                             const Matrix& to, int first_row, int first_col) {
  const bool odd = threadIdx.x % 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint2* out = Address<uint2>(to, first_row + RowOf(half),
                                first_col + (odd ? 8 : 0) + threadIdx.x % 4 / 2 * 4);
#pragma unroll
    for (int block = 0; block < kCols / 16; ++block) {
      const int i = 8 * block + 2 * half;
      const uint32_t left = PackPair(x[i] * factors[half], x[i + 1] * factors[half]);
      const uint32_t right = PackPair(x[i + 4] * factors[half], x[i + 5] * factors[half]);
      const uint32_t other = __shfl_xor_sync(kWholeWarp, odd ? left : right, 1);
      if (RowOf(half) < rows) out[4 * block] = odd ? uint2{other, right} : uint2{left, other};
    }
  }
}

}  // namespace temper::kernels::hopper

#endif  // TEMPER_KERNELS_HOPPER_TILES_CUH_
