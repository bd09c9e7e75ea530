// With g = the gradient * min(1, max_grad_norm / (norm + 1e-6)):
//   m += (1 - beta1) (g - m),   v = beta2 v + (1 - beta2) g^2
//   w = w (1 - rate decay) - rate / (1 - beta1^t) m / (sqrt(v / (1 - beta2^t)) + epsilon)
// One pass, which reads the norm from device memory so that the host need not wait for it. Each
// rounding is spelled out, since the compiler would fuse other pairs of operations for another
// width, and an element's result would then depend on its alignment.
#include "kernels/adamw.h"
#include "kernels/seeded_normal.h"
#include "kernels/stretches.cuh"

namespace temper::kernels {
namespace {

template <int kWidth>
struct WholeWeights {
  Lanes<float, kWidth> weights;

  __device__ WholeWeights(const AdamVectors& v, int64_t at) : weights(weights.At(v.weights + at)) {}
  __device__ float Get(int i) const { return weights[i]; }
  __device__ void Set(int i, float weight) { weights[i] = weight; }
  __device__ void Store(const AdamVectors& v, int64_t at) { weights.At(v.weights + at) = weights; }
};

template <int kWidth>
struct SplitWeights {
  Lanes<uint16_t, kWidth> high;
  Lanes<int16_t, kWidth> rest;

  __device__ SplitWeights(const AdamVectors& v, int64_t at)
      : high(high.At(v.high_halves + at)), rest(rest.At(v.remainders + at)) {}
  __device__ float Get(int i) const { return __uint_as_float((uint32_t{high[i]} << 16) + rest[i]); }
  __device__ void Set(int i, float weight) {
    const uint32_t bits = __float_as_uint(weight);
    high[i] = (bits + 0x8000) >> 16;
    rest[i] = static_cast<int16_t>(bits);
  }
  __device__ void Store(const AdamVectors& v, int64_t at) {
    high.At(v.high_halves + at) = high;
    rest.At(v.remainders + at) = rest;
  }
};

__device__ float Widen(float moment) { return moment; }
__device__ float Widen(uint16_t moment) { return LowHalf(moment); }
__device__ void Keep(float moment, uint64_t /*random*/, float& kept) { kept = moment; }
__device__ void Keep(float moment, uint64_t random, uint16_t& kept) {
  kept = RoundStochastically(__float_as_uint(moment), random);
}

template <int kWidth, template <int> class Weights, typename Moment>
__global__ void AdamWKernel(AdamVectors vectors, int64_t first, int64_t end, AdamFactors factors,
                            const double* squared_norm) {
  using Values = Lanes<float, kWidth>;
  using Moments = Lanes<Moment, kWidth>;
  const int64_t at = first + ThreadInGrid() * kWidth;
  if (at >= end) return;
  Weights<kWidth> weights(vectors, at);
  const Values gradients = Values::At(vectors.gradients + at);
  Moments& first_moments = Moments::At(static_cast<Moment*>(vectors.first_moments) + at);
  Moments& second_moments = Moments::At(static_cast<Moment*>(vectors.second_moments) + at);
  Moments ms = first_moments;
  Moments vs = second_moments;

  if (!isfinite(*squared_norm)) return;
  const float norm = sqrtf(static_cast<float>(*squared_norm));
  const float clip =
      factors.max_grad_norm > 0 ? fminf(1, factors.max_grad_norm / (norm + 1e-6F)) : 1;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float g = __fmul_rn(gradients[i], clip);
    const float m = fmaf(factors.first_rate, __fsub_rn(g, Widen(ms[i])), Widen(ms[i]));
    const float v =
        fmaf(g, __fmul_rn(factors.second_rate, g), __fmul_rn(factors.beta2, Widen(vs[i])));
    const float update = m / fmaf(sqrtf(v), factors.second_correction, factors.epsilon);
    weights.Set(i,
                fmaf(weights.Get(i), factors.weight_kept, -__fmul_rn(factors.step_size, update)));
    const uint64_t random = SeededBits(factors.seed, factors.first + at + i);
    Keep(m, random, ms[i]);
    Keep(v, random >> 16, vs[i]);
  }
  weights.Store(vectors, at);
  first_moments = ms;
  second_moments = vs;
}

template <typename Moment, template <int> class Weights, typename... Parts>
void StepWith(const AdamVectors& vectors, const AdamFactors& factors, const double* squared_norm,
              cudaStream_t stream, const Parts*... parts) {
  const auto launch = [&](auto width, int64_t first, int64_t length) {
    AdamWKernel<width(), Weights, Moment>
        <<<DivideUp(length, kBlock * width()), kBlock, 0, stream>>>(vectors, first, first + length,
                                                                    factors, squared_norm);
  };
  ForEachStretch(vectors.size, launch, vectors.gradients,
                 static_cast<const Moment*>(vectors.first_moments),
                 static_cast<const Moment*>(vectors.second_moments), parts...);
}

template <typename Moment>
void Step(const AdamVectors& vectors, const AdamFactors& factors, const double* squared_norm,
          cudaStream_t stream) {
  if (vectors.weights != nullptr) {
    StepWith<Moment, WholeWeights>(vectors, factors, squared_norm, stream, vectors.weights);
  } else {
    StepWith<Moment, SplitWeights>(vectors, factors, squared_norm, stream, vectors.high_halves,
                                   vectors.remainders);
  }
}

}  // namespace

void AdamW(AdamVectors vectors, AdamFactors factors, const double* squared_norm,
           cudaStream_t stream) {
  (vectors.bf16_moments ? Step<uint16_t> : Step<float>)(vectors, factors, squared_norm, stream);
}

}  // namespace temper::kernels
