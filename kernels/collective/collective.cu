// Each thread moves 16 bytes of every slice. Blocks are many and short, and the data is streamed
// past the cache, since these kernels run beside matrix products.
#include "kernels/collective/collective.h"

namespace temper::kernels {
namespace {

constexpr int kThreads = 256;

__device__ int64_t ThreadIndex() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
unsigned Blocks(int64_t vectors) { return (vectors + kThreads - 1) / kThreads; }

__global__ void SumSlicesKernel(const float4* in, int slices, int64_t vectors, bool add,
                                float4* out) {
  const int64_t i = ThreadIndex();
  if (i >= vectors) return;
  float4 sum = add ? __ldcs(out + i) : float4{};
#pragma unroll 8
  for (int slice = 0; slice < slices; ++slice) {
    const float4 x = __ldcs(in + slice * vectors + i);
    sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
  }
  __stcs(out + i, sum);
}

__global__ void RepeatKernel(const uint4* in, int64_t vectors, int copies, uint4* out) {
  const int64_t i = ThreadIndex();
  if (i >= vectors) return;
  const uint4 x = __ldcs(in + i);
  for (int copy = 0; copy < copies; ++copy) __stcs(out + copy * vectors + i, x);
}

__global__ void StallKernel(int microseconds) {
  for (int i = 0; i < microseconds; ++i) __nanosleep(1000);
}

}  // namespace

cudaError_t SumSlices(const float* in, int slices, int64_t size, bool add, float* out,
                      cudaStream_t stream) {
  SumSlicesKernel<<<Blocks(size / 4), kThreads, 0, stream>>>(
      reinterpret_cast<const float4*>(in), slices, size / 4, add, reinterpret_cast<float4*>(out));
  return cudaGetLastError();
}

cudaError_t Repeat(const void* in, int64_t bytes, int copies, void* out, cudaStream_t stream) {
  RepeatKernel<<<Blocks(bytes / 16), kThreads, 0, stream>>>(
      static_cast<const uint4*>(in), bytes / 16, copies, static_cast<uint4*>(out));
  return cudaGetLastError();
}

cudaError_t Stall(int microseconds, cudaStream_t stream) {
  StallKernel<<<1, 1, 0, stream>>>(microseconds);
  return cudaGetLastError();
}

}  // namespace temper::kernels
