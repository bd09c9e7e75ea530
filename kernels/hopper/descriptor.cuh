// How wgmma is told where an operand lies in shared memory.
#ifndef TEMPER_KERNELS_HOPPER_DESCRIPTOR_CUH_
#define TEMPER_KERNELS_HOPPER_DESCRIPTOR_CUH_

#include <cstdint>

#include "kernels/hopper/ptx.cuh"
#include "kernels/hopper/tensor_map.h"

namespace temper::kernels::hopper {

inline constexpr int kGroupWarps = 4;
inline constexpr int kWarpgroup = kGroupWarps * 32;
inline constexpr int kGroupRows = 64;  // Of a wgmma's accumulator.
inline constexpr int kStepDepth = 16;  // Of its sums.

inline constexpr int kPanelRowBytes = kPanelCols * 2;
// TMA swizzles a panel in blocks of 8 rows.
inline constexpr int kSwizzleBytes = 8 * kPanelRowBytes;

// A shared address, as a descriptor holds it.
TEMPER_DEVICE uint32_t DescriptorStart(uint32_t address) { return address % (1 << 18) / 16; }

// PTX's matrix descriptor, with its "leading" and "stride" byte offsets, for the operand `offset`
// bytes past `start`. Everything but `start` folds into one constant.
TEMPER_DEVICE uint64_t MatrixDescriptor(uint32_t start, int offset, int leading,
                                        int stride = kSwizzleBytes, bool swizzled = true) {
  const uint32_t low = start + (offset / 16 + (leading / 16 << 16));
  const uint32_t high = stride / 16 | (swizzled ? 1 << 30 : 0);
  return uint64_t{high} << 32 | low;
}

}  // namespace temper::kernels::hopper

#endif  // TEMPER_KERNELS_HOPPER_DESCRIPTOR_CUH_
