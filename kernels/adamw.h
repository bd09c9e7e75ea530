#ifndef TEMPER_KERNELS_ADAMW_H_
#define TEMPER_KERNELS_ADAMW_H_

#include "kernels/matrix.h"

namespace temper::kernels {

// Contiguous vectors of any size and alignment. The master weights are either `weights`, or split
// in two: their bits are (high_halves << 16) + remainders, so a high half is the nearest bf16.
struct AdamVectors {
  float* weights = nullptr;
  uint16_t* high_halves = nullptr;
  int16_t* remainders = nullptr;
  const float* gradients = nullptr;
  void* first_moments = nullptr;
  void* second_moments = nullptr;
  bool bf16_moments = false;  // Otherwise fp32.
  int64_t size = 0;
};

struct AdamFactors {
  float weight_kept = 0;  // 1 - learning rate * weight decay
  float first_rate = 0;   // 1 - beta1
  float beta2 = 0;
  float second_rate = 0;        // 1 - beta2
  float step_size = 0;          // learning rate / (1 - beta1^step)
  float second_correction = 0;  // 1 / sqrt(1 - beta2^step)
  float epsilon = 0;
  float max_grad_norm = 0;  // 0: no clipping
  // SeededBits(seed, first + i) rounds element i's bf16 moments: 16 bits each, the lowest first.
  uint64_t seed = 0;
  int64_t first = 0;
};

// Clips the gradients and takes a step. Changes nothing if the norm is not finite.
void AdamW(AdamVectors vectors, AdamFactors factors, const double* squared_norm,
           cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_ADAMW_H_
