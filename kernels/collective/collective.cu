// Each thread moves 16 bytes of every slice. Blocks are many and short, and the data is streamed
// past the cache, since these kernels run beside GEMMs. A paced kernel has few blocks instead, so
// it keeps enough loads in flight by staging them in the shared memory that reserves its SMs.
#include <cuda_pipeline.h>

#include "kernels/collective/collective.h"
#include "kernels/device.cuh"

namespace temper::kernels {
namespace {

constexpr int kPacedThreads = 1024;
constexpr int kPacedDepth = 6;  // Loads a thread, which fit the 99 KiB of sm_86.

// A Task's result for vector i of the slices is Finish(i, Add(...Add(Start(i), first), ..., last)).
template <typename Element>
struct Summing {
  static constexpr int kParts = sizeof(float) / sizeof(Element);
  struct Sums {
    float4 parts[kParts];
  };

  float4* out;
  bool add;

  __device__ Sums Start(int64_t i) const {
    Sums sums;
    for (int p = 0; p < kParts; ++p) sums.parts[p] = add ? __ldcs(out + i * kParts + p) : float4{};
    return sums;
  }

  static __device__ void Add(float4& sum, float4 x) {
    sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
  }
  static __device__ void Add(Sums& sums, uint4 bits) {
    if constexpr (kParts == 1) {
      Add(sums.parts[0], {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                          __uint_as_float(bits.w)});
    } else {
      const Floats x = Unpack(bits);
      Add(sums.parts[0], {x[0], x[1], x[2], x[3]});
      Add(sums.parts[1], {x[4], x[5], x[6], x[7]});
    }
  }

  __device__ void Finish(int64_t i, const Sums& sums) const {
    for (int p = 0; p < kParts; ++p) __stcs(out + i * kParts + p, sums.parts[p]);
  }
};

struct Repeating {
  uint4* out;
  int64_t vectors;
  int copies;
  int turn;

  __device__ uint4 Start(int64_t /*i*/) const { return {}; }
  static __device__ void Add(uint4& kept, uint4 bits) { kept = bits; }
  __device__ void Finish(int64_t i, uint4 bits) const {
    for (int copy = 0; copy < copies; ++copy) {
      i += copy * turn;
      while (i >= vectors) i -= vectors;
      __stcs(out + copy * vectors + i, bits);
    }
  }
};

struct Slices {
  const uint4* data;
  int count;
  int64_t vectors;  // In each.
};

template <typename Task>
__global__ void SlicesKernel(Slices in, Task task) {
  const int64_t i = ThreadInGrid();
  if (i >= in.vectors) return;
  auto result = task.Start(i);
#pragma unroll 8
  for (int slice = 0; slice < in.count; ++slice) {
    Task::Add(result, __ldcs(in.data + slice * in.vectors + i));
  }
  task.Finish(i, result);
}

__device__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

template <typename Task>
__global__ void __launch_bounds__(kPacedThreads)
    PacedKernel(Slices in, Task task, uint64_t nanoseconds) {
  extern __shared__ uint4 staged[];
  constexpr int64_t kStep = kPacedBlocks * kPacedThreads;
  const uint64_t end = Nanoseconds() + nanoseconds;
  int64_t next_vector = ThreadInGrid();
  int next_slice = 0;
  const auto place = [&](int slot) { return staged + slot * kPacedThreads + threadIdx.x; };
  const auto fetch = [&](int slot) {
    if (next_vector < in.vectors) {
      __pipeline_memcpy_async(place(slot), in.data + next_slice * in.vectors + next_vector,
                              sizeof(uint4));
    }
    __pipeline_commit();
    if (++next_slice < in.count) return;
    next_slice = 0;
    next_vector += kStep;
  };

  for (int slot = 0; slot < kPacedDepth - 1; ++slot) fetch(slot);
  int slot = 0;
  for (int64_t i = ThreadInGrid(); i < in.vectors; i += kStep) {
    auto result = task.Start(i);
    for (int slice = 0; slice < in.count; ++slice) {
      fetch(slot == 0 ? kPacedDepth - 1 : slot - 1);
      __pipeline_wait_prior(kPacedDepth - 1);
      Task::Add(result, *place(slot));
      slot = slot == kPacedDepth - 1 ? 0 : slot + 1;
    }
    task.Finish(i, result);
  }
  while (threadIdx.x == 0 && Nanoseconds() < end) __nanosleep(200);
}

template <typename Task>
cudaError_t Run(const Slices& in, const Task& task, Pace pace, cudaStream_t stream) {
  if (pace.seconds > 0) {
    const int bytes = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    cudaFuncSetAttribute(PacedKernel<Task>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    PacedKernel<<<kPacedBlocks, kPacedThreads, bytes, stream>>>(
        in, task, static_cast<uint64_t>(pace.seconds * 1e9));
  } else if (in.vectors > 0) {
    SlicesKernel<<<DivideUp(in.vectors, kBlock), kBlock, 0, stream>>>(in, task);
  }
  return cudaGetLastError();
}

template <typename Element>
cudaError_t Sum(const Element* in, int slices, int64_t size, bool add, float* out, Pace pace,
                cudaStream_t stream) {
  constexpr int kElements = sizeof(uint4) / sizeof(Element);
  return Run({reinterpret_cast<const uint4*>(in), slices, size / kElements},
             Summing<Element>{reinterpret_cast<float4*>(out), add}, pace, stream);
}

__global__ void PackSlicesKernel(const float* in, int64_t stride, int64_t size, uint16_t* out) {
  const int64_t i = ThreadInGrid() * kVector;
  if (i >= size) return;
  const auto* from = reinterpret_cast<const float4*>(in + blockIdx.y * stride + i);
  const float4 low = __ldcs(from);
  const float4 high = __ldcs(from + 1);
  *reinterpret_cast<uint4*>(out + blockIdx.y * size + i) =
      Pack({{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}});
}

__global__ void StallKernel(int microseconds) {
  for (int i = 0; i < microseconds; ++i) __nanosleep(1000);
}

}  // namespace

cudaError_t SumSlices(const float* in, int slices, int64_t size, bool add, float* out, Pace pace,
                      cudaStream_t stream) {
  return Sum(in, slices, size, add, out, pace, stream);
}

cudaError_t SumSlices(const uint16_t* in, int slices, int64_t size, bool add, float* out, Pace pace,
                      cudaStream_t stream) {
  return Sum(in, slices, size, add, out, pace, stream);
}

cudaError_t PackSlices(const float* in, int slices, int64_t stride, int64_t size, uint16_t* out,
                       cudaStream_t stream) {
  if (size == 0) return cudaSuccess;
  const dim3 grid(DivideUp(size, kBlock * kVector), slices);
  PackSlicesKernel<<<grid, kBlock, 0, stream>>>(in, stride, size, out);
  return cudaGetLastError();
}

cudaError_t Repeat(const void* in, int64_t bytes, int copies, int turn, void* out, Pace pace,
                   cudaStream_t stream) {
  const int64_t vectors = bytes / sizeof(uint4);
  return Run({static_cast<const uint4*>(in), 1, vectors},
             Repeating{static_cast<uint4*>(out), vectors, copies, turn / int{sizeof(uint4)}}, pace,
             stream);
}

cudaError_t Hold(Pace pace, cudaStream_t stream) {
  return Repeat(nullptr, 0, 0, 0, nullptr, pace, stream);
}

cudaError_t Stall(int microseconds, cudaStream_t stream) {
  StallKernel<<<1, 1, 0, stream>>>(microseconds);
  return cudaGetLastError();
}

}  // namespace temper::kernels
