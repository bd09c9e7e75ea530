#ifndef TEMPER_KERNELS_CROSS_ENTROPY_H_
#define TEMPER_KERNELS_CROSS_ENTROPY_H_

#include "kernels/matrix.h"

namespace temper::kernels {

// Writes the loss of each of the first `count` rows against its target, and replaces the row by
// scale * its gradient. Later rows get zeros for both. Rows may have any width.
void CrossEntropy(Matrix logits, const int32_t* targets, int64_t count, float scale, float* losses,
                  cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_CROSS_ENTROPY_H_
