// out = a b, in tiles of 128 x 256. Two blocks form a cluster, take two tiles above each other, and
// each fetch half of b for both. Clusters claim their tiles from a counter, so a multiprocessor
// that is busy with something else claims fewer.
//
// In a block, one warp drives the copy engine. Two warpgroups multiply, and leave each tile,
// rounded to bf16, in shared memory. Three warps finish it from there while the next tile is
// multiplied, so what they read, compute and write takes no time from the tensor cores. There is
// room for half a tile; the other half waits in registers.
#ifndef TEMPER_KERNELS_PRODUCTS_PRODUCT_CUH_
#define TEMPER_KERNELS_PRODUCTS_PRODUCT_CUH_

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/tensor_map.h"
#include "kernels/products/products.h"

namespace temper::kernels::products {

using namespace hopper;

inline constexpr int kTileRows = 2 * kGroupRows;
inline constexpr int kSideCols =
    2 * kPanelCols;  // A tile is two sides, which need not be adjacent.
inline constexpr int kTileCols = 2 * kSideCols;
inline constexpr int kCluster = 2;
inline constexpr int kStages = 4;
inline constexpr int kGroupWarps = kWarpgroup / kWarp;
inline constexpr int kFinishers = kWarpgroup - kWarp;
inline constexpr int kThreads = 3 * kWarpgroup;
inline constexpr int kPanelVectors = kPanelCols / kVector;

// How b is stored: with a row for each column of the result, or for each term of the sums.
enum class Right : uint8_t { kTransposed, kPlain };

// Half a tile: the same panel of both sides. Vectors are swizzled to spare the banks.
struct HalfTile {
  uint4 vectors[2][kTileRows][kPanelVectors];

  TEMPER_INLINE uint4& At(int side, int row, int vector) {
    return vectors[side][row][vector ^ row % kPanelVectors];
  }
};

// The indices of a cluster's tiles, which its first block claims and sends to both. No reader is as
// many as kSlots tiles behind, since the buffers between them hold fewer.
class Claims {
 public:
  TEMPER_INLINE void Init() {
    for (auto& barrier : full_) barrier.init(1);
  }

  TEMPER_INLINE void Send(uint32_t n, uint32_t index) {
    for (uint32_t block = 0; block < kCluster; ++block) {
      full_[n % kSlots].arrive_and_expect_tx(sizeof(index), block);
      cute::store_shared_remote(index, cute::cast_smem_ptr_to_uint(&indices_[n % kSlots]),
                                cute::cast_smem_ptr_to_uint(&full_[n % kSlots]), block);
    }
  }

  TEMPER_INLINE uint32_t Read(uint32_t n) {
    full_[n % kSlots].wait(n / kSlots % 2);
    return *static_cast<volatile uint32_t*>(&indices_[n % kSlots]);
  }

 private:
  static constexpr int kSlots = 16;
  cutlass::arch::ClusterTransactionBarrier full_[kSlots];
  uint32_t indices_[kSlots];
};

// Tiles go band by band, and in a band column by column, so that those running at one time form a
// square whose operands stay in the L2 cache.
struct Tiling {
  static constexpr uint32_t kBand = 8;

  uint32_t* counter;
  uint32_t down;  // In clusters' tiles, as is the next.
  uint32_t across;
  int col_step;     // From a tile's first column to the next tile's.
  int second_side;  // From a tile's first column to that of its second side.
  int steps;        // Of a tile's sums.

  __host__ __device__ uint32_t size() const { return down * across; }

  // This block's first row and column.
  TEMPER_INLINE int2 Corner(uint32_t index) const {
    const uint32_t band_index = index / (kBand * across);
    const uint32_t height = min(kBand, down - band_index * kBand);
    const uint32_t within = index - band_index * kBand * across;
    const uint32_t row = band_index * kBand + within % height;
    const uint32_t col = band_index % 2 == 0 ? within / height : across - 1 - within / height;
    return {static_cast<int>((row * kCluster + cute::block_rank_in_cluster()) * kTileRows),
            static_cast<int>(col) * col_step};
  }
};

TEMPER_INLINE bool Holds(const Matrix& m, int row, int col) {
  return row < static_cast<int>(m.rows) && col < static_cast<int>(m.cols);
}

// Results stream past the L2 cache, which the factors need.
TEMPER_INLINE void Write(const Matrix& m, int row, int col, uint4 bits) {
  __stcs(Address(m, row, col), bits);
}

// A Finisher is given each pair of vectors of the result, one from each side, at the first's place:
//   Prefetch(row, col)            asks the L2 cache for what a panel's row needs,
//   Inputs Fetch(row, col)        loads what the pair needs,
//   Finish(row, col, pair, inputs) writes the outputs.
template <Right kRight, typename Finisher>
struct Product {
  using RightTile =
      std::conditional_t<kRight == Right::kTransposed, SharedTile<kTileCols, kPanelCols>,
                         SharedTile<kPanelCols, kTileCols>>;
  struct Shared {
    SharedTile<kTileRows, kPanelCols> a[kStages];
    RightTile b[kStages];
    HalfTile half;
    Ring<kStages> stages;
    Ring<1> halves;
    Claims claims;
  };

  CUtensorMap a;
  CUtensorMap b;
  Tiling tiling;
  Finisher finisher;

  // Run by one thread.
  TEMPER_INLINE void Load(Shared& shared) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    constexpr uint16_t kBothBlocks = 3;
    const int side = cute::block_rank_in_cluster();
    // Each cluster claims once more than it works, and the last claim of all resets the counter.
    const uint32_t last_claim = tiling.size() + gridDim.x / kCluster - 1;
    for (uint32_t n = 0, stage = 0;; ++n) {
      if (side == 0) shared.claims.Send(n, atomicInc(tiling.counter, last_claim));
      const uint32_t index = shared.claims.Read(n);
      if (index >= tiling.size()) return;
      const auto [row, first_col] = tiling.Corner(index);
      const int col = first_col + side * tiling.second_side;
      for (int step = 0; step < tiling.steps; ++step, ++stage) {
        const uint32_t slot = stage % kStages;
        const int depth = step * kPanelCols;
        shared.stages.WaitUntilEmpty(stage);
        shared.stages.full[slot].arrive_and_expect_tx(sizeof(shared.a[0]) + sizeof(shared.b[0]));
        auto* full = reinterpret_cast<uint64_t*>(&shared.stages.full[slot]);
        uint16_t* to = shared.b[slot].elements + side * kSideCols * kPanelCols;
        using Multicast = cute::SM90_TMA_LOAD_MULTICAST_2D;
        if constexpr (kRight == Right::kTransposed) {
          Multicast::copy(&b, full, kBothBlocks, kHint, to, depth, col);
        } else {
          Multicast::copy(&b, full, kBothBlocks, kHint, to, col, depth);
          Multicast::copy(&b, full, kBothBlocks, kHint, to + kPanelCols * kPanelCols,
                          col + kPanelCols, depth);
        }
        cute::SM90_TMA_LOAD_2D::copy(&a, full, kHint, &shared.a[slot], depth, row);
      }
    }
  }

  TEMPER_INLINE void Multiply(Shared& shared, int group) const {
    Sums<kTileCols> sums;
    Factor<kSideCols> waiting = {};
    uint32_t n = 0;
    for (uint32_t stage = 0; Uniform(shared.claims.Read(n)) < tiling.size(); ++n) {
      for (int step = 0; step < tiling.steps; ++step, ++stage) {
        shared.stages.WaitUntilFull(stage);
        StartStep(shared, stage % kStages, group, step > 0, sums);
        if (step > 0) {
          cute::warpgroup_wait<1>();
          ReleaseStage(shared, stage - 1);
        }
        if (n > 0 && step == tiling.steps / 2) HandOver(shared, 2 * n - 1, group, waiting);
      }
      Finish(sums);
      ReleaseStage(shared, stage - 1);
      HandOver(shared, 2 * n, group, RoundHalf<0>(sums));
      waiting = RoundHalf<1>(sums);
    }
    if (n > 0) HandOver(shared, 2 * n - 1, group, waiting);
  }

  TEMPER_INLINE void FinishTiles(Shared& shared) const {
    constexpr int kRowsAtOnce = kFinishers / kPanelVectors;
    const int thread = threadIdx.x % kWarpgroup;
    const int vector = thread % kPanelVectors;
    for (uint32_t half = 0;; ++half) {
      const uint32_t index = shared.claims.Read(half / 2);
      if (index >= tiling.size()) return;
      const auto [first_row, tile_col] = tiling.Corner(index);
      const int first_col = tile_col + half % 2 * kPanelCols;
      const int col = first_col + vector * kVector;
      for (int row = thread; row < kTileRows; row += kFinishers) {
        finisher.Prefetch(first_row + row, first_col);
      }
      auto next = finisher.Fetch(first_row + thread / kPanelVectors, col);
      shared.halves.WaitUntilFull(half);
      for (int row = thread / kPanelVectors; row < kTileRows; row += kRowsAtOnce) {
        const auto inputs = next;
        if (row + kRowsAtOnce < kTileRows)
          next = finisher.Fetch(first_row + row + kRowsAtOnce, col);
        const uint4 pair[2] = {shared.half.At(0, row, vector), shared.half.At(1, row, vector)};
        finisher.Finish(first_row + row, col, pair, inputs);
      }
      shared.halves.Release(half);
    }
  }

 private:
  static TEMPER_INLINE void StartStep(const Shared& shared, uint32_t slot, int group, bool add,
                                      Sums<kTileCols>& sums) {
    constexpr bool kAlongRows = kRight == Right::kTransposed;
    using Instruction =
        gmma::MMA_64x256x16_F32BF16BF16_SS<gmma::Major::K,
                                           kAlongRows ? gmma::Major::K : gmma::Major::MN>;
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kPanelCols / kStepDepth; ++step) {
      Issue<Instruction>(
          sums, std::make_integer_sequence<int, kTileCols / 2>{}, add || step > 0,
          shared.a[slot].AlongRows(group * kGroupRows, step),
          kAlongRows ? shared.b[slot].AlongRows(0, step) : shared.b[slot].DownColumns(step));
    }
    cute::warpgroup_commit_batch();
  }

  // A stage is refilled by both blocks, so each warp tells both.
  static TEMPER_INLINE void ReleaseStage(Shared& shared, uint32_t stage) {
    const uint32_t lane = threadIdx.x % kWarp;
    shared.stages.empty[stage % kStages].arrive(lane % kCluster, lane < kCluster);
  }

  template <int kHalf>
  static TEMPER_INLINE Factor<kSideCols> RoundHalf(const Sums<kTileCols>& sums) {
    constexpr int kPanelPairs = kPanelCols / 4;
    Factor<kSideCols> half;
#pragma unroll
    for (int i = 0; i < half.kSize; ++i) {
      const int pair = (i / kPanelPairs * 2 + kHalf) * kPanelPairs + i % kPanelPairs;
      half.pairs[i] = PackPair(sums[2 * pair], sums[2 * pair + 1]);
    }
    return half;
  }

  static TEMPER_INLINE void HandOver(Shared& shared, uint32_t half, int group,
                                     const Factor<kSideCols>& x) {
    const int lane = threadIdx.x % kWarp;
    const int row = group * kGroupRows + threadIdx.x % kWarpgroup / kWarp * 16 + lane % 16;
    shared.halves.WaitUntilEmpty(half);
#pragma unroll
    for (int square = 0; square < kSideCols / 16; ++square) {
      const uint32_t* pairs = x.pairs + 4 * square;
      uint4& to = shared.half.At(square / 4, row, square % 4 * 2 + lane / 16);
      cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                    reinterpret_cast<cute::uint128_t&>(to));
    }
    shared.halves.Fill(half);
  }
};

template <typename Pass>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    ProductKernel(const __grid_constant__ Pass pass) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.stages.Init(1, kCluster * 2 * kGroupWarps);
    shared.halves.Init(2 * kGroupWarps * kWarp, kFinishers);
    shared.claims.Init();
    cute::prefetch_tma_descriptor(&pass.a);
    cute::prefetch_tma_descriptor(&pass.b);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  FollowPrevious();
  const int warp = Uniform(threadIdx.x / kWarp);
  if (warp < 2 * kGroupWarps) {
    cutlass::arch::warpgroup_reg_alloc<200>();
    pass.Multiply(shared, warp / kGroupWarps);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<104>();
    if (warp < kThreads / kWarp - 1) {
      pass.FinishTiles(shared);
    } else if (FirstLane()) {
      pass.Load(shared);
    }
  }
  // The other block may still signal to this one's barriers.
  __syncwarp();
  cute::cluster_sync();
}

// The first sides cover `cols` columns, `col_step` apart.
template <Right kRight, typename Finisher>
void Multiply(const Matrix& a, const Matrix& b, int cols, int col_step, int second_side,
              const Finisher& finisher, const ProductQueue& queue) {
  using Pass = Product<kRight, Finisher>;
  constexpr int kBytes = sizeof(typename Pass::Shared);
  static_assert(kBytes <= 227 << 10);
  const Pass pass = {
      .a = PanelMap(a, kTileRows),
      .b = PanelMap(b, kRight == Right::kTransposed ? kSideCols : kPanelCols),
      .tiling = {.counter = queue.counter,
                 .down = static_cast<uint32_t>(DivideUp(a.rows, kCluster * kTileRows)),
                 .across = static_cast<uint32_t>(DivideUp(cols, col_step)),
                 .col_step = col_step,
                 .second_side = second_side,
                 .steps = static_cast<int>(DivideUp(a.cols, kPanelCols))},
      .finisher = finisher};
  const unsigned clusters = std::min<unsigned>(
      pass.tiling.size(), DeviceAttribute(cudaDevAttrMultiProcessorCount) / kCluster);
  cudaFuncSetAttribute(ProductKernel<Pass>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  Launch(ProductKernel<Pass>, {clusters * kCluster, kThreads, queue.stream, kBytes}, pass);
}

}  // namespace temper::kernels::products

#endif  // TEMPER_KERNELS_PRODUCTS_PRODUCT_CUH_
