#include "kernels/hopper/tensor_map.h"

#include <array>
#include <stdexcept>
#include <string>

namespace temper::kernels::hopper {
namespace {

// Found at run time, so that programs start on a host without the driver.
decltype(&cuTensorMapEncodeTiled) FindEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  if (function == nullptr) throw std::runtime_error("the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

constexpr cuuint32_t kPanel = 64;

template <size_t kRank>
CUtensorMap Encode(void* data, const std::array<cuuint64_t, kRank>& sizes,
                   const std::array<cuuint64_t, kRank - 1>& strides,
                   const std::array<cuuint32_t, kRank>& box) {
  static const auto encode = FindEncoder();
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, kRank, data, sizes.data(), strides.data(),
             box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("the driver refused the layout of a kernel's operand, with error " +
                             std::to_string(result));
  }
  return map;
}

}  // namespace

CUtensorMap TileMap(const Matrix& m, int rows, int head_dim) {
  return Encode<3>(
      m.data, {kPanel, static_cast<cuuint64_t>(m.rows), static_cast<cuuint64_t>(m.cols / kPanel)},
      {m.stride * sizeof(*m.data), kPanel * sizeof(*m.data)},
      {kPanel, static_cast<cuuint32_t>(rows), head_dim / kPanel});
}

CUtensorMap PanelMap(const Matrix& m, int rows) {
  return Encode<2>(m.data, {static_cast<cuuint64_t>(m.cols), static_cast<cuuint64_t>(m.rows)},
                   {m.stride * sizeof(*m.data)}, {kPanel, static_cast<cuuint32_t>(rows)});
}

}  // namespace temper::kernels::hopper
