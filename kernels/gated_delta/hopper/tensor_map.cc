#include "kernels/gated_delta/hopper/tensor_map.h"

#include <array>
#include <bit>
#include <stdexcept>
#include <string>

#include "kernels/gated_delta/problem.h"

namespace temper::kernels::gated_delta::hopper {
namespace {

// Programs do not link the driver, since they also run where there is none.
decltype(&cuTensorMapEncodeTiled) FindEncoder() {
  void* address = nullptr;
  Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                         cudaEnableDefault));
  Check(address == nullptr ? cudaErrorCallRequiresNewerDriver : cudaSuccess);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
}

}  // namespace

CUtensorMap ChunkMap(const uint16_t* data, int64_t rows, int64_t columns, int64_t stride) {
  static const auto encode = FindEncoder();
  const uint64_t row_bytes = stride * sizeof(*data);
  const std::array<cuuint64_t, 3> sizes = {static_cast<uint64_t>(columns), kChunk,
                                           static_cast<uint64_t>(rows) + 1};
  const std::array<cuuint64_t, 2> strides = {row_bytes, row_bytes};
  const std::array<cuuint32_t, 3> box = {64, kChunk, 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  // No chunk reaches the rows before `data`.
  void* origin = std::bit_cast<void*>(reinterpret_cast<uintptr_t>(data) - kChunk * row_bytes);
  CUtensorMap map;
  const CUresult result = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, sizes.size(), origin, sizes.data(), strides.data(),
      box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("gated delta rule: the driver refused a matrix with a stride of " +
                             std::to_string(stride) + ", with error " + std::to_string(result));
  }
  return map;
}

}  // namespace temper::kernels::gated_delta::hopper
