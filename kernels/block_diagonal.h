#ifndef TEMPER_KERNELS_BLOCK_DIAGONAL_H_
#define TEMPER_KERNELS_BLOCK_DIAGONAL_H_

#include <array>

#include "kernels/matrix.h"

namespace temper::kernels {

inline constexpr int kMaxDiagonalBlocks = 4;

// Matrices of one width, which may be any, as may their alignment.
struct DiagonalBlocks {
  std::array<Matrix, kMaxDiagonalBlocks> matrices = {};
  std::array<int64_t, kMaxDiagonalBlocks> first_rows = {};
  int count = 0;
};

// Puts block i at (first_rows[i], i * its width), and zeros everywhere else.
void BlockDiagonal(const DiagonalBlocks& blocks, Matrix out, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_BLOCK_DIAGONAL_H_
