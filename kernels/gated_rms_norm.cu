// For each head, with n = x / rms(x) and s = offset + weight:
//   y = n s silu(gate)
//   dn = dy s silu(gate),   d_gate = dy n s silu'(gate),   d_weight = the sum of dy n silu(gate)
// head_groups.cuh divides the work.
#include "kernels/column_sums.h"
#include "kernels/gated_rms_norm.h"
#include "kernels/gates.cuh"
#include "kernels/head_groups.cuh"

namespace temper::kernels {
namespace {

constexpr int kHeads = 2;
using Groups = HeadGroups<kHeads>;

__global__ void __launch_bounds__(kBlock)
    GatedRmsNormKernel(Matrix x, Matrix gate, Groups groups, NormScale scale, Matrix y) {
  FollowPrevious();
  const HeadWork work = groups.Work(blockIdx.x);
  const int col = work.first_head * groups.dim() + groups.col();
  uint4 xs[kHeads], gates[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    xs[h] = LoadIf(h < work.heads, x, work.row, col + h * groups.dim());
    gates[h] = LoadIf(h < work.heads, gate, work.row, col + h * groups.dim());
  }
  const Floats factors = groups.has_col() ? LoadScale(scale, groups.col()) : Floats{};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const Floats head = Unpack(xs[h]);
    const float r = groups.InverseRms(head, scale.epsilon);
    const Floats out = GatedNormOf(head, r, factors, Unpack(gates[h]));
    if (h < work.heads) Store(y, work.row, col + h * groups.dim(), out);
  }
}

__global__ void __launch_bounds__(kBlock, 3)
    GatedRmsNormBackwardKernel(Matrix dy, Matrix x, Matrix gate, Groups groups, NormScale scale,
                               Matrix dx, Matrix d_gate, float* partials) {
  FollowPrevious();
  const Floats factors = groups.has_col() ? LoadScale(scale, groups.col()) : Floats{};
  Floats d_weight = {};
  for (int turn = blockIdx.x; turn < groups.turns(); turn += gridDim.x) {
    const HeadWork work = groups.Work(turn);
    const int col = work.first_head * groups.dim() + groups.col();
    uint4 xs[kHeads], gates[kHeads], dys[kHeads];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      xs[h] = LoadIf(h < work.heads, x, work.row, col + h * groups.dim());
      gates[h] = LoadIf(h < work.heads, gate, work.row, col + h * groups.dim());
      dys[h] = LoadIf(h < work.heads, dy, work.row, col + h * groups.dim());
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      Floats normed = Unpack(xs[h]);
      Floats g = Unpack(gates[h]);
      Floats d = Unpack(dys[h]);
      const float r = groups.InverseRms(normed, scale.epsilon);
      for (int i = 0; i < kVector; ++i) {
        normed[i] *= r;
        const float sigmoid = Sigmoid(g[i]);
        const float d_scaled = d[i] * g[i] * sigmoid;
        if (h < work.heads) d_weight[i] += d_scaled * normed[i];
        g[i] = d[i] * normed[i] * factors[i] * SiluSlope(g[i], sigmoid);
        d[i] = d_scaled * factors[i];
      }
      if (h < work.heads) Store(d_gate, work.row, col + h * groups.dim(), g);
      groups.NormBackward(normed, r, d);
      if (h < work.heads) Store(dx, work.row, col + h * groups.dim(), d);
    }
  }
  groups.StoreBlockSum(d_weight, partials);
}

}  // namespace

void GatedRmsNorm(Matrix x, Matrix gate, int dim, NormScale scale, Matrix y, cudaStream_t stream) {
  const Groups groups(x, dim);
  Launch(GatedRmsNormKernel, {groups.turns(), kBlock, stream}, x, gate, groups, scale, y);
}

void GatedRmsNormBackward(Matrix dy, Matrix x, Matrix gate, int dim, NormScale scale, Matrix dx,
                          Matrix d_gate, float* d_weight, Partials partials, cudaStream_t stream) {
  const Groups groups(x, dim);
  const unsigned blocks = ResidentBlocks(GatedRmsNormBackwardKernel, kBlock,
                                         std::min<int64_t>(groups.turns(), partials.size / dim));
  Launch(GatedRmsNormBackwardKernel, {blocks, kBlock, stream}, dy, x, gate, groups, scale, dx,
         d_gate, partials.data);
  AddPartialSums(partials.data, blocks, dim, d_weight, nullptr, stream);
}

}  // namespace temper::kernels
