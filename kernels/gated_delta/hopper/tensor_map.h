#ifndef TEMPER_KERNELS_GATED_DELTA_HOPPER_TENSOR_MAP_H_
#define TEMPER_KERNELS_GATED_DELTA_HOPPER_TENSOR_MAP_H_

#include <cuda.h>

#include <cstdint>

namespace temper::kernels::gated_delta::hopper {

// Lets the copy engine move 64 columns of a chunk of bf16 rows, from the coordinates (column,
// kChunk - the chunk's length, the row after the chunk). The last two both step by a row, and the
// middle one ends at kChunk. So rows past the chunk are out of bounds, wherever it lies: they are
// read as zeros, and are not written.
CUtensorMap ChunkMap(const uint16_t* data, int64_t rows, int64_t columns, int64_t stride);

}  // namespace temper::kernels::gated_delta::hopper

#endif  // TEMPER_KERNELS_GATED_DELTA_HOPPER_TENSOR_MAP_H_
