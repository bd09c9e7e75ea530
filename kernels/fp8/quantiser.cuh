// Rounding to FP8 with a guessed scale, and the search for the right one.
#ifndef TEMPER_KERNELS_FP8_QUANTISER_CUH_
#define TEMPER_KERNELS_FP8_QUANTISER_CUH_

#include <cuda_fp8.h>

#include "kernels/device.cuh"
#include "kernels/fp8/fp8.h"

namespace temper::kernels::fp8 {

// The scale that ops.h defines, for the bits of a magnitude in fp32.
template <Format kFormat>
__device__ float ScaleFor(uint32_t largest) {
  constexpr int kMantissa = 23;
  constexpr int kBias = 127;
  constexpr int kLeast = -56;
  // Both formats end at 1.75 times a power of two.
  constexpr int kTop = kFormat == Format::kE4M3 ? 8 : 15;
  constexpr int kStep = kFormat == Format::kE4M3 ? 2 : 8;
  constexpr uint32_t kPastTheEnd = (1 << (kMantissa - 2)) - 1;
  if (!isfinite(__uint_as_float(largest))) return NAN;
  const int needed = static_cast<int>((largest + kPastTheEnd) >> kMantissa) - kBias - kTop;
  const int exponent = max(kLeast, (needed + kStep - 1) & -kStep);
  return __int_as_float((exponent + kBias) << kMantissa);
}

template <Format kFormat>
__device__ uint32_t RoundPair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE,
                                  kFormat == Format::kE4M3 ? __NV_E4M3 : __NV_E5M2);
}

template <Format kFormat>
__device__ uint2 RoundVector(Floats x, float factor) {
  for (int i = 0; i < kVector; ++i) x[i] *= factor;
  return {RoundPair<kFormat>(x[0], x[1]) | RoundPair<kFormat>(x[2], x[3]) << 16,
          RoundPair<kFormat>(x[4], x[5]) | RoundPair<kFormat>(x[6], x[7]) << 16};
}

__device__ inline Floats WidenE4M3(uint2 bytes, float scale) {
  Floats x;
  for (int i = 0; i < kVector; i += 2) {
    const uint16_t pair = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
    const float2 wide = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
    x[i] = wide.x * scale;
    x[i + 1] = wide.y * scale;
  }
  return x;
}

// Transposes 4 x 4 bytes, of which each word is a row.
__device__ inline uint4 TurnBytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

template <typename Bits = uint2>
__device__ Bits* At(const Bytes& m, int64_t row, int64_t col) {
  return reinterpret_cast<Bits*>(m.data + row * m.stride + col);
}

// The largest magnitude that a thread has seen. NaN is larger than any.
class Largest {
 public:
  __device__ void Raise(uint4 bits) {
    const auto magnitudes = [](uint32_t pair) { return pair & 0x7FFF7FFF; };
    pair_ = __vimax3_u16x2(pair_, magnitudes(bits.x), magnitudes(bits.y));
    pair_ = __vimax3_u16x2(pair_, magnitudes(bits.z), magnitudes(bits.w));
  }

  // The bits of an fp32. The whole warp must call.
  __device__ uint32_t OfWarp() const {
    return __reduce_max_sync(kWholeWarp, max(pair_ << 16, pair_ & 0xFFFF0000));
  }

  // Raises `total`, the bits of an fp32, to the block's. The whole block must call.
  __device__ void AddTo(uint32_t* total) const {
    __shared__ uint32_t of_warps[kWarp];
    const uint32_t own = OfWarp();
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = own;
    __syncthreads();
    if (threadIdx.x < kWarp) {
      const bool exists = threadIdx.x < blockDim.x / kWarp;
      const uint32_t all = __reduce_max_sync(kWholeWarp, exists ? of_warps[threadIdx.x] : 0);
      if (threadIdx.x == 0) atomicMax(total, all);
    }
    __syncthreads();
  }

 private:
  uint32_t pair_ = 0;
};

// One thread's part in quantising one matrix. Without a scale its results mean nothing.
template <Format kFormat>
class Quantiser {
 public:
  __device__ explicit Quantiser(float* scale)
      : scale_(scale), factor_(scale == nullptr ? 0 : 1 / *scale) {}

  __device__ uint2 Round(uint4 bits) {
    largest.Raise(bits);
    return RoundVector<kFormat>(Unpack(bits), factor_);
  }

  // Stores the scale for the whole matrix's largest value, and tells whether the guess differed.
  __device__ bool Settle(uint32_t bits) const {
    if (scale_ == nullptr) return false;
    const uint32_t right = __float_as_uint(ScaleFor<kFormat>(bits));
    return atomicExch(reinterpret_cast<uint32_t*>(scale_), right) != right;
  }

  Largest largest;

 private:
  float* scale_;
  float factor_;
};

inline constexpr uint32_t kSecondScale = 1 << 1;  // In Search::missed.

struct Attempt {
  Search* search;
  bool second;
  uint32_t mends = ~0U;  // The bits of Search::missed for which a second attempt runs.

  __device__ bool needless() const { return second && (search->missed & mends) == 0; }

  // Every thread calls this last. The last block to get here settles the scales, which all the
  // others have read by then.
  __device__ void End(const auto&... quantisers) const {
    int index = 0;
    (quantisers.largest.AddTo(&search->largest[index++]), ...);
    if (threadIdx.x == 0) Arrive(gridDim.x, quantisers...);
  }

  // The same where only some warps quantise, so many in the whole grid.
  __device__ void EndWarp(unsigned warps, const auto&... quantisers) const {
    const uint32_t largest[] = {quantisers.largest.OfWarp()...};
    if (threadIdx.x % kWarp != 0) return;
    for (int i = 0; i < sizeof...(quantisers); ++i) atomicMax(&search->largest[i], largest[i]);
    Arrive(warps, quantisers...);
  }

 private:
  __device__ void Arrive(unsigned expected, const auto&... quantisers) const {
    __threadfence();
    if (atomicInc(&search->arrived, expected - 1) != expected - 1) return;
    __threadfence();
    int index = 0;
    uint32_t missed = 0;
    ((missed |= quantisers.Settle(atomicExch(&search->largest[index], 0)) << index, ++index), ...);
    search->missed = missed;
  }
};

}  // namespace temper::kernels::fp8

#endif  // TEMPER_KERNELS_FP8_QUANTISER_CUH_
