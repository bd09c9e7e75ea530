// gemm.h's GEMMs on FP8 operands, for sm_90 alone. LoRA's term and the results are bf16.
#ifndef TEMPER_KERNELS_GEMM_FP8_H_
#define TEMPER_KERNELS_GEMM_FP8_H_

#include "kernels/fp8/fp8.h"
#include "kernels/gemm/gemm.h"

namespace temper::kernels::fp8 {

// Reads x.values and weight.values.
void Linear(Forms x, Forms weight, LowRank low_rank, Matrix residual, Matrix y, GemmQueue queue);
// Reads dy.values and weight.transposed.
void LinearBackwardInput(Forms dy, Forms weight, LowRank low_rank, Matrix dx, GemmQueue queue);
// gate_up.plain = x weight^T, then SwiGlu(gate_up, y). Both have values and no transposes.
void LinearSwiGlu(Forms x, Forms weight, LowRank low_rank, Forms gate_up, Forms y, Search* search,
                  GemmQueue queue);
// SwiGluBackward on dy = d_out weight, which is never written. Reads d_out.values,
// weight.transposed and gate_up.values. Writes y.transposed and both FP8 forms of d_gate_up.
void LinearSwiGluBackward(Forms d_out, Forms weight, Forms y, Forms gate_up, Forms d_gate_up,
                          Search* search, GemmQueue queue);

}  // namespace temper::kernels::fp8

#endif  // TEMPER_KERNELS_GEMM_FP8_H_
