// Kernels whose results are FP8, for sm_90 and later. Each gives the bytes that its bf16 twin and
// then Quantise would give. Rows and columns come in multiples of 16.
//
// A matrix's scale follows from its largest value, which is known only once it is written. So a
// kernel takes the old scale as a guess and notes the largest value, and is then launched again,
// to end at once unless the guess was wrong. No result depends on the guess.
#ifndef TEMPER_KERNELS_FP8_FP8_H_
#define TEMPER_KERNELS_FP8_FP8_H_

#include <cstdint>

#include "kernels/matrix.h"

namespace temper::kernels::fp8 {

enum class Format : uint8_t { kE4M3, kE5M2 };

// Rows of bytes, each starting on a multiple of 16.
struct Bytes {
  uint8_t* data = nullptr;
  int64_t stride = 0;
};

// A matrix is `scale` times its FP8 values. Kernels write whichever of the three forms have data.
struct Forms {
  Matrix plain;  // Has the sizes even without data.
  Bytes values;
  Bytes transposed;
  float* scale = nullptr;
};

// In device memory: zeros at first, and then left alone between kernels.
struct Search {
  uint32_t largest[2];  // NOLINT(modernize-avoid-c-arrays): device code indexes it.
  uint32_t arrived;
  uint32_t missed;  // A bit for each of the last kernel's scales that was guessed wrong.
  uint32_t claims;
};

struct Queue {
  Search* search = nullptr;
  cudaStream_t stream = nullptr;
};

// From x.plain to x's other forms.
void Quantise(Forms x, Format format, Queue queue);
// The same, as the second launch of a kernel that cannot run twice.
void QuantiseIfMissed(Forms x, Format format, Queue queue);
// From x.values to x.transposed.
void Transpose(Forms x, cudaStream_t stream);

// Activations are E4M3 and gradients E5M2. The two norms need `values`.
void RmsNorm(Matrix x, NormScale scale, Forms y, Queue queue);
// dx.plain is needed.
void RmsNormBackward(Matrix dy, Matrix x, NormScale scale, Matrix d_residual, Forms dx,
                     float* d_weight, Partials partials, Queue queue);
inline constexpr int kGatedNormDim = 128;
void GatedRmsNorm(Matrix x, Matrix gate, NormScale scale, Forms y, Queue queue);
void AttentionGate(Matrix x, Matrix projected, int head_dim, Forms y, Queue queue);
// Reads gate_up.plain, and writes its other forms too if it has a scale.
void SwiGlu(Forms gate_up, Forms y, Queue queue);
// SwiGlu's second launch alone.
void SwiGluIfMissed(Forms gate_up, Forms y, Queue queue);
// The same from gate_up.values, which writes only y's FP8 forms.
void SwiGluOfValuesIfMissed(Forms gate_up, Forms y, Queue queue);
// Reads gate_up.values. y goes to dy's FP8 forms. If there are none it replaces dy, and
// d_gate_up.plain is needed. No other output may lie on an input.
void SwiGluBackward(Forms dy, Forms gate_up, Forms d_gate_up, Queue queue);

// For a matrix of weights that is cut into contiguous pieces of any size and alignment.
// largest = max(largest, |x|), which is not finite if x is not.
void RaiseLargest(const uint16_t* x, int64_t size, float* largest, cudaStream_t stream);
// Writes E4M3 values, and the scale for `largest`.
void QuantiseWeights(const uint16_t* x, int64_t size, const float* largest, uint8_t* values,
                     float* scale, cudaStream_t stream);

}  // namespace temper::kernels::fp8

#endif  // TEMPER_KERNELS_FP8_FP8_H_
