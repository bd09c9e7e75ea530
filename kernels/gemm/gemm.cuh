// out = a b, in tiles of 128 x 256. Two blocks form a cluster, take two tiles above each other, and
// each fetch half of b for both. Clusters claim their tiles from a counter, so an SM
// that is busy with something else claims fewer.
//
// In a block, one warp drives TMA. Two warpgroups multiply, and leave each tile,
// rounded to bf16, in shared memory. Three epilogue warps finish it from there while the next tile
// is multiplied, so what they read, compute and write takes no time from the tensor cores. There is
// room for half a tile, and the other half waits in registers; or for a whole one, in place of a
// stage of the operands.
//
// LoRA's term is a second pair of operands, which only the loading warp tells from the first.
#ifndef TEMPER_KERNELS_GEMM_GEMM_CUH_
#define TEMPER_KERNELS_GEMM_GEMM_CUH_

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/tile.cuh"

namespace temper::kernels::gemm {

inline constexpr int kCluster = 2;
inline constexpr int kEpilogueThreads = kWarpgroup - kWarp;
inline constexpr int kThreads = 3 * kWarpgroup;
inline constexpr int kRegisters = 168;  // Of each thread at the start.

// The indices of a cluster's tiles, which its first block claims and sends to both. No reader is as
// many as kSlots tiles behind, since the buffers between them hold fewer.
class Claims {
 public:
  TEMPER_DEVICE void Init() { full_.Init(1); }

  TEMPER_DEVICE void Send(uint32_t n, uint32_t index) {
    for (uint32_t block = 0; block < kCluster; ++block) {
      SendToBlock(indices_[n % kSlots], index, full_.barrier(n), block);
    }
  }

  TEMPER_DEVICE uint32_t Read(uint32_t n) {
    full_.Wait(n);
    return *static_cast<volatile uint32_t*>(&indices_[n % kSlots]);
  }

 private:
  static constexpr int kSlots = 16;
  Event<kSlots> full_;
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
  int first_steps;  // Those from the first pair of operands.

  __host__ __device__ uint32_t size() const { return down * across; }

  // This block's first row and column.
  TEMPER_DEVICE int2 Corner(uint32_t index) const {
    const uint32_t band_index = index / (kBand * across);
    const uint32_t height = min(kBand, down - band_index * kBand);
    const uint32_t within = index - band_index * kBand * across;
    const uint32_t row = band_index * kBand + within % height;
    const uint32_t col = band_index % 2 == 0 ? within / height : across - 1 - within / height;
    return {static_cast<int>((row * kCluster + BlockInCluster()) * kTileRows),
            static_cast<int>(col) * col_step};
  }
};

// An Epilogue is given each pair of vectors of the result, one from each side, at the first's
// place:
//   Prefetch(row, col)            asks the L2 cache for what a panel's row needs,
//   Inputs Fetch(row, col)        loads what the pair needs,
//   Finish(row, col, pair, inputs) writes the outputs.
// kTerm says how the second pair's b is stored.
template <Right kRight, typename Epilogue, Right kTerm = kRight, int kHalves = 1>
struct Gemm {
  static constexpr int kStages = 5 - kHalves;
  static constexpr int kMultiplyingRegisters = 200;

  struct Shared {
    LeftTile a[kStages];
    RightTile<kRight> b[kStages];
    HalfTile half[kHalves];
    Ring<kStages> stages;
    Ring<kHalves> halves;
    Claims claims;
  };

  CUtensorMap a[2];
  CUtensorMap b[2];
  Tiling tiling;
  Epilogue epilogue;

  // Whether the kernel can end at once. The whole block calls.
  TEMPER_DEVICE bool Needless() const { return false; }

  // Run by one thread.
  TEMPER_DEVICE void Load(Shared& shared) const {
    constexpr uint16_t kBothBlocks = 3;
    const int side = BlockInCluster();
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
        const int pair = step < tiling.first_steps ? 0 : 1;
        const int depth = (step - pair * tiling.first_steps) * kPanelCols;
        shared.stages.empty.WaitForPrevious(stage);
        uint64_t& full = shared.stages.full.barrier(stage);
        ArriveExpecting(full, sizeof(shared.a[0]) + sizeof(shared.b[0]));
        uint16_t* to = shared.b[slot].elements + side * kSideCols * kPanelCols;
        if ((pair == 0 ? kRight : kTerm) == Right::kTransposed) {
          MulticastBox(to, b[pair], {depth, col}, full, kBothBlocks);
        } else {
          MulticastBox(to, b[pair], {col, depth}, full, kBothBlocks);
          MulticastBox(to + kPanelCols * kPanelCols, b[pair], {col + kPanelCols, depth}, full,
                       kBothBlocks);
        }
        LoadBox(&shared.a[slot], a[pair], int2{depth, row}, full);
      }
    }
  }

  TEMPER_DEVICE void Multiply(Shared& shared, int group) const {
    Accumulator<kTileCols> sums;
    RegisterOperand<kSideCols> waiting = {};
    uint32_t n = 0;
    for (uint32_t stage = 0; Uniform(shared.claims.Read(n)) < tiling.size(); ++n) {
      for (int step = 0; step < tiling.steps; ++step, ++stage) {
        shared.stages.full.Wait(stage);
        StartStep<kRight>(shared.a[stage % kStages], shared.b[stage % kStages], group, step > 0,
                          sums);
        if (step > 0) {
          WaitForWgmmas<1>();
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

  TEMPER_DEVICE void RunEpilogue(Shared& shared) const { RunEpilogue(shared, epilogue); }

  TEMPER_DEVICE void RunEpilogue(Shared& shared, auto& epilogue) const {
    constexpr int kRowsAtOnce = kEpilogueThreads / kPanelVectors;
    const int thread = threadIdx.x % kWarpgroup;
    const int vector = thread % kPanelVectors;
    for (uint32_t half = 0;; ++half) {
      const uint32_t index = shared.claims.Read(half / 2);
      if (index >= tiling.size()) return;
      const auto [first_row, tile_col] = tiling.Corner(index);
      const int first_col = tile_col + half % 2 * kPanelCols;
      const int col = first_col + vector * kVector;
      for (int row = thread; row < kTileRows; row += kEpilogueThreads) {
        epilogue.Prefetch(first_row + row, first_col);
      }
      auto next = epilogue.Fetch(first_row + thread / kPanelVectors, col);
      HalfTile& results = shared.half[half % kHalves];
      shared.halves.full.Wait(half);
      for (int row = thread / kPanelVectors; row < kTileRows; row += kRowsAtOnce) {
        const auto inputs = next;
        if (row + kRowsAtOnce < kTileRows)
          next = epilogue.Fetch(first_row + row + kRowsAtOnce, col);
        const uint4 pair[2] = {results.At(0, row, vector), results.At(1, row, vector)};
        epilogue.Finish(first_row + row, col, pair, inputs);
      }
      shared.halves.empty.Arrive(half);
    }
  }

  // A stage is refilled by both blocks, so each warp tells both.
  static TEMPER_DEVICE void ReleaseStage(Shared& shared, uint32_t stage) {
    const uint32_t lane = threadIdx.x % kWarp;
    ArriveInBlock(shared.stages.empty.barrier(stage), lane % kCluster, lane < kCluster);
  }
};

template <typename Pass>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    GemmKernel(const TEMPER_GRID_CONSTANT Pass pass) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.stages.Init(1, kCluster * 2 * kGroupWarps);
    shared.halves.Init(2 * kGroupWarps * kWarp, kEpilogueThreads);
    shared.claims.Init();
    PrefetchMap(pass.a[0]);
    PrefetchMap(pass.b[0]);
    FenceBarrierInits();
  }
  SyncCluster();
  FollowPrevious();
  if (pass.Needless()) return;
  const int warp = Uniform(threadIdx.x / kWarp);
  if (warp < 2 * kGroupWarps) {
    GrowRegisters<Pass::kMultiplyingRegisters>();
    pass.Multiply(shared, warp / kGroupWarps);
  } else {
    ShrinkRegisters<3 * kRegisters - 2 * Pass::kMultiplyingRegisters>();
    if (warp < kThreads / kWarp - 1) {
      pass.RunEpilogue(shared);
    } else if (FirstLane()) {
      pass.Load(shared);
    }
  }
  // The other block may still signal to this one's barriers.
  SyncWarp();
  SyncCluster();
}

// The first sides cover `cols` columns, `col_step` apart.
template <Right kRight, Right kTerm, int kHalves = 1, typename Epilogue>
Gemm<kRight, Epilogue, kTerm, kHalves> Describe(const Matrix& a, const Matrix& b,
                                                const LowRank& low_rank, int cols, int col_step,
                                                int second_side, const Epilogue& epilogue,
                                                const GemmQueue& queue) {
  const auto box_rows = [](Right right) {
    return right == Right::kTransposed ? kSideCols : kPanelCols;
  };
  const auto optional = [](const Matrix& m, int rows) {
    return m.data == nullptr ? CUtensorMap{} : PanelMap(m, rows);
  };
  const int first_steps = DivideUp(a.cols, kPanelCols);
  return {
      .a = {PanelMap(a, kTileRows), optional(low_rank.left, kTileRows)},
      .b = {PanelMap(b, box_rows(kRight)), optional(low_rank.right, box_rows(kTerm))},
      .tiling = {.counter = queue.counter,
                 .down = static_cast<uint32_t>(DivideUp(a.rows, kCluster * kTileRows)),
                 .across = static_cast<uint32_t>(DivideUp(cols, col_step)),
                 .col_step = col_step,
                 .second_side = second_side,
                 .steps = static_cast<int>(first_steps + DivideUp(low_rank.left.cols, kPanelCols)),
                 .first_steps = first_steps},
      .epilogue = epilogue};
}

template <typename Pass>
void Start(const Pass& pass, cudaStream_t stream) {
  constexpr int kBytes = sizeof(typename Pass::Shared);
  static_assert(kBytes <= 227 << 10);
  const unsigned clusters = std::min<unsigned>(
      pass.tiling.size(), DeviceAttribute(cudaDevAttrMultiProcessorCount) / kCluster);
  cudaFuncSetAttribute(GemmKernel<Pass>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  Launch(GemmKernel<Pass>, {clusters * kCluster, kThreads, stream, kBytes}, pass);
}

template <Right kRight, typename Epilogue>
void Multiply(const Matrix& a, const Matrix& b, const LowRank& low_rank, int cols, int col_step,
              int second_side, const Epilogue& epilogue, const GemmQueue& queue) {
  Start(Describe<kRight, kRight>(a, b, low_rank, cols, col_step, second_side, epilogue, queue),
        queue.stream);
}

}  // namespace temper::kernels::gemm

#endif  // TEMPER_KERNELS_GEMM_GEMM_CUH_
