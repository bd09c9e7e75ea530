// What kernels are written with: vectors of bf16, sums over threads, and grid sizes.
#ifndef TEMPER_KERNELS_DEVICE_CUH_
#define TEMPER_KERNELS_DEVICE_CUH_

#include <cuda_bf16.h>

#include <algorithm>
#include <cstdint>

#include "kernels/matrix.h"

#define TEMPER_DEVICE __device__ __forceinline__

namespace temper::kernels {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;
inline constexpr int kBlock = 256;  // Threads a block, where a kernel has no reason for another.
inline constexpr float kLog2E = 1.44269504F;

constexpr int64_t DivideUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }

template <int kSize>
struct FloatArray {
  float values[kSize];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};
using Floats = FloatArray<kVector>;

__device__ inline float LowHalf(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float HighHalf(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }

__device__ inline uint32_t PackPair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline uint16_t ToBf16(float x) { return static_cast<uint16_t>(PackPair(x, 0)); }

__device__ inline Floats Unpack(uint4 bits) {
  return {{LowHalf(bits.x), HighHalf(bits.x), LowHalf(bits.y), HighHalf(bits.y), LowHalf(bits.z),
           HighHalf(bits.z), LowHalf(bits.w), HighHalf(bits.w)}};
}

__device__ inline uint4 Pack(const Floats& x) {
  return {PackPair(x[0], x[1]), PackPair(x[2], x[3]), PackPair(x[4], x[5]), PackPair(x[6], x[7])};
}

template <typename Bits = uint4>
__device__ Bits* Address(const Matrix& m, int64_t row, int64_t col) {
  return reinterpret_cast<Bits*>(m.data + row * m.stride + col);
}

__device__ inline uint4 Load(const Matrix& m, int64_t row, int64_t col) {
  return *Address(m, row, col);
}

__device__ inline uint4 LoadIf(bool wanted, const Matrix& m, int64_t row, int64_t col) {
  uint4 bits = {};
  if (wanted) bits = Load(m, row, col);
  return bits;
}

TEMPER_DEVICE void FetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
TEMPER_DEVICE void FetchToL2(const Matrix& m, int row, int col) { FetchToL2(Address(m, row, col)); }

__device__ inline void Store(const Matrix& m, int64_t row, int64_t col, const Floats& x) {
  *Address(m, row, col) = Pack(x);
}

__device__ inline Floats LoadFloats(const float* data) {
  const float4 low = reinterpret_cast<const float4*>(data)[0];
  const float4 high = reinterpret_cast<const float4*>(data)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ inline void StoreFloats(float* data, const Floats& x) {
  reinterpret_cast<float4*>(data)[0] = {x[0], x[1], x[2], x[3]};
  reinterpret_cast<float4*>(data)[1] = {x[4], x[5], x[6], x[7]};
}

// offset + weight, for the vector at `col`.
__device__ inline Floats LoadScale(const NormScale& scale, int col) {
  Floats factors = LoadFloats(scale.weight + col);
  for (int i = 0; i < kVector; ++i) factors[i] += scale.offset;
  return factors;
}

__device__ inline float SumOfSquares(const Floats& x) {
  float sum = 0;
  for (int i = 0; i < kVector; ++i) sum += x[i] * x[i];
  return sum;
}

// exp2f spends three more instructions on results too small to be normal numbers.
__device__ inline float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float Sigmoid(float x) { return __fdividef(1, 1 + Exp2(-kLog2E * x)); }

// The derivative of x * sigmoid(x).
__device__ inline float SiluSlope(float x, float sigmoid) {
  return sigmoid * (1 + x * (1 - sigmoid));
}

// The sum over each aligned group of `lanes` threads, a power of two. The whole warp must call.
template <typename T>
__device__ T WarpSum(T x, int lanes = kWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) x += __shfl_xor_sync(kWholeWarp, x, distance);
  }
  return x;
}

__device__ inline float2 WarpSum(float2 x) { return {WarpSum(x.x), WarpSum(x.y)}; }

// Gives every thread the block's sum. `shared` has a slot for each warp, and is free again after
// the block's next barrier.
template <typename T>
__device__ T BlockSum(T x, T* shared) {
  const unsigned lane = threadIdx.x % kWarp;
  x = WarpSum(x);
  if (lane == 0) shared[threadIdx.x / kWarp] = x;
  __syncthreads();
  return WarpSum(lane < blockDim.x / kWarp ? shared[lane] : T{});
}

TEMPER_DEVICE void SyncWarp() { __syncwarp(); }

TEMPER_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline int64_t ThreadInGrid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// For kernels with a thread for each vector of a matrix. The last threads get rows past its end.
struct Place {
  int64_t row;
  int col;
};

__device__ inline Place ThisVector(const Matrix& m) {
  const int64_t vectors = m.cols / kVector;
  const int64_t row = ThreadInGrid() / vectors;
  return {row, static_cast<int>(ThreadInGrid() - row * vectors) * kVector};
}

inline unsigned BlocksForVectors(const Matrix& m) {
  return DivideUp(m.rows * (m.cols / kVector), kBlock);
}

inline int DeviceAttribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  cudaStream_t stream;
  int shared_bytes;

  Grid(auto blocks, auto threads, cudaStream_t stream, int shared_bytes = 0)
      : blocks(blocks), threads(threads), stream(stream), shared_bytes(shared_bytes) {}
};

// On Hopper the kernel's blocks may start while the kernel before it ends, which hides the launch.
// So each of its threads must call FollowPrevious before it touches device memory or returns.
template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), const Grid& grid, const Arguments&... arguments) {
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  // Later GPUs may run sm_80's code, which cannot wait.
  const bool hopper = DeviceAttribute(cudaDevAttrComputeCapabilityMajor) == 9;
  const cudaLaunchConfig_t config = {.gridDim = grid.blocks,
                                     .blockDim = grid.threads,
                                     .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                     .stream = grid.stream,
                                     .attrs = &overlap,
                                     .numAttrs = hopper ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Waits for the kernel before this one, and lets the next one's blocks start.
__device__ inline void FollowPrevious() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The grid of a kernel whose blocks loop over the work: as many as run at once, up to `limit`.
template <typename Kernel>
unsigned ResidentBlocks(Kernel kernel, int threads, int64_t limit, int shared_bytes = 0) {
  int each = 0;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes);
  return std::min<int64_t>(limit, each * DeviceAttribute(cudaDevAttrMultiProcessorCount));
}

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_DEVICE_CUH_
