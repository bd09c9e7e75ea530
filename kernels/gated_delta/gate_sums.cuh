// The gradients of a, b, a_log and dt_bias.
//
// Token t's decay weakens every write before t as seen by every read from t on. So the gradient of
// its logarithm is a sum over such pairs, where the state before the chunk counts as one early
// write and the state after it as one late read. Pairs within the chunk are added at their reader
// and taken away at their writer, as the same fp32 number, so that the rest cancel. The shorter
// identity dy . y - dv . v would leave bf16's rounding errors to pile up along the chunk.
#ifndef TEMPER_KERNELS_GATED_DELTA_GATE_SUMS_CUH_
#define TEMPER_KERNELS_GATED_DELTA_GATE_SUMS_CUH_

#include "kernels/gated_delta/tiles.cuh"

namespace temper::kernels::gated_delta {

// Sums four columns over the eight lanes that share them, halving what a lane holds at each step.
TEMPER_DEVICE void StoreColumnSums(const float (&columns)[4], float* sums) {
  const bool high = (Lane() & 16) != 0;
  const bool odd = (Lane() & 8) != 0;
  const float even_sum =
      (high ? columns[2] : columns[0]) + ShuffleXor(high ? columns[0] : columns[2], 16);
  const float odd_sum =
      (high ? columns[3] : columns[1]) + ShuffleXor(high ? columns[1] : columns[3], 16);
  const float sum =
      SumLanes<4, 8>((odd ? odd_sum : even_sum) + ShuffleXor(odd ? even_sum : odd_sum, 8));
  if ((Lane() & 4) == 0) sums[SlotColumn(Lane() >> 3)] = sum;
}

// A lane's two consecutive tokens of a chunk.
struct Pairs {
  float carried;    // The pair of the two states.
  float reads[2];   // All that the token reads, less what it writes for readers in the chunk.
  float writes[2];  // Its pair with the state after the chunk.
};

// For one warp, whose lanes add their shares to `sums`. dv . u is beta^2 d beta.
TEMPER_DEVICE void WriteGateGradients(const Problem& p, int start, int length, int head,
                                      const GateRow* gates, const Pairs& pairs,
                                      const float dv_dot_u[2], GateSums& sums) {
  const float common = pairs.carried + SumBeyond<1>(pairs.reads[0] + pairs.reads[1]) +
                       SumBeyond<-1>(pairs.writes[0] + pairs.writes[1]) + pairs.reads[1];
  const float d_log_decays[2] = {common + pairs.reads[0], common + pairs.writes[0]};
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int token = 2 * Lane() + n;
    if (token >= length) continue;
    const float da = d_log_decays[n] * gates[token].slope;
    const uint32_t both = PackPair<false>(da, dv_dot_u[n] * gates[token].odds);
    *From(p.da, start + token, head).data = both & 0xFFFF;
    *From(p.db, start + token, head).data = both >> 16;
    sums.a_log += d_log_decays[n] * gates[token].log_decay;
    sums.dt_bias += da;
  }
}

TEMPER_DEVICE GateSums SumWarp(GateSums sums) {
  return {SumLanes<1, 32>(sums.a_log), SumLanes<1, 32>(sums.dt_bias)};
}

TEMPER_DEVICE void StoreGateSums(const Problem& p, int head, int entry, GateSums shares) {
  const GateSums sums = SumWarp(shares);
  if (Lane() == 0) p.gate_sums[HeadToken(p, head, entry)] = sums;
}

}  // namespace temper::kernels::gated_delta

#endif  // TEMPER_KERNELS_GATED_DELTA_GATE_SUMS_CUH_
