#ifndef TEMPER_KERNELS_VECTORS_H_
#define TEMPER_KERNELS_VECTORS_H_

#include "kernels/matrix.h"

namespace temper::kernels {

// These take contiguous vectors of any size and alignment.

// total += the sum of x, or scale * the sum of its squares.
void AddSum(const float* x, int64_t size, double* total, Partials partials, cudaStream_t stream);
void AddSquares(const float* x, int64_t size, double scale, double* total, Partials partials,
                cudaStream_t stream);

void RoundToBf16(const float* x, int64_t size, uint16_t* y, cudaStream_t stream);

// x[i] = deviation * SeededNormal(seed, first + i), in bf16 or fp32.
void FillNormal(void* x, bool bf16, int64_t size, uint64_t seed, int64_t first, float deviation,
                cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_VECTORS_H_
