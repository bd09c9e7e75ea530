#ifndef TEMPER_KERNELS_CONV_SILU_H_
#define TEMPER_KERNELS_CONV_SILU_H_

#include "kernels/matrix.h"

namespace temper::kernels {

inline constexpr int kMaxConvWidth = 4;

// A causal filter for each column, which sees nothing before its row's example.
struct ConvFilter {
  const float* taps = nullptr;  // [columns, width]; the last tap meets the row itself.
  int width = 0;
  const int32_t* positions = nullptr;  // Each row's position in its example.
};

// y = silu(x convolved with the filter)
void ConvSilu(Matrix x, ConvFilter filter, Matrix y, cudaStream_t stream);

// Adds to d_taps. dx lies on no input.
void ConvSiluBackward(Matrix dy, Matrix x, ConvFilter filter, Matrix dx, float* d_taps,
                      Partials partials, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_CONV_SILU_H_
