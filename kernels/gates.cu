// The two gates that act element by element. A thread takes one vector, and reads all its inputs
// before it writes, so an output may lie on an input.
#include "kernels/gates.cuh"
#include "kernels/gates.h"

namespace temper::kernels {
namespace {

__global__ void SwiGluKernel(Matrix gate_up, Matrix y) {
  FollowPrevious();
  const auto [row, col] = ThisVector(y);
  if (row >= y.rows) return;
  Store(y, row, col,
        SwiGluOf(Unpack(Load(gate_up, row, col)), Unpack(Load(gate_up, row, y.cols + col))));
}

__global__ void SwiGluBackwardKernel(Matrix dy, Matrix gate_up, Matrix d_gate_up) {
  FollowPrevious();
  const auto [row, col] = ThisVector(dy);
  if (row >= dy.rows) return;
  const Floats gate = Unpack(Load(gate_up, row, col));
  const Floats up = Unpack(Load(gate_up, row, dy.cols + col));
  const SwiGluGradients out(Unpack(Load(dy, row, col)), gate, up);
  Store(dy, row, col, out.y);
  Store(d_gate_up, row, col, out.d_gate);
  Store(d_gate_up, row, dy.cols + col, out.d_up);
}

__global__ void AttentionGateKernel(Matrix x, Matrix projected, int head_dim, Matrix y) {
  FollowPrevious();
  const auto [row, col] = ThisVector(y);
  if (row >= y.rows) return;
  const Floats gate = Unpack(Load(projected, row, GateColumn(col, head_dim)));
  Store(y, row, col, AttentionGateOf(Unpack(Load(x, row, col)), gate));
}

__global__ void AttentionGateBackwardKernel(Matrix dy, Matrix x, Matrix projected, int head_dim,
                                            Matrix dx, Matrix d_projected) {
  FollowPrevious();
  const auto [row, col] = ThisVector(dy);
  if (row >= dy.rows) return;
  const int gate_col = GateColumn(col, head_dim);
  Floats d_in = Unpack(Load(dy, row, col));
  Floats d_gate = Unpack(Load(x, row, col));
  const Floats gate = Unpack(Load(projected, row, gate_col));
  for (int i = 0; i < kVector; ++i) {
    const float sigmoid = Sigmoid(gate[i]);
    d_in[i] *= sigmoid;
    d_gate[i] *= d_in[i] * (1 - sigmoid);
  }
  Store(dx, row, col, d_in);
  Store(d_projected, row, gate_col, d_gate);
}

}  // namespace

void SwiGlu(Matrix gate_up, Matrix y, cudaStream_t stream) {
  Launch(SwiGluKernel, {BlocksForVectors(y), kBlock, stream}, gate_up, y);
}

void SwiGluBackward(Matrix dy, Matrix gate_up, Matrix d_gate_up, cudaStream_t stream) {
  Launch(SwiGluBackwardKernel, {BlocksForVectors(dy), kBlock, stream}, dy, gate_up, d_gate_up);
}

void AttentionGate(Matrix x, Matrix projected, int head_dim, Matrix y, cudaStream_t stream) {
  Launch(AttentionGateKernel, {BlocksForVectors(y), kBlock, stream}, x, projected, head_dim, y);
}

void AttentionGateBackward(Matrix dy, Matrix x, Matrix projected, int head_dim, Matrix dx,
                           Matrix d_projected, cudaStream_t stream) {
  Launch(AttentionGateBackwardKernel, {BlocksForVectors(dy), kBlock, stream}, dy, x, projected,
         head_dim, dx, d_projected);
}

}  // namespace temper::kernels
