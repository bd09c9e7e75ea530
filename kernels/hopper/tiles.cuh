// Tiles in shared memory and in a warpgroup's registers, and Hopper's products between them.
#ifndef TEMPER_KERNELS_HOPPER_TILES_CUH_
#define TEMPER_KERNELS_HOPPER_TILES_CUH_

#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/util.hpp>
#include <tuple>
#include <utility>

#include "kernels/device.cuh"

#define TEMPER_INLINE __device__ __forceinline__

namespace temper::kernels::hopper {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kGroupRows = 64;  // Of a warpgroup's product.
inline constexpr int kStepDepth = 16;  // Of one instruction's sum.
inline constexpr int kPanelCols = 64;
inline constexpr int kPanelRowBytes = kPanelCols * 2;

// bf16, as panels of 64 columns that the copy engine has swizzled in blocks of 8 rows.
template <int kRows, int kCols>
struct alignas(8 * kPanelRowBytes) SharedTile {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  uint16_t elements[kRows * kCols];

  // Matrix descriptors for step `step` of a sum along the tile's rows, from row `first` on, and of
  // a sum down its columns.
  TEMPER_INLINE uint64_t AlongRows(int first, int step) const {
    const int col = step * kStepDepth;
    return Descriptor(first * kPanelRowBytes, col / kPanelCols * kPanelBytes + col % kPanelCols * 2,
                      16);
  }
  TEMPER_INLINE uint64_t DownColumns(int step) const {
    return Descriptor(0, step * kStepDepth * kPanelRowBytes, kPanelBytes);
  }

 private:
  TEMPER_INLINE uint64_t Descriptor(int start, int step_bytes, int panel_bytes) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kBlockStride = uint64_t{8 * kPanelRowBytes / 16} << 32;
    const uint32_t address = (cute::cast_smem_ptr_to_uint(elements) + start) % (1 << 18) / 16;
    return kSwizzle128 | kBlockStride | (address + (step_bytes / 16 + (panel_bytes / 16 << 16)));
  }
};

// 64 rows of fp32. A thread holds two rows, and two neighbouring columns in every eight.
template <int kCols>
struct Sums {
  static constexpr int kSize = kCols / 2;
  float values[kSize];

  TEMPER_INLINE float& operator[](int i) { return values[i]; }
  TEMPER_INLINE float operator[](int i) const { return values[i]; }

  // Keeps the compiler from moving the values' uses across a product's start or end.
  TEMPER_INLINE void Pin() {
#pragma unroll
    for (float& value : values) cute::warpgroup_fence_operand(value);
  }
};

// Which of its thread's two rows element i is in, and that row.
TEMPER_INLINE constexpr int HalfOf(int i) { return i / 2 % 2; }
TEMPER_INLINE int RowOf(int half) {
  return threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4 + 8 * half;
}

// Sets to minus infinity the scores on one side of the diagonal on which column = row + shift.
template <bool kAbove, int kCols>
TEMPER_INLINE void Mask(Sums<kCols>& scores, int shift) {
  const int diagonal = RowOf(0) + shift - threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    const int place = i / 4 * 8 + i % 2 - 8 * HalfOf(i);
    if (kAbove ? place > diagonal : place < diagonal) scores[i] = -INFINITY;
  }
}

// Sums rounded to bf16, which is also the layout of a product's left factor.
template <int kCols>
struct Factor {
  static constexpr int kSize = kCols / 4;
  uint32_t pairs[kSize];

  TEMPER_INLINE void Round(const Sums<kCols>& x) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) pairs[i] = PackPair(x[2 * i], x[2 * i + 1]);
  }
  TEMPER_INLINE void Pin() {
#pragma unroll
    for (uint32_t& pair : pairs) cute::warpgroup_fence_operand(pair);
  }
};

namespace gmma = cute::SM90::GMMA;

template <int kCols, typename... For64And128And256>
using ByWidth = std::tuple_element_t<kCols / 128, std::tuple<For64And128And256...>>;

template <typename Instruction, int kCols, int... kIndices, typename... Operands>
TEMPER_INLINE void Issue(Sums<kCols>& sums, std::integer_sequence<int, kIndices...>, bool add,
                         Operands... operands) {
  Instruction::fma(operands..., sums.values[kIndices]...,
                   add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Starts sums = a b^T, for the 64 rows of `a` from `first` on.
template <int kCols, int kRows, int kDepth>
TEMPER_INLINE void StartProduct(const SharedTile<kRows, kDepth>& a, int first,
                                const SharedTile<kCols, kDepth>& b, Sums<kCols>& sums) {
  constexpr auto kK = gmma::Major::K;
  using Instruction = ByWidth<kCols, gmma::MMA_64x64x16_F32BF16BF16_SS<kK, kK>,
                              gmma::MMA_64x128x16_F32BF16BF16_SS<kK, kK>>;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth; ++step) {
    Issue<Instruction>(sums, std::make_integer_sequence<int, kCols / 2>{}, step > 0,
                       a.AlongRows(first, step), b.AlongRows(0, step));
  }
  cute::warpgroup_commit_batch();
}

// Starts sums += a b.
template <int kCols, int kDepth>
TEMPER_INLINE void StartAdding(Factor<kDepth>& a, const SharedTile<kDepth, kCols>& b,
                               Sums<kCols>& sums) {
  constexpr auto kK = gmma::Major::K;
  constexpr auto kMn = gmma::Major::MN;
  using Instruction = ByWidth<kCols, gmma::MMA_64x64x16_F32BF16BF16_RS<kK, kMn>,
                              gmma::MMA_64x128x16_F32BF16BF16_RS<kK, kMn>,
                              gmma::MMA_64x256x16_F32BF16BF16_RS<kK, kMn>>;
  a.Pin();
  sums.Pin();
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth; ++step) {
    const uint32_t* pairs = a.pairs + 4 * step;
    Issue<Instruction>(sums, std::make_integer_sequence<int, kCols / 2>{}, true, pairs[0], pairs[1],
                       pairs[2], pairs[3], b.DownColumns(step));
  }
  cute::warpgroup_commit_batch();
}

// Waits for all but the latest kRunning products, which makes `results` readable.
template <int kRunning = 0, typename... Results>
TEMPER_INLINE void Finish(Results&... results) {
  cute::warpgroup_wait<kRunning>();
  (results.Pin(), ...);
}

// Writes the first `rows` rows of x, each times its thread's factor, at (first_row, first_col).
// Neighbouring threads swap a pair, so that each writes 8 bytes and each row gets whole sectors.
template <int kCols>
TEMPER_INLINE void StoreRows(const Sums<kCols>& x, const FloatArray<2>& factors, int rows,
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
