// How the sm_80 kernel gathers the pairs that gate_sums.cuh needs.
#ifndef TEMPER_KERNELS_GATED_DELTA_GATE_GRADIENTS_CUH_
#define TEMPER_KERNELS_GATED_DELTA_GATE_GRADIENTS_CUH_

#include "kernels/gated_delta/gate_sums.cuh"
#include "kernels/gated_delta/gradient_inputs.cuh"

namespace temper::kernels::gated_delta {

// The warps' shares of one chunk and value head. The leading 2 is a warp's side.
struct GateTerms {
  float reads[2][kChunk];                       // All pairs that a token reads.
  float chunk_writes[2][kChunkBlocks][kChunk];  // Those it writes, by their reader's block.
  float state_writes[2][kChunk];                // Its pair with the state after the chunk.
  float carried[kGradientWarps];                // S . dS
  float dv_dot_u[kChunk];                       // beta^2 d beta
};

// For one warp, whose lanes take two consecutive tokens each.
TEMPER_DEVICE void FinishGates(const Problem& p, const Item& item, int head, const GateTerms& terms,
                               const HeadGates& gates) {
  float reads[2];
  float writes[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int token = 2 * Lane() + n;
    reads[n] = terms.reads[0][token] + terms.reads[1][token];
    writes[n] = terms.state_writes[0][token] + terms.state_writes[1][token];
#pragma unroll
    for (int i = 0; i < kChunkBlocks; ++i) {
      reads[n] -= terms.chunk_writes[0][i][token] + terms.chunk_writes[1][i][token];
    }
  }
  float carried = 0;
#pragma unroll
  for (int warp = 0; warp < kGradientWarps; ++warp) carried += terms.carried[warp];
  GateSums sums{};
  WriteGateGradients(p, item.chunk.start, item.chunk.length, head, gates,
                     {carried * Exp2(gates[kChunk - 1].log2_decay_sum),
                      {reads[0], reads[1]},
                      {writes[0], writes[1]}},
                     terms.dv_dot_u + 2 * Lane(), sums);
  StoreGateSums(p, head, item.chunk_index, sums);
}

}  // namespace temper::kernels::gated_delta

#endif  // TEMPER_KERNELS_GATED_DELTA_GATE_GRADIENTS_CUH_
