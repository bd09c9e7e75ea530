#ifndef TEMPER_KERNELS_ATTENTION_TENSOR_MAP_H_
#define TEMPER_KERNELS_ATTENTION_TENSOR_MAP_H_

#include <cuda.h>

#include "kernels/matrix.h"

namespace temper::kernels::attention {

// Lets the copy engine fetch `rows` rows of one head as a SharedTile, from the coordinates
// (0, row, the head's first column / 64). Rows past the matrix read as zeros.
CUtensorMap TileMap(const Matrix& m, int rows, int head_dim);

}  // namespace temper::kernels::attention

#endif  // TEMPER_KERNELS_ATTENTION_TENSOR_MAP_H_
