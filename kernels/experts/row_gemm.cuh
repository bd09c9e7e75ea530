// out = left weights_e, for each run of an expert's rows. As in the dense GEMM, each tile is left
// in shared memory half at a time, and LoRA's term is more steps of the sums. The last warp loads
// both operands, and the three before it run the epilogue.
//
// Tiles go in the order of the rows, so those running at one time share a few experts' weights.
// What is multiplied past the end of a run is never written.
#ifndef TEMPER_KERNELS_EXPERTS_ROW_GEMM_CUH_
#define TEMPER_KERNELS_EXPERTS_ROW_GEMM_CUH_

#include "kernels/experts/pipeline.cuh"

namespace temper::kernels::experts::sm90 {

// How tiles cover the result's columns.
struct Columns {
  int across;
  int step;         // From a tile's first column to the next tile's.
  int second_side;  // From a tile's first column to that of its second side.
};

// An Epilogue says whether the left operand is gathered, how the weights are stored, and how many
// pairs a thread fetches for ahead. It is given each pair of vectors of the result, one from each
// side, at the first's place:
//   Prefetch(row, col)                     asks the L2 cache for what a panel's row needs,
//   Inputs Fetch(inside, row, col)         loads what the pair needs,
//   Finish(inside, row, col, pair, inputs) writes the outputs.
// Whole warps call the last two, also for rows that are not inside the run.
template <typename Epilogue>
struct RowGemm {
  static constexpr bool kGathers = Epilogue::kGathers;
  static constexpr Right kRight = Epilogue::kRight;
  static constexpr int kEpilogueThreads = kWarpgroup - kWarp;

  struct Shared {
    LeftTile a[kStages];
    RightTile<kRight> b[kStages];
    HalfTile half[1];
    Ring<kStages> stages;
    Ring<1> halves;
    WorkRing works;
  };

  CUtensorMap a[2];
  CUtensorMap b[2];
  Matrix left;
  Groups groups;
  Columns columns;
  int steps;        // Of a tile's sums.
  int first_steps;  // Those from the first pair of operands.
  Epilogue epilogue;

  TEMPER_DEVICE void Init(Shared& shared) const {
    shared.stages.Init(1 + (kGathers ? kWarp : 0), kMultiplyingThreads);
    shared.halves.Init(kMultiplyingThreads, kEpilogueThreads);
    shared.works.Init();
    if (!kGathers) PrefetchMap(a[0]);
    PrefetchMap(b[0]);
  }

  TEMPER_DEVICE void Run(Shared& shared, int warp) const {
    if (warp < 2 * kGroupWarps) {
      GrowRegisters<192>();
      Multiply(shared, warp / kGroupWarps);
    } else {
      ShrinkRegisters<120>();
      if (warp < kWarps - 1) {
        RunEpilogue(shared);
      } else {
        Load(shared);
      }
    }
  }

 private:
  TEMPER_DEVICE Work WorkAt(uint32_t index, uint32_t tiles) const {
    if (index >= tiles) return Work::End();
    return {.run = groups.tiles[index / columns.across],
            .col = static_cast<int>(index % columns.across) * columns.step};
  }

  TEMPER_DEVICE void Load(Shared& shared) const {
    constexpr int kRowsAtOnce = kWarp / kPanelVectors;
    constexpr int kEach = kGathers ? kTileRows / kRowsAtOnce : 0;
    const int vector = threadIdx.x % kPanelVectors;
    const int first_row = threadIdx.x % kWarp / kPanelVectors;
    const uint32_t stride = left.stride;
    const uint32_t tiles = *groups.tile_count * columns.across;
    uint32_t next = Claim(groups, tiles);
    for (uint32_t n = 0, stage = 0;; ++n) {
      shared.works.Put(n, WorkAt(Uniform(next), tiles));
      const Work work = shared.works.Take(n);
      if (work.ends()) return FinishCopies();

      // Rows past the run repeat its last, which spares a test for each copy. Each address has its
      // own registers, since a copy holds them long after it has started.
      const uint16_t* rows[kEach + 1];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int row = work.run.first + min(first_row + i * kRowsAtOnce, work.run.count - 1);
        rows[i] = left.data + vector * kVector +
                  uint64_t{stride} * static_cast<uint32_t>(groups.token_of_row[row]);
      }
      for (int step = 0; step < steps; ++step, ++stage) {
        if (step == max(steps - 2, 0)) next = Claim(groups, tiles);
        shared.stages.empty.WaitForPrevious(stage);
        if (OneLane()) LoadBoxes(shared, work, step, stage);
        if (!kGathers) continue;
        if (step < first_steps) {
          const bool inside = step * kPanelCols + vector * kVector < static_cast<int>(left.cols);
          uint16_t* to = shared.a[stage % kStages].elements;
#pragma unroll
          for (int i = 0; i < kEach; ++i) {
            if (i == kEach / 2 && work.run.count <= kGroupRows) break;
            CopyAsync16(to + SwizzledOffset(first_row + i * kRowsAtOnce % 8, vector) +
                            i * kRowsAtOnce / 8 * 8 * kPanelCols,
                        rows[i], inside);
          }
        }
        ArriveAfterCopies(shared.stages.full.barrier(stage));
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          rows[i] += kPanelCols;
          asm volatile("" : "+l"(rows[i]));
        }
      }
    }
  }

  TEMPER_DEVICE void LoadBoxes(Shared& shared, const Work& work, int step, uint32_t stage) const {
    const uint32_t slot = stage % kStages;
    const int pair = step < first_steps ? 0 : 1;
    const int depth = (step - pair * first_steps) * kPanelCols;
    const bool both = !kGathers || pair == 1;
    uint64_t& full = shared.stages.full.barrier(stage);
    ArriveExpecting(full, (both ? sizeof(shared.a[0]) : 0) + sizeof(shared.b[0]));
    if (both) LoadBox(&shared.a[slot], a[pair], int2{depth, work.run.first}, full);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int col = work.col + side * columns.second_side;
      uint16_t* to = shared.b[slot].elements + side * kSideCols * kPanelCols;
      if constexpr (kRight == Right::kTransposed) {
        LoadBox(to, b[pair], int3{depth, col, work.run.expert}, full);
      } else {
        LoadBox(to, b[pair], int3{col, depth, work.run.expert}, full);
        LoadBox(to + kPanelCols * kPanelCols, b[pair],
                int3{col + kPanelCols, depth, work.run.expert}, full);
      }
    }
  }

  TEMPER_DEVICE void Multiply(Shared& shared, int group) const {
    Accumulator<kTileCols> sums;
    RegisterOperand<kSideCols> waiting = {};
    uint32_t n = 0;
    for (uint32_t stage = 0;; ++n) {
      const int rows = Uniform(shared.works.Take(n).run.count);
      if (rows < 0) break;
      const auto hand_over_waiting = [&](int step) {
        if (n > 0 && step == steps / 2) HandOver(shared, 2 * n - 1, group, waiting);
      };
      if (group * kGroupRows < rows) {
        for (int step = 0; step < steps; ++step, ++stage) {
          shared.stages.full.Wait(stage);
          StartStep<kRight>(shared.a[stage % kStages], shared.b[stage % kStages], group, step > 0,
                            sums);
          if (step > 0) {
            WaitForWgmmas<1>();
            shared.stages.empty.Arrive(stage - 1);
          }
          hand_over_waiting(step);
        }
        Finish(sums);
        shared.stages.empty.Arrive(stage - 1);
      } else {
        // With no rows, it leaves the tensor cores to the other warpgroup.
        for (int step = 0; step < steps; ++step, ++stage) {
          shared.stages.full.Wait(stage);
          shared.stages.empty.Arrive(stage);
          hand_over_waiting(step);
        }
      }
      HandOver(shared, 2 * n, group, RoundHalf<0>(sums));
      waiting = RoundHalf<1>(sums);
    }
    if (n > 0) HandOver(shared, 2 * n - 1, group, waiting);
  }

  TEMPER_DEVICE void RunEpilogue(Shared& shared) const {
    constexpr int kRowsAtOnce = kEpilogueThreads / kPanelVectors;
    constexpr int kAhead = Epilogue::kAhead;
    const int thread = threadIdx.x % kWarpgroup;
    const int vector = thread % kPanelVectors;
    const int own_row = thread / kPanelVectors;
    for (uint32_t n = 0;; ++n) {
      const Work work = shared.works.Take(n);
      if (work.ends()) return;
      const auto [expert, first_row, rows] = work.run;
      for (uint32_t half = 2 * n; half < 2 * n + 2; ++half) {
        const int first_col = work.col + half % 2 * kPanelCols;
        const int col = first_col + vector * kVector;
        for (int row = thread; row < rows; row += kEpilogueThreads) {
          epilogue.Prefetch(first_row + row, first_col);
        }
        const auto fetch = [&](int row) {
          return epilogue.Fetch(row < rows, first_row + row, col);
        };
        typename Epilogue::Inputs ahead[kAhead];
#pragma unroll
        for (int i = 0; i < kAhead; ++i) ahead[i] = fetch(own_row + i * kRowsAtOnce);
        shared.halves.full.Wait(half);
#pragma unroll 1
        for (int done = 0; done < rows; done += kAhead * kRowsAtOnce) {
#pragma unroll
          for (int i = 0; i < kAhead; ++i) {
            const int row = done + own_row + i * kRowsAtOnce;
            const uint4 pair[2] = {shared.half[0].At(0, row % kTileRows, vector),
                                   shared.half[0].At(1, row % kTileRows, vector)};
            epilogue.Finish(row < rows, first_row + row, col, pair, ahead[i]);
            ahead[i] = fetch(row + kAhead * kRowsAtOnce);
          }
        }
        shared.halves.empty.Arrive(half);
      }
    }
  }
};

template <typename Epilogue>
void MultiplyRows(const Groups& groups, const Matrix& left, const Matrix& weights,
                  const LowRank& low_rank, Columns columns, const Epilogue& epilogue,
                  cudaStream_t stream) {
  const auto left_map = [](const Matrix& m) {
    return m.data == nullptr ? CUtensorMap{} : PanelMap(m, kTileRows);
  };
  const auto right_map = [&](const Matrix& m) {
    if (m.data == nullptr) return CUtensorMap{};
    const int64_t each = m.rows / groups.experts;
    const int box = Epilogue::kRight == Right::kTransposed ? kSideCols : kPanelCols;
    return TensorMap(m.data, m.cols, {{each, m.stride, box}, {groups.experts, each * m.stride, 1}});
  };
  const int first_steps = DivideUp(left.cols, kPanelCols);
  const RowGemm<Epilogue> pass = {
      .a = {left_map(Epilogue::kGathers ? Matrix{} : left), left_map(low_rank.left)},
      .b = {right_map(weights), right_map(low_rank.right)},
      .left = left,
      .groups = groups,
      .columns = columns,
      .steps = static_cast<int>(first_steps + DivideUp(low_rank.left.cols, kPanelCols)),
      .first_steps = first_steps,
      .epilogue = epilogue};
  LaunchPass(pass, groups.most_tiles() * columns.across, stream);
}

}  // namespace temper::kernels::experts::sm90

#endif  // TEMPER_KERNELS_EXPERTS_ROW_GEMM_CUH_
