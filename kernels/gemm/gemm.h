// GEMMs for sm_90 alone, each with the pass over its result that would follow it. Every
// result has the bits that the GEMM, rounded to bf16, and then that pass would give.
#ifndef TEMPER_KERNELS_GEMM_GEMM_H_
#define TEMPER_KERNELS_GEMM_GEMM_H_

#include <cstdint>

#include "kernels/matrix.h"

namespace temper::kernels {

struct GemmQueue {
  uint32_t* counter = nullptr;  // On the device. Zero before and after each GEMM.
  cudaStream_t stream = nullptr;
};

// An optional second pair of operands, whose sums continue the first's. `right` is stored as the
// weight is. They may have any width, and what one has past the other's end counts for nothing.
struct LowRank {
  Matrix left;
  Matrix right;
};

// The kernels serve any sizes, but have one large tile, which suits only these.
bool GemmSuitsKernels(int64_t rows, int64_t cols, int64_t depth);

// y = x weight^T + residual, which is optional and may be y.
void Linear(Matrix x, Matrix weight, LowRank low_rank, Matrix residual, Matrix y, GemmQueue queue);
// dx = dy weight + addend, likewise.
void LinearBackwardInput(Matrix dy, Matrix weight, LowRank low_rank, Matrix addend, Matrix dx,
                         GemmQueue queue);
// gate_up = x weight^T, then SwiGlu(gate_up, y).
void LinearSwiGlu(Matrix x, Matrix weight, LowRank low_rank, Matrix gate_up, Matrix y,
                  GemmQueue queue);
// y = d_out weight, then SwiGluBackward(y, gate_up, d_gate_up).
void LinearSwiGluBackward(Matrix d_out, Matrix weight, LowRank low_rank, Matrix y, Matrix gate_up,
                          Matrix d_gate_up, GemmQueue queue);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_GEMM_GEMM_H_
