// What the kernels take from CUDA on every GPU. The tests have a header of the same name, which
// runs the same kernels on the CPU.
#ifndef TEMPER_KERNELS_GATED_DELTA_PTX_CUH_
#define TEMPER_KERNELS_GATED_DELTA_PTX_CUH_

#include <cstdint>

#include "kernels/device.cuh"
#include "kernels/gated_delta/device.h"

#define TEMPER_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)

namespace temper::kernels::gated_delta {

// Each thread of the kernel must call FollowPrevious before it touches device memory.
template <typename... Arguments>
void Launch(void (*kernel)(Arguments...), int blocks, int threads, int shared_bytes,
            const Device& device, Arguments... arguments) {
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  kernels::Launch(kernel, {blocks, threads, device.stream, shared_bytes}, arguments...);
  Check(cudaGetLastError());
}

TEMPER_DEVICE int ThreadIndex() { return threadIdx.x; }
TEMPER_DEVICE int BlockIndex() { return blockIdx.x; }
TEMPER_DEVICE int BlockCount() { return gridDim.x; }
TEMPER_DEVICE void SyncBlock() { __syncthreads(); }
TEMPER_DEVICE float Shuffle(float x, int lane) { return __shfl_sync(~0U, x, lane); }
TEMPER_DEVICE float ShuffleXor(float x, int mask) { return __shfl_xor_sync(~0U, x, mask); }

TEMPER_DEVICE char* SharedMemory() {
  extern __shared__ __align__(1024) char shared_memory[];
  return shared_memory;
}

// Starts a copy from global to shared memory. Unless `valid`, it reads nothing and writes zeros.
TEMPER_DEVICE void CopyAsync16(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
               "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

TEMPER_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest kPending groups of copies.
template <int kPending>
TEMPER_DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8 x 8 matrices, whose 32 rows the lanes name.
template <bool kTranspose>
TEMPER_DEVICE void LoadMatrices(const void* row, uint32_t& m0, uint32_t& m1, uint32_t& m2,
                                uint32_t& m3) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3)
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3)
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

TEMPER_DEVICE uint32_t TransposeMatrix(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// c += a b^T, where a is 16 x 16 and b is 8 x 16, in fp16 or else bf16.
template <bool kFp16>
TEMPER_DEVICE void MultiplyMatrices(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  if constexpr (kFp16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

template <bool kFp16>
TEMPER_DEVICE uint32_t PackPair(float low, float high) {
  uint32_t pair;
  if constexpr (kFp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <bool kFp16>
TEMPER_DEVICE void UnpackPair(uint32_t pair, float& low, float& high) {
  if constexpr (kFp16) {
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(low), "=f"(high)
        : "r"(pair));
  } else {
    low = __uint_as_float(pair << 16);
    high = __uint_as_float(pair & 0xFFFF0000U);
  }
}

TEMPER_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TEMPER_DEVICE float InverseRoot(float x) { return rsqrtf(x); }

}  // namespace temper::kernels::gated_delta

#endif  // TEMPER_KERNELS_GATED_DELTA_PTX_CUH_
