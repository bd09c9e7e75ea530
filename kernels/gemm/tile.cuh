// A tile of 128 x 256, as the dense and the grouped GEMMs multiply it and hand it to their
// epilogues.
#ifndef TEMPER_KERNELS_GEMM_TILE_CUH_
#define TEMPER_KERNELS_GEMM_TILE_CUH_

#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/tiles.cuh"

namespace temper::kernels::gemm {

using namespace hopper;

inline constexpr int kTileRows = 2 * kGroupRows;
inline constexpr int kSideCols =
    2 * kPanelCols;  // A tile is two sides, which need not be adjacent.
inline constexpr int kTileCols = 2 * kSideCols;
inline constexpr int kPanelVectors = kPanelCols / kVector;

// How b is stored: with a row for each column of the result, or for each term of the sums.
enum class Right : uint8_t { kTransposed, kPlain };

// Half a tile: the same panel of both sides. Vectors are swizzled to spare the banks.
struct HalfTile {
  uint4 vectors[2][kTileRows][kPanelVectors];

  TEMPER_DEVICE uint4& At(int side, int row, int vector) {
    return vectors[side][row][vector ^ row % kPanelVectors];
  }
};

using LeftTile = SharedTile<kTileRows, kPanelCols>;
template <Right kRight>
using RightTile =
    std::conditional_t<kRight == Right::kTransposed, SharedTile<kTileCols, kPanelCols>,
                       SharedTile<kPanelCols, kTileCols>>;

template <Right kRight>
TEMPER_DEVICE void StartStep(const LeftTile& a, const RightTile<kRight>& b, int group, bool add,
                             Accumulator<kTileCols>& sums) {
  constexpr bool kAlongRows = kRight == Right::kTransposed;
  BeginWgmmas();
#pragma unroll
  for (int step = 0; step < kPanelCols / kStepDepth; ++step) {
    WgmmaFromShared<kTileCols, false, !kAlongRows>(
        sums.values, a.AlongRows(group * kGroupRows, step),
        kAlongRows ? b.AlongRows(0, step) : b.DownColumns(step), add || step > 0);
  }
  CommitWgmmas();
}

template <int kHalf>
TEMPER_DEVICE RegisterOperand<kSideCols> RoundHalf(const Accumulator<kTileCols>& sums) {
  constexpr int kPanelPairs = kPanelCols / 4;
  RegisterOperand<kSideCols> half;
#pragma unroll
  for (int i = 0; i < half.kSize; ++i) {
    const int pair = (i / kPanelPairs * 2 + kHalf) * kPanelPairs + i % kPanelPairs;
    half.pairs[i] = PackPair(sums[2 * pair], sums[2 * pair + 1]);
  }
  return half;
}

// Leaves a warpgroup's rows of a half in one of `shared.half`, whose ring is `shared.halves`.
template <typename Shared>
TEMPER_DEVICE void HandOver(Shared& shared, uint32_t half, int group,
                            const RegisterOperand<kSideCols>& x) {
  const int lane = threadIdx.x % kWarp;
  const int row = group * kGroupRows + threadIdx.x % kWarpgroup / kWarp * 16 + lane % 16;
  HalfTile& to = shared.half[half % std::size(shared.half)];
  shared.halves.empty.WaitForPrevious(half);
#pragma unroll
  for (int square = 0; square < kSideCols / 16; ++square) {
    StoreMatrices<false>(&to.At(square / 4, row, square % 4 * 2 + lane / 16), x.pairs + 4 * square);
  }
  shared.halves.Fill(half);
}

TEMPER_DEVICE bool Holds(const Matrix& m, int row, int col) {
  return row < static_cast<int>(m.rows) && col < static_cast<int>(m.cols);
}

// Results stream past the L2 cache, which the operands need.
TEMPER_DEVICE void Write(const Matrix& m, int row, int col, uint4 bits) {
  __stcs(Address(m, row, col), bits);
}

}  // namespace temper::kernels::gemm

#endif  // TEMPER_KERNELS_GEMM_TILE_CUH_
