// The backward kernel's shared memory, which it fills to the last KiB.
#ifndef TEMPER_KERNELS_GATED_DELTA_HOPPER_BACKWARD_SHARED_CUH_
#define TEMPER_KERNELS_GATED_DELTA_HOPPER_BACKWARD_SHARED_CUH_

#include "kernels/gated_delta/hopper/pipeline.cuh"

namespace temper::kernels::gated_delta::hopper {

inline constexpr int kBackwardStages = 2;

struct StageTiles {
  HeadTile q, k;  // dq and dk replace them.
  HeadTile dy;
};

struct StageRows {
  Step step;
  ScanFactors factors[kChunk];
  GateRow gates[kChunk];
  InverseNorms norms[kChunk];
};

// The pairs of gate_sums.cuh, by token.
struct GateTerms {
  float chunk_reads[kChunk];                 // Those within the chunk that it reads.
  float chunk_writes[kChunkBlocks][kChunk];  // Those that it writes, by their reader's block.
  float query_reads[kChunk];                 // Its two pairs with the state before the chunk.
  float key_reads[kChunk];
  float state_writes[kChunk];  // Its pair with the state after the chunk.
  float carried[kGroupWarps];  // The warps' shares of S . dS.
  float diagonal[kChunk];      // What B's would be: -dv . u / |k|^2
};

struct BackwardShared {
  StageTiles tiles[kBackwardStages];
  HeadTile u, dv;
  SharedState state;    // Before the chunk.
  SharedState d_state;  // After it.
  Panel a, b;
  Triangles<kChunk> triangles;
  StageRows rows[kBackwardStages];
  GateTerms terms;

  StepRing<kBackwardStages> stage_ring;
  StepRing<> triangle_ring, u_ring, state_ring;
  StepEvent<> scanned;                  // dv and d_state are written.
  StepEvent<> drained;                  // dv and the terms may be overwritten.
  StepEvent<> paired;                   // a and b are written.
  StepEvent<> multiplied;               // No warp needs what the other warpgroup will overwrite.
  StepEvent<kBackwardStages> finished;  // dq, dk and the gates' terms are written.
};
static_assert(sizeof(BackwardShared) <= kSharedBytes);

// What a warp works on in the block's step n.
struct Work {
  TEMPER_DEVICE Work(BackwardShared& memory, uint32_t number)
      : shared(memory),
        tiles(memory.tiles[number % kBackwardStages]),
        rows(memory.rows[number % kBackwardStages]),
        n(number) {}

  // Returns false once no ticket is left.
  TEMPER_DEVICE bool Wait() const {
    shared.stage_ring.full.Wait(n);
    return Uniform(rows.step.length) > 0;
  }

  BackwardShared& shared;
  StageTiles& tiles;
  StageRows& rows;
  uint32_t n;
};

}  // namespace temper::kernels::gated_delta::hopper

#endif  // TEMPER_KERNELS_GATED_DELTA_HOPPER_BACKWARD_SHARED_CUH_
