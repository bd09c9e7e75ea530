// An fp32 master weight, kept as the bf16 weight that the model computes with and a 16-bit
// remainder. The weight is rounded, since truncating would shrink every one.
#ifndef TEMPER_ENGINE_STATE_MASTER_H_
#define TEMPER_ENGINE_STATE_MASTER_H_

#include <bit>
#include <cstdint>

namespace temper::engine {

struct SplitMaster {
  uint16_t weight;
  int16_t remainder;
};

inline SplitMaster Split(float master) {
  const auto bits = std::bit_cast<uint32_t>(master);
  return {static_cast<uint16_t>((bits + 0x8000) >> 16), static_cast<int16_t>(bits)};
}

inline float Join(SplitMaster parts) {
  return std::bit_cast<float>((uint32_t{parts.weight} << 16) +
                              static_cast<uint32_t>(parts.remainder));
}

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STATE_MASTER_H_
