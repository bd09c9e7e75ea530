#include "kernels/attention/tensor_map.h"

#include <array>
#include <stdexcept>
#include <string>

namespace temper::kernels::attention {
namespace {

// Found at run time, so that programs start on a host without the driver.
decltype(&cuTensorMapEncodeTiled) FindEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  if (function == nullptr) throw std::runtime_error("the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap TileMap(const Matrix& m, int rows, int head_dim) {
  static const auto encode = FindEncoder();
  constexpr cuuint32_t kPanel = 64;
  const std::array<cuuint64_t, 3> sizes = {kPanel, static_cast<cuuint64_t>(m.rows),
                                           static_cast<cuuint64_t>(m.cols / kPanel)};
  const std::array<cuuint64_t, 2> strides = {m.stride * sizeof(*m.data), kPanel * sizeof(*m.data)};
  const std::array<cuuint32_t, 3> box = {kPanel, static_cast<cuuint32_t>(rows), head_dim / kPanel};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  CUtensorMap map;
  const CUresult result = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, sizes.size(), m.data, sizes.data(), strides.data(),
      box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("attention: the driver refused an operand's layout, with error " +
                             std::to_string(result));
  }
  return map;
}

}  // namespace temper::kernels::attention
