// How the warps of a block hand buffers in shared memory to each other.
#ifndef TEMPER_KERNELS_HOPPER_RING_CUH_
#define TEMPER_KERNELS_HOPPER_RING_CUH_

#include <cutlass/arch/barrier.h>

#include "kernels/hopper/tiles.cuh"

namespace temper::kernels::hopper {

TEMPER_INLINE bool FirstLane() { return threadIdx.x % kWarp == 0; }
// Tells the compiler that a value is the same across the warp.
TEMPER_INLINE int Uniform(int x) { return __shfl_sync(kWholeWarp, x, 0); }

// The barriers of a ring of buffers, whose uses are numbered from 0. Whole warps call these, and
// every lane arrives, since racecheck does not follow one lane's arrival for its warp.
template <int kSlots>
struct Ring {
  cutlass::arch::ClusterTransactionBarrier full[kSlots];
  cutlass::arch::ClusterBarrier empty[kSlots];

  TEMPER_INLINE void Init(int filling_threads, int reading_threads) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(filling_threads);
      empty[slot].init(reading_threads);
    }
  }
  TEMPER_INLINE void WaitUntilEmpty(uint32_t n) { empty[n % kSlots].wait(n / kSlots % 2 ^ 1); }
  TEMPER_INLINE void WaitUntilFull(uint32_t n) { full[n % kSlots].wait(n / kSlots % 2); }
  // The slot is full once `bytes` more have arrived from the copy engine.
  TEMPER_INLINE void Fill(uint32_t n, int bytes = 0) {
    full[n % kSlots].arrive_and_expect_tx(FirstLane() ? bytes : 0);
  }
  TEMPER_INLINE void Release(uint32_t n) { empty[n % kSlots].arrive(); }
};

}  // namespace temper::kernels::hopper

#endif  // TEMPER_KERNELS_HOPPER_RING_CUH_
