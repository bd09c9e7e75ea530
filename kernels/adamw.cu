// With g = the gradient * min(1, max_grad_norm / (norm + 1e-6)):
//   m += (1 - beta1) (g - m),   v = beta2 v + (1 - beta2) g^2
//   w = w (1 - rate decay) - rate / (1 - beta1^t) m / (sqrt(v / (1 - beta2^t)) + epsilon)
// One pass, which reads the norm from device memory so that the host need not wait for it.
#include "kernels/adamw.h"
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

template <int kWidth, template <int> class Weights>
__global__ void AdamWKernel(AdamVectors vectors, int64_t first, int64_t end, AdamFactors factors,
                            const double* squared_norm) {
  using Values = Lanes<float, kWidth>;
  const int64_t at = first + ThreadInGrid() * kWidth;
  if (at >= end) return;
  Weights<kWidth> weights(vectors, at);
  const Values gradients = Values::At(vectors.gradients + at);
  Values m = Values::At(vectors.first_moments + at);
  Values v = Values::At(vectors.second_moments + at);

  if (!isfinite(*squared_norm)) return;
  const float norm = sqrtf(static_cast<float>(*squared_norm));
  const float clip =
      factors.max_grad_norm > 0 ? fminf(1, factors.max_grad_norm / (norm + 1e-6F)) : 1;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float g = gradients[i] * clip;
    m[i] += factors.first_rate * (g - m[i]);
    v[i] = factors.beta2 * v[i] + factors.second_rate * g * g;
    const float update = m[i] / (sqrtf(v[i]) * factors.second_correction + factors.epsilon);
    weights.Set(i, weights.Get(i) * factors.weight_kept - factors.step_size * update);
  }
  weights.Store(vectors, at);
  Values::At(vectors.first_moments + at) = m;
  Values::At(vectors.second_moments + at) = v;
}

template <template <int> class Weights, typename... Parts>
void Step(const AdamVectors& vectors, const AdamFactors& factors, const double* squared_norm,
          cudaStream_t stream, const Parts*... parts) {
  const auto launch = [&](auto width, int64_t first, int64_t length) {
    AdamWKernel<width(), Weights><<<DivideUp(length, kBlock * width()), kBlock, 0, stream>>>(
        vectors, first, first + length, factors, squared_norm);
  };
  ForEachStretch(vectors.size, launch, vectors.gradients, vectors.first_moments,
                 vectors.second_moments, parts...);
}

}  // namespace

void AdamW(AdamVectors vectors, AdamFactors factors, const double* squared_norm,
           cudaStream_t stream) {
  if (vectors.weights != nullptr) {
    Step<WholeWeights>(vectors, factors, squared_norm, stream, vectors.weights);
  } else {
    Step<SplitWeights>(vectors, factors, squared_norm, stream, vectors.high_halves,
                       vectors.remainders);
  }
}

}  // namespace temper::kernels
