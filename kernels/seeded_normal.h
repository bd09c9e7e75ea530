// Random numbers that depend only on a seed and an index, so that any rank can draw any part of
// a tensor, on the host or on a GPU.
#ifndef TEMPER_KERNELS_SEEDED_NORMAL_H_
#define TEMPER_KERNELS_SEEDED_NORMAL_H_

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define TEMPER_HOST_DEVICE __host__ __device__
#else
#define TEMPER_HOST_DEVICE
#endif

namespace temper::kernels {

// Output `index` of the SplitMix64 generator that starts at `seed`.
TEMPER_HOST_DEVICE inline uint64_t SeededBits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// A standard normal number, by the Box-Muller transform.
TEMPER_HOST_DEVICE inline float SeededNormal(uint64_t seed, uint64_t index) {
  const uint64_t bits = SeededBits(seed, index);
  const float radius = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
  const float turn = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
  return sqrtf(-2 * logf(radius)) * cosf(6.2831853F * turn);
}

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_SEEDED_NORMAL_H_
