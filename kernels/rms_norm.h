#ifndef TEMPER_KERNELS_RMS_NORM_H_
#define TEMPER_KERNELS_RMS_NORM_H_

#include "kernels/matrix.h"

namespace temper::kernels {

inline constexpr int kMaxNormWidth = 8192;

// y = rms_norm(x)
void RmsNorm(Matrix x, NormScale scale, Matrix y, cudaStream_t stream);

// dx = the norm's gradient + d_residual, which is optional. dx may be dy or d_residual. Adds to
// d_weight.
void RmsNormBackward(Matrix dy, Matrix x, NormScale scale, Matrix d_residual, Matrix dx,
                     float* d_weight, Partials partials, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_RMS_NORM_H_
