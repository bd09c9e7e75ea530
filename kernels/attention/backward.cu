#include "kernels/attention/backward.h"
#include "kernels/head_groups.cuh"

namespace temper::kernels {
namespace {

constexpr int kHeads = 2;

__global__ void AttentionMeansKernel(Matrix dy, Matrix y, HeadGroups<kHeads> groups, float* means) {
  FollowPrevious();
  const HeadWork work = groups.Work(blockIdx.x);
  const int col = work.first_head * groups.dim() + groups.col();
  uint4 dys[kHeads], ys[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    dys[h] = LoadIf(h < work.heads, dy, work.row, col + h * groups.dim());
    ys[h] = LoadIf(h < work.heads, y, work.row, col + h * groups.dim());
  }
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    float dot = 0;
    for (int i = 0; i < kVector; ++i) dot += Unpack(dys[h])[i] * Unpack(ys[h])[i];
    dot = groups.Sum(dot);
    if (h < work.heads && groups.col() == 0) means[(work.first_head + h) * y.rows + work.row] = dot;
  }
}

}  // namespace

void AttentionBackward(const AttentionProblem& problem, const AttentionGradients& gradients,
                       cudaStream_t stream) {
  const HeadGroups<kHeads> groups(problem.y, problem.shape.head_dim);
  Launch(AttentionMeansKernel, {groups.turns(), kBlock, stream}, gradients.dy, problem.y, groups,
         gradients.scratch);
  attention::KeyGradients(problem, gradients, stream);
  attention::QueryGradients(problem, gradients, stream);
}

}  // namespace temper::kernels
