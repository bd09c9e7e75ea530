#ifndef TEMPER_KERNELS_COLUMN_SUMS_H_
#define TEMPER_KERNELS_COLUMN_SUMS_H_

#include "kernels/matrix.h"

namespace temper::kernels {

// Adds the sum of `rows` contiguous rows to `total`. With `second_total`, as many rows follow for
// that one. Does nothing without `total`.
void AddPartialSums(const float* partials, int rows, int cols, float* total, float* second_total,
                    cudaStream_t stream);

// total[c] += the sum of x's column c. x has any width, and is readable to its last vector's end.
void AddColumnSums(Matrix x, float* total, Partials partials, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_COLUMN_SUMS_H_
