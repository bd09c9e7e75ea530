// The gradients of a, b, a_log and dt_bias.
//
// Token t's decay weakens every write before t as seen by every read from t on. So the gradient of
// its logarithm is a sum over such pairs, where the state before the chunk counts as one early
// write and the state after it as one late read. Pairs within the chunk are added at their reader
// and taken away at their writer, as the same fp32 number, so that the rest cancel. The shorter
// identity dy . y - dv . v would leave bf16's rounding errors to pile up along the chunk.
#ifndef TEMPER_KERNELS_GATED_DELTA_GATE_GRADIENTS_CUH_
#define TEMPER_KERNELS_GATED_DELTA_GATE_GRADIENTS_CUH_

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
  const float others = carried * Exp2(gates[kChunk - 1].log2_decay_sum) +
                       SumBeyond<1>(reads[0] + reads[1]) + SumBeyond<-1>(writes[0] + writes[1]);

  GateSums sums{};
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int token = 2 * Lane() + n;
    if (token >= item.chunk.length) continue;
    const float d_log_decay = others + reads[1] + (n == 0 ? reads[0] : writes[0]);
    const float da = d_log_decay * gates[token].slope;
    const uint32_t both = PackPair<false>(da, terms.dv_dot_u[token] * gates[token].odds);
    *From(p.da, item.chunk.start + token, head).data = both & 0xFFFF;
    *From(p.db, item.chunk.start + token, head).data = both >> 16;
    sums.a_log += d_log_decay * gates[token].log_decay;
    sums.dt_bias += da;
  }
  sums = {SumLanes<1, 32>(sums.a_log), SumLanes<1, 32>(sums.dt_bias)};
  if (Lane() == 0) p.gate_sums[HeadToken(p, head, item.chunk_index)] = sums;
}

// For one warp. Adds a head's chunks in a fixed order.
TEMPER_DEVICE void AddGateSums(const Problem& p, int head) {
  GateSums total{};
  for (int chunk = Lane(); chunk < p.counts->chunks; chunk += 32) {
    const GateSums sums = p.gate_sums[HeadToken(p, head, chunk)];
    total.a_log += sums.a_log;
    total.dt_bias += sums.dt_bias;
  }
  total = {SumLanes<1, 32>(total.a_log), SumLanes<1, 32>(total.dt_bias)};
  if (Lane() == 0) {
    p.d_a_log[head] += total.a_log;
    p.d_dt_bias[head] += total.dt_bias;
  }
}

}  // namespace temper::kernels::gated_delta

#endif  // TEMPER_KERNELS_GATED_DELTA_GATE_GRADIENTS_CUH_
