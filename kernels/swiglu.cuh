// y = silu(gate) up, and its gradients, for one vector.
#ifndef TEMPER_KERNELS_SWIGLU_CUH_
#define TEMPER_KERNELS_SWIGLU_CUH_

#include "kernels/device.cuh"

namespace temper::kernels {

__device__ inline Floats SwiGluOf(const Floats& gate, Floats up) {
  for (int i = 0; i < kVector; ++i) up[i] *= gate[i] * Sigmoid(gate[i]);
  return up;
}

struct SwiGluGradients {
  Floats y, d_gate, d_up;

  __device__ SwiGluGradients(const Floats& dy, const Floats& gate, const Floats& up) {
    for (int i = 0; i < kVector; ++i) {
      const float sigmoid = Sigmoid(gate[i]);
      const float silu = gate[i] * sigmoid;
      y[i] = up[i] * silu;
      d_gate[i] = dy[i] * up[i] * SiluSlope(gate[i], sigmoid);
      d_up[i] = dy[i] * silu;
    }
  }
};

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_SWIGLU_CUH_
