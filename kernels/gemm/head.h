// The output projection with cross-entropy, for sm_90 alone, without a pass over the logits.
#ifndef TEMPER_KERNELS_GEMM_HEAD_H_
#define TEMPER_KERNELS_GEMM_HEAD_H_

#include <cstdint>

#include "kernels/gemm/gemm.h"

namespace temper::kernels {

struct HeadProblem {
  Matrix x;
  Matrix weight;
  const int32_t* targets =
      nullptr;  // For the first `count` rows. The rest get no loss or gradient.
  int64_t count = 0;
  float scale = 0;
  float* scratch = nullptr;  // HeadScratchSize elements.
};

int64_t HeadScratchSize(int64_t rows, int64_t vocab);

// Writes each row's loss, and leaves scale * its gradient by the logits x weight^T in two parts:
// the row of `unscaled`, times a factor that stays in the scratch memory.
void HeadLoss(const HeadProblem& problem, Matrix unscaled, float* losses, GemmQueue queue);
// Multiplies each row of x by its factor.
void ApplyHeadFactors(const HeadProblem& problem, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_GEMM_HEAD_H_
