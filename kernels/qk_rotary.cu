// For each query and key head, with n = rms_norm(x), or x without weights, and a = position *
// frequency i:
//   y[i] = n[i] cos a - n[i + pairs] sin a,   y[i + pairs] = n[i + pairs] cos a + n[i] sin a
// The backward pass turns the gradient back by a, then goes through the norm. head_groups.cuh
// divides the work. A thread gets its partner's elements by shuffle, and computes its sines once
// for all its heads, which is cheaper than reading a table.
#include <array>

#include "kernels/column_sums.h"
#include "kernels/head_groups.cuh"
#include "kernels/qk_rotary.h"

namespace temper::kernels {
namespace {

constexpr int kForwardHeads = 4;
constexpr int kBackwardHeads = 2;

template <bool kScaled>
class Turn {
 public:
  // `direction` is 1, or -1 to turn back.
  __device__ Turn(const Rotary& rotary, const HeadWork& work, int col, float direction) {
    const bool first_half = col < rotary.pairs;
    turns_ = work.heads > 0 && col < 2 * rotary.pairs;
    partner_ = threadIdx.x % kWarp + (first_half ? 1 : -1) * (rotary.pairs / kVector);
    Floats frequencies = {};
    float position = 0;
    if (turns_) {
      frequencies = LoadFloats(rotary.frequencies + (first_half ? col : col - rotary.pairs));
      position = rotary.positions[work.row] * (first_half ? -direction : direction);
    }
    for (int i = 0; i < kVector; ++i) {
      __sincosf(WithinOneCircle(__fmul_rn(position, frequencies[i])), &sines_[i], &cosines_[i]);
      if constexpr (kScaled) {
        sines_[i] *= rotary.scale;
        cosines_[i] *= rotary.scale;
      }
    }
  }

  // The whole warp must call.
  __device__ void Apply(Floats& x) const {
    for (int i = 0; i < kVector; ++i) {
      const float other = __shfl_sync(kWholeWarp, x[i], partner_);
      if (turns_) x[i] = x[i] * cosines_[i] + other * sines_[i];
    }
  }

 private:
  // The fast sine is accurate only there. 2 pi is taken in two parts, to keep large angles exact.
  static __device__ float WithinOneCircle(float angle) {
    const float circles = rintf(angle * 0.159154943F);
    return fmaf(circles, 1.74845553e-7F, fmaf(circles, -6.28318548F, angle));
  }

  Floats sines_;
  Floats cosines_;
  int partner_;
  bool turns_;
};

template <bool kNorm, bool kScaled>
__device__ void Forward(const Rotary& rotary, const RotaryHeads& heads,
                        const HeadGroups<kForwardHeads>& groups, int turn_index) {
  const HeadWork work = groups.Work(turn_index);
  uint4 xs[kForwardHeads];
#pragma unroll
  for (int h = 0; h < kForwardHeads; ++h) {
    const int col = (work.first_head + h) * heads.head_step + groups.col();
    xs[h] = LoadIf(h < work.heads, heads.projected, work.row, col);
  }
  const Turn<kScaled> turn(rotary, work, groups.col(), 1);
  const Floats factors =
      kNorm && groups.has_col() ? LoadScale(heads.scale, groups.col()) : Floats{};
#pragma unroll
  for (int h = 0; h < kForwardHeads; ++h) {
    Floats x = Unpack(xs[h]);
    if constexpr (kNorm) {
      const float r = groups.InverseRms(x, heads.scale.epsilon);
      for (int i = 0; i < kVector; ++i) x[i] *= r * factors[i];
    }
    turn.Apply(x);
    const int col = (work.first_head + h) * groups.dim() + groups.col();
    if (h < work.heads) Store(heads.turned, work.row, col, x);
  }
}

template <bool kNorm, bool kScaled>
__device__ void Backward(const Rotary& rotary, const RotaryHeads& heads,
                         const HeadGroups<kBackwardHeads>& groups, float* partials) {
  const Floats factors =
      kNorm && groups.has_col() ? LoadScale(heads.scale, groups.col()) : Floats{};
  Floats d_weight = {};
  for (int turn_index = blockIdx.x; turn_index < groups.turns(); turn_index += gridDim.x) {
    const HeadWork work = groups.Work(turn_index);
    const int col = work.first_head * heads.head_step + groups.col();
    uint4 xs[kBackwardHeads], dys[kBackwardHeads];
#pragma unroll
    for (int h = 0; h < kBackwardHeads; ++h) {
      const int turned_col = (work.first_head + h) * groups.dim() + groups.col();
      dys[h] = LoadIf(h < work.heads, heads.turned, work.row, turned_col);
      xs[h] = LoadIf(kNorm && h < work.heads, heads.projected, work.row, col + h * heads.head_step);
    }
    const Turn<kScaled> turn(rotary, work, groups.col(), -1);
#pragma unroll
    for (int h = 0; h < kBackwardHeads; ++h) {
      Floats d = Unpack(dys[h]);
      turn.Apply(d);
      if constexpr (kNorm) {
        Floats normed = Unpack(xs[h]);
        const float r = groups.InverseRms(normed, heads.scale.epsilon);
        for (int i = 0; i < kVector; ++i) {
          normed[i] *= r;
          if (h < work.heads) d_weight[i] += d[i] * normed[i];
          d[i] *= factors[i];
        }
        groups.NormBackward(normed, r, d);
      }
      if (h < work.heads) Store(heads.d_projected, work.row, col + h * heads.head_step, d);
    }
  }
  if constexpr (kNorm) groups.StoreBlockSum(d_weight, partials);
}

template <bool kNorm, bool kScaled>
__global__ void __launch_bounds__(kBlock, 4)
    QkRotaryKernel(Rotary rotary, RotaryHeads q, HeadGroups<kForwardHeads> q_groups, RotaryHeads k,
                   HeadGroups<kForwardHeads> k_groups) {
  FollowPrevious();
  if (blockIdx.x < q_groups.turns()) {
    Forward<kNorm, kScaled>(rotary, q, q_groups, blockIdx.x);
  } else {
    Forward<kNorm, kScaled>(rotary, k, k_groups, blockIdx.x - q_groups.turns());
  }
}

template <bool kNorm, bool kScaled>
__global__ void __launch_bounds__(kBlock, 3)
    QkRotaryBackwardKernel(Rotary rotary, RotaryHeads q, HeadGroups<kBackwardHeads> q_groups,
                           RotaryHeads k, HeadGroups<kBackwardHeads> k_groups, float* partials) {
  FollowPrevious();
  Backward<kNorm, kScaled>(rotary, q, q_groups, partials);
  Backward<kNorm, kScaled>(rotary, k, k_groups, partials + gridDim.x * rotary.head_dim);
}

int Variant(const Rotary& rotary, const RotaryHeads& q) {
  return (q.scale.weight != nullptr ? 1 : 0) + (rotary.scale != 1 ? 2 : 0);
}

}  // namespace

void QkRotary(Rotary rotary, RotaryHeads q, RotaryHeads k, cudaStream_t stream) {
  const HeadGroups<kForwardHeads> q_groups(q.turned, rotary.head_dim);
  const HeadGroups<kForwardHeads> k_groups(k.turned, rotary.head_dim);
  constexpr std::array kKernels = {QkRotaryKernel<false, false>, QkRotaryKernel<true, false>,
                                   QkRotaryKernel<false, true>, QkRotaryKernel<true, true>};
  const auto kernel = kKernels[Variant(rotary, q)];
  Launch(kernel, {q_groups.turns() + k_groups.turns(), kBlock, stream}, rotary, q, q_groups, k,
         k_groups);
}

void QkRotaryBackward(Rotary rotary, RotaryHeads q, RotaryHeads k, Partials partials,
                      cudaStream_t stream) {
  const HeadGroups<kBackwardHeads> q_groups(q.turned, rotary.head_dim);
  const HeadGroups<kBackwardHeads> k_groups(k.turned, rotary.head_dim);
  constexpr std::array kKernels = {
      QkRotaryBackwardKernel<false, false>, QkRotaryBackwardKernel<true, false>,
      QkRotaryBackwardKernel<false, true>, QkRotaryBackwardKernel<true, true>};
  const auto kernel = kKernels[Variant(rotary, q)];
  const unsigned blocks = ResidentBlocks(
      kernel, kBlock, std::min<int64_t>(q_groups.turns(), partials.size / (2 * rotary.head_dim)));
  Launch(kernel, {blocks, kBlock, stream}, rotary, q, q_groups, k, k_groups, partials.data);
  if (q.scale.weight == nullptr) return;
  AddPartialSums(partials.data, blocks, rotary.head_dim, q.d_weight, k.d_weight, stream);
}

}  // namespace temper::kernels
