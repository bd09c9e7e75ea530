#ifndef TEMPER_TESTS_KERNELS_GATED_DELTA_BF16_H_
#define TEMPER_TESTS_KERNELS_GATED_DELTA_BF16_H_

#include <bit>
#include <cmath>
#include <cstdint>

namespace temper::kernels {

// Rounds to the nearest, and ties to even.
inline uint16_t ToBf16(float x) {
  if (std::isnan(x)) return 0x7FFF;
  const auto bits = std::bit_cast<uint32_t>(x);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float FromBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace temper::kernels

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_BF16_H_
