#ifndef TEMPER_KERNELS_LORA_BACKWARD_H_
#define TEMPER_KERNELS_LORA_BACKWARD_H_

#include <array>

#include "kernels/matrix.h"

namespace temper::kernels {

inline constexpr int kMaxLoraParts = 4;
inline constexpr int kMaxFusedLoraRank = 16;

// Part i has columns i * rank on of `low` and `d_low`. The rank is whole vectors.
struct LoraBackwardProblem {
  struct Part {
    Matrix dy;
    Matrix b;              // [dy.cols, rank]
    float* d_b = nullptr;  // Contiguous, and aligned to 16 bytes.
  };

  std::array<Part, kMaxLoraParts> parts = {};
  int count = 0;
  int rank = 0;
  float scale = 1;
  Matrix low;
  Matrix d_low;
};

// d_low = scale dy b, and d_b += dy^T low. Does nothing and returns false if the partial sums have
// too little room.
bool TryLoraBackward(const LoraBackwardProblem& problem, Partials partials, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_LORA_BACKWARD_H_
