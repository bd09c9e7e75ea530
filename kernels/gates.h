#ifndef TEMPER_KERNELS_GATES_H_
#define TEMPER_KERNELS_GATES_H_

#include "kernels/matrix.h"

namespace temper::kernels {

// y = silu(gate) * up, where gate_up is [gate | up].
void SwiGlu(Matrix gate_up, Matrix y, cudaStream_t stream);
// Also replaces dy by y. d_gate_up may be gate_up.
void SwiGluBackward(Matrix dy, Matrix gate_up, Matrix d_gate_up, cudaStream_t stream);

// y = x * sigmoid(gate), where `projected` starts with each head's query and gate in turn.
void AttentionGate(Matrix x, Matrix projected, int head_dim, Matrix y, cudaStream_t stream);
// Writes only the gate columns of d_projected. dx may be dy.
void AttentionGateBackward(Matrix dy, Matrix x, Matrix projected, int head_dim, Matrix dx,
                           Matrix d_projected, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_GATES_H_
