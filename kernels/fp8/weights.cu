// Quantises flat pieces of a matrix of weights. A thread takes a vector's worth at a time, and
// moves it as one where the piece's alignment allows.
#include "kernels/fp8/quantiser.cuh"

namespace temper::kernels::fp8 {
namespace {

template <typename Bits>
__device__ bool MovesAsOne(const void* data, int64_t left) {
  return left >= kVector && reinterpret_cast<uintptr_t>(data) % sizeof(Bits) == 0;
}

// Zeros after the `left` that there are.
__device__ uint4 LoadUpTo(const uint16_t* x, int64_t left) {
  if (MovesAsOne<uint4>(x, left)) return *reinterpret_cast<const uint4*>(x);
  const auto pair = [&](int i) {
    return (i < left ? x[i] : 0U) | (i + 1 < left ? x[i + 1] : 0U) << 16;
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

__global__ void __launch_bounds__(kBlock)
    RaiseLargestKernel(const uint16_t* x, int64_t size, float* total) {
  Largest largest;
  for (int64_t i = ThreadInGrid() * kVector; i < size; i += int64_t{gridDim.x} * kBlock * kVector) {
    largest.Raise(LoadUpTo(x + i, size - i));
  }
  largest.AddTo(reinterpret_cast<uint32_t*>(total));
}

__global__ void QuantiseWeightsKernel(const uint16_t* x, int64_t size, const float* largest,
                                      uint8_t* values, float* scale) {
  const int64_t first = ThreadInGrid() * kVector;
  const uint4 bits = LoadUpTo(x + first, size - first);
  const float right = ScaleFor<Format::kE4M3>(__float_as_uint(*largest));
  if (first == 0) *scale = right;
  const uint2 bytes = RoundVector<Format::kE4M3>(Unpack(bits), 1 / right);
  if (MovesAsOne<uint2>(values + first, size - first)) {
    *reinterpret_cast<uint2*>(values + first) = bytes;
    return;
  }
  for (int i = 0; i < kVector; ++i) {
    if (first + i < size) values[first + i] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
  }
}

}  // namespace

void RaiseLargest(const uint16_t* x, int64_t size, float* largest, cudaStream_t stream) {
  if (size == 0) return;
  const unsigned blocks =
      ResidentBlocks(RaiseLargestKernel, kBlock, DivideUp(size, kBlock * kVector));
  RaiseLargestKernel<<<blocks, kBlock, 0, stream>>>(x, size, largest);
}

void QuantiseWeights(const uint16_t* x, int64_t size, const float* largest, uint8_t* values,
                     float* scale, cudaStream_t stream) {
  const unsigned blocks = std::max<int64_t>(1, DivideUp(size, kBlock * kVector));
  QuantiseWeightsKernel<<<blocks, kBlock, 0, stream>>>(x, size, largest, values, scale);
}

}  // namespace temper::kernels::fp8
