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

// The bf16 bits of an fp32, rounded away from zero with the chance that makes the mean exact. Takes
// the low 16 bits of `random`.
TEMPER_HOST_DEVICE inline uint16_t RoundStochastically(uint32_t bits, uint64_t random) {
  const bool finite = (bits & 0x7F800000) != 0x7F800000;
  return static_cast<uint16_t>((finite ? bits + (random & 0xFFFF) : bits) >> 16);
}

// Dropout draws 16 bits for each element of a token's row, and keeps it if they reach a threshold.
class DropoutDraws {
 public:
  static constexpr int kColumnsADraw = 4;

  static uint32_t Threshold(float rate) { return static_cast<uint32_t>(lroundf(rate * 0x1p16F)); }

  TEMPER_HOST_DEVICE DropoutDraws(uint64_t seed, int32_t key)
      : row_seed_(SeededBits(seed, static_cast<uint32_t>(key))) {}

  // For column kColumnsADraw * draw + i.
  TEMPER_HOST_DEVICE uint32_t Bits(uint64_t draw, int i) const {
    return SeededBits(row_seed_, draw) >> 16 * i & 0xFFFF;
  }

 private:
  uint64_t row_seed_;
};

// A standard normal number, by the Box-Muller transform.
TEMPER_HOST_DEVICE inline float SeededNormal(uint64_t seed, uint64_t index) {
  const uint64_t bits = SeededBits(seed, index);
  const float radius = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
  const float turn = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
  return sqrtf(-2 * logf(radius)) * cosf(6.2831853F * turn);
}

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_SEEDED_NORMAL_H_
