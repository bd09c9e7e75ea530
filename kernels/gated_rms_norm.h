#ifndef TEMPER_KERNELS_GATED_RMS_NORM_H_
#define TEMPER_KERNELS_GATED_RMS_NORM_H_

#include "kernels/matrix.h"

namespace temper::kernels {

// For each head of `dim` columns, y = rms_norm(x) * silu(gate).
void GatedRmsNorm(Matrix x, Matrix gate, int dim, NormScale scale, Matrix y, cudaStream_t stream);

// dx may be dy. Adds to d_weight.
void GatedRmsNormBackward(Matrix dy, Matrix x, Matrix gate, int dim, NormScale scale, Matrix dx,
                          Matrix d_gate, float* d_weight, Partials partials, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_GATED_RMS_NORM_H_
