// The gates' formulas for one vector, which their bf16, FP8 and fused kernels share.
#ifndef TEMPER_KERNELS_GATES_CUH_
#define TEMPER_KERNELS_GATES_CUH_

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

// A projected row has each head's query and then its gate.
__device__ inline int GateColumn(int col, int head_dim) {
  return col + (col / head_dim + 1) * head_dim;
}

__device__ inline Floats AttentionGateOf(Floats x, const Floats& gate) {
  for (int i = 0; i < kVector; ++i) x[i] *= Sigmoid(gate[i]);
  return x;
}

// r is 1 / rms(x) over the head.
__device__ inline Floats GatedNormOf(Floats x, float r, const Floats& factors, const Floats& gate) {
  for (int i = 0; i < kVector; ++i) x[i] *= r * factors[i] * gate[i] * Sigmoid(gate[i]);
  return x;
}

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_GATES_CUH_
