// The down projection's GEMM to its input, with SwiGLU's backward pass as the epilogue. A warp
// takes 32 x 32 of a tile at a time, and a thread a vector from each of four rows. So it has a word
// of each column for the transposes, and the warp writes whole sectors of every form.
//
// A run of the sums is too short to finish half a tile in, so there is room for a whole one. A
// wrong guess of the gradients' scale, which is rare, costs the GEMM again. y does not depend on
// it.
#include <cuda_pipeline.h>

#include "kernels/gates.cuh"
#include "kernels/gemm/fp8.h"
#include "kernels/gemm/fp8_gemm.cuh"

namespace temper::kernels::fp8 {
namespace {

constexpr int kRows = 4;  // A thread's at a time.
constexpr int kSquare = 32;
constexpr int kSquares = 2 * kTileRows * kPanelCols / (kSquare * kSquare);  // In half a tile.
constexpr int kEpilogueWarps = kEpilogueThreads / kWarp;

// A thread's first vector in a square of half a tile.
struct Spot {
  int side, row, vector;

  TEMPER_DEVICE explicit Spot(int square)
      : side(square / (kSquares / 2)),
        row(square % (kTileRows / kSquare) * kSquare + threadIdx.x % kWarp / 4 * kRows),
        vector(square / (kTileRows / kSquare) % 2 * 4 + threadIdx.x % 4) {}

  // Its row and column in the result, from the half's.
  TEMPER_DEVICE int2 From(int2 corner) const {
    return {corner.x + row, corner.y + side * kSideCols + vector * kVector};
  }
};

TEMPER_DEVICE void WriteTurned(const Bytes& to, int row, int col, const uint2 (&bytes)[kRows]) {
  const uint4 low = TurnBytes(bytes[0].x, bytes[1].x, bytes[2].x, bytes[3].x);
  const uint4 high = TurnBytes(bytes[0].y, bytes[1].y, bytes[2].y, bytes[3].y);
  uint8_t* at = At<uint8_t>(to, col, row);
  for (const uint32_t word : {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}) {
    __stcs(reinterpret_cast<uint32_t*>(at), word);
    at += to.stride;
  }
}

struct ActivationBackward {
  Forms y;
  Forms gate_up;
  Forms d_gate_up;
  Attempt attempt;

  // A warp's gate and up for one square. Each thread reads only what it has fetched.
  using Inputs = uint2[2][kRows][kWarp];

  TEMPER_DEVICE int width() const { return y.plain.cols; }

  TEMPER_DEVICE void Fetch(int2 corner, int square, Inputs& to) const {
    const auto [row, col] = Spot(square).From(corner);
    if (square < kSquares && Holds(y.plain, row, col)) {
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i) {
        __pipeline_memcpy_async(&to[i % 2][i / 2][threadIdx.x % kWarp],
                                At(gate_up.values, row + i / 2, i % 2 * width() + col),
                                sizeof(uint2));
      }
    }
    __pipeline_commit();
  }

  TEMPER_DEVICE void PrefetchTile(int2 corner) const {
    constexpr int kPanels = kTileCols / kPanelCols;
#pragma unroll 1
    for (int i = threadIdx.x % kWarpgroup; i < kTileRows * kPanels; i += kEpilogueThreads) {
      const int row = corner.x + i / kPanels;
      const int col = corner.y + i % kPanels * kPanelCols;
      if (!Holds(y.plain, row, col)) continue;
      FetchToL2(At(gate_up.values, row, col));
      FetchToL2(At(gate_up.values, row, width() + col));
    }
  }

  TEMPER_DEVICE void Run(auto& shared, const Tiling& tiling) const {
    Quantiser<Format::kE4M3> of_y(y.scale);
    Quantiser<Format::kE5M2> of_gradients(d_gate_up.scale);
    const float scale = *gate_up.scale;
    __shared__ Inputs of_warps[kEpilogueWarps][2];
    auto& inputs = of_warps[threadIdx.x % kWarpgroup / kWarp];
    const int lane = threadIdx.x % kWarp;
    for (uint32_t half = 0;; ++half) {
      const uint32_t index = shared.claims.Read(half / 2);
      if (index >= tiling.size()) break;
      int2 corner = tiling.Corner(index);
      if (half % 2 == 0) PrefetchTile(corner);
      corner.y += half % 2 * kPanelCols;
      // The warps take turns at having one square more.
      int square = (threadIdx.x / kWarp + half) % kEpilogueWarps;
      Fetch(corner, square, inputs[0]);
      HalfTile& dy = shared.half[half % std::size(shared.half)];
      shared.halves.full.Wait(half);
#pragma unroll 1
      for (int turn = 0; square < kSquares; square += kEpilogueWarps, turn ^= 1) {
        Fetch(corner, square + kEpilogueWarps, inputs[turn ^ 1]);
        __pipeline_wait_prior(1);
        const Spot spot(square);
        const auto [row, col] = spot.From(corner);
        if (!Holds(y.plain, row, col)) continue;
        uint2 ys[kRows], d_gates[kRows], d_ups[kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const SwiGluGradients made(Unpack(dy.At(spot.side, spot.row + r, spot.vector)),
                                     WidenE4M3(inputs[turn][0][r][lane], scale),
                                     WidenE4M3(inputs[turn][1][r][lane], scale));
          ys[r] = of_y.Round(Pack(made.y));
          d_gates[r] = of_gradients.Round(Pack(made.d_gate));
          d_ups[r] = of_gradients.Round(Pack(made.d_up));
        }
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          __stcs(At(d_gate_up.values, row + r, col), d_gates[r]);
          __stcs(At(d_gate_up.values, row + r, width() + col), d_ups[r]);
        }
        WriteTurned(y.transposed, row, col, ys);
        WriteTurned(d_gate_up.transposed, row, col, d_gates);
        WriteTurned(d_gate_up.transposed, row, width() + col, d_ups);
      }
      shared.halves.empty.Arrive(half);
    }
    attempt.EndWarp(gridDim.x * kEpilogueWarps, of_y, of_gradients);
  }
};

}  // namespace

void LinearSwiGluBackward(Forms d_out, Forms weight, Forms y, Forms gate_up, Forms d_gate_up,
                          Search* search, GemmQueue queue) {
  for (const bool second : {false, true}) {
    MultiplyInFp8<Format::kE5M2, /*kHalves=*/2>(
        d_out, weight, {}, y.plain.cols, kTileCols, kSideCols,
        ActivationBackward{y, gate_up, d_gate_up, {search, second, kSecondScale}}, queue);
  }
  SwiGluOfValuesIfMissed(gate_up, y, {search, queue.stream});
}

}  // namespace temper::kernels::fp8
