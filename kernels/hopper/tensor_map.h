#ifndef TEMPER_KERNELS_HOPPER_TENSOR_MAP_H_
#define TEMPER_KERNELS_HOPPER_TENSOR_MAP_H_

#include <cuda.h>

#include "kernels/matrix.h"

namespace temper::kernels::hopper {

// Lets the copy engine fetch `rows` rows of one head as a SharedTile, from the coordinates
// (0, row, the head's first column / 64). Rows past the matrix read as zeros.
CUtensorMap TileMap(const Matrix& m, int rows, int head_dim);

// The same for one panel, 128 bytes wide, from the coordinates (column, row). The matrix may have
// any width, and reads as zeros past it.
CUtensorMap PanelMap(const Matrix& m, int rows);

}  // namespace temper::kernels::hopper

#endif  // TEMPER_KERNELS_HOPPER_TENSOR_MAP_H_
