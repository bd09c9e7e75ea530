// Tiles as TMA lays them out, and a warpgroup's wgmmas between them. A wgmma's left
// operand and its accumulator have 64 rows, of which each warp holds one row of blocks.
#ifndef TEMPER_KERNELS_GATED_DELTA_HOPPER_TILES_CUH_
#define TEMPER_KERNELS_GATED_DELTA_HOPPER_TILES_CUH_

#include "kernels/gated_delta/tiles.cuh"
#include "kernels/hopper/descriptor.cuh"

namespace temper::kernels::gated_delta::hopper {

using namespace kernels::hopper;

struct alignas(kSwizzleBytes) Panel : Tile<kPanelCols> {};

// 64 rows of a head.
struct HeadTile {
  Panel panels[2];

  TEMPER_DEVICE char* At(int i, int j, int row, int half) {
    return panels[j >> 2].At(i, j & 3, row, half);
  }
};

// S^T or its gradient. Each half has the value columns of one warpgroup.
struct SharedState {
  HeadTile halves[2];
};
static_assert(sizeof(SharedState) == kStateBytes);

// This warp's row of blocks.
TEMPER_DEVICE int OwnBlock() { return Warp() & 3; }

// Sixteen terms of a wgmma's sum in shared memory, which run down the rows or across them.
template <bool kDown>
struct Terms {
  uint64_t descriptor;
};

template <bool kDown>
TEMPER_DEVICE Terms<kDown> Describe(const void* tile, int offset, int leading, int stride,
                                    bool swizzled) {
  uint32_t start = DescriptorStart(SharedAddress(tile));
  // Otherwise the compiler keeps descriptors for later wgmmas, in registers that are needed.
  PinRegister(start);
  return {MatrixDescriptor(start, offset, leading, stride, swizzled)};
}

// Column j of blocks.
TEMPER_DEVICE Terms<false> Across(const Panel& panel, int j) {
  return Describe<false>(&panel, j / 4 * sizeof(Panel) + j % 4 * 32, 16, kSwizzleBytes, true);
}
TEMPER_DEVICE Terms<false> Across(const HeadTile& tile, int j) { return Across(tile.panels[0], j); }

// Row i of blocks.
TEMPER_DEVICE Terms<true> Down(const Panel& panel, int i) {
  return Describe<true>(&panel, i / 4 * sizeof(HeadTile) + i % 4 * 2048, sizeof(Panel),
                        kSwizzleBytes, true);
}
TEMPER_DEVICE Terms<true> Down(const HeadTile& tile, int i) { return Down(tile.panels[0], i); }
TEMPER_DEVICE Terms<true> Down(const SharedState& state, int i) { return Down(state.halves[0], i); }

// Block (i, j) alone.
TEMPER_DEVICE Terms<false> Across(const Triangles<kChunk>& triangles, int i, int j) {
  return Describe<false>(&triangles, 2048 * j + 256 * i, 1024, 128, false);
}
TEMPER_DEVICE Terms<true> Down(const Triangles<kChunk>& triangles, int i, int j) {
  return Describe<true>(&triangles, 2048 * j + 256 * i, 128, 1024, false);
}

// Left undefined, a new accumulator would take over the registers of an older one, in another
// shape.
template <int kBlocks>
TEMPER_DEVICE float* Accumulate(Block* sums, bool add) {
#pragma unroll
  for (int n = 0; n < 8 * kBlocks; ++n) {
    if (!add) RenewRegister(sums[n / 8].x[n % 8]);
  }
  return reinterpret_cast<float*>(sums);
}

// Each starts sums += left right^T, or without `add`, sums = left right^T.
template <bool kDown>
TEMPER_DEVICE void Start(Block& sums, const Bf16Block& left, Terms<kDown> right, bool add = true) {
  WgmmaFromRegisters<16, kDown>(Accumulate<1>(&sums, add), left.pairs, right.descriptor, add);
}

template <int kBlocks, bool kDown>
TEMPER_DEVICE void Start(Block (&sums)[kBlocks], const Bf16Block& left, Terms<kDown> right,
                         bool add = true) {
  WgmmaFromRegisters<16 * kBlocks, kDown>(Accumulate<kBlocks>(sums, add), left.pairs,
                                          right.descriptor, add);
}

template <int kBlocks, bool kLeftDown, bool kRightDown>
TEMPER_DEVICE void Start(Block (&sums)[kBlocks], Terms<kLeftDown> left, Terms<kRightDown> right,
                         bool add = true) {
  WgmmaFromShared<16 * kBlocks, kLeftDown, kRightDown>(Accumulate<kBlocks>(sums, add),
                                                       left.descriptor, right.descriptor, add);
}

template <int kBlocks>
TEMPER_DEVICE void Pin(Block (&blocks)[kBlocks]) {
#pragma unroll
  for (int n = 0; n < 8 * kBlocks; ++n) PinRegister(blocks[n / 8].x[n % 8]);
}

template <int kBlocks>
TEMPER_DEVICE void Pin(Bf16Block (&blocks)[kBlocks]) {
#pragma unroll
  for (int n = 0; n < 4 * kBlocks; ++n) PinRegister(blocks[n / 4].pairs[n % 4]);
}

// Calls start(0) to start(kSteps - 1) as one group of wgmmas, which reads `inputs`.
template <int kSteps, typename StartStep, typename... Inputs>
TEMPER_DEVICE void StartGroup(StartStep start, Inputs&... inputs) {
  (Pin(inputs), ...);
  BeginWgmmas();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) start(step);
  CommitWgmmas();
}

// Waits for all but the latest kPending groups, which makes `results` readable.
template <int kPending, typename... Results>
TEMPER_DEVICE void Finish(Results&... results) {
  WaitForWgmmas<kPending>();
  (Pin(results), ...);
}

// For the top of a loop that carries sums. Nothing is running, but the assembler does not see that
// and would add a wait in the middle of the next wgmma.
template <int kBlocks>
TEMPER_DEVICE void ForgetWgmmas(Block (&carried)[kBlocks]) {
  Finish<0>(carried);
}

template <typename AnyTile>
TEMPER_DEVICE void Put(AnyTile& tile, int i, int j, const Bf16Block& block) {
  StoreMatrices<false>(tile.At(i, j, Lane() & 15, Lane() >> 4), block.pairs);
}

// The inverse of LeftTransposed.
template <typename AnyTile>
TEMPER_DEVICE void PutTransposed(AnyTile& tile, int i, int j, const Bf16Block& block) {
  const int lane = Lane();
  StoreMatrices<true>(tile.At(i, j, (lane & 7) + (lane >> 4) * 8, (lane >> 3) & 1), block.pairs);
}

}  // namespace temper::kernels::gated_delta::hopper

#endif  // TEMPER_KERNELS_GATED_DELTA_HOPPER_TILES_CUH_
