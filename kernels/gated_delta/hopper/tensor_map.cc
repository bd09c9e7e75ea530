#include "kernels/gated_delta/hopper/tensor_map.h"

#include <bit>

#include "kernels/gated_delta/problem.h"
#include "kernels/hopper/tensor_map.h"

namespace temper::kernels::gated_delta::hopper {

CUtensorMap ChunkMap(const uint16_t* data, int64_t rows, int64_t columns, int64_t stride) {
  // No chunk reaches the rows before `data`.
  void* origin =
      std::bit_cast<void*>(reinterpret_cast<uintptr_t>(data) - kChunk * stride * sizeof(*data));
  return kernels::hopper::TensorMap(origin, columns,
                                    {{kChunk, stride, kChunk}, {rows + 1, stride, 1}});
}

}  // namespace temper::kernels::gated_delta::hopper
