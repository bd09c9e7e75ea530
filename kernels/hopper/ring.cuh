// How the warps of a block hand buffers in shared memory to each other.
#ifndef TEMPER_KERNELS_HOPPER_RING_CUH_
#define TEMPER_KERNELS_HOPPER_RING_CUH_

#include <cstdint>

#include "kernels/hopper/ptx.cuh"

namespace temper::kernels::hopper {

enum class Waiting : uint8_t { kSleep, kPoll };

// Something that happens once a step, when some threads have arrived and their TMA loads have
// landed. Steps are numbered from 0 in each block, and take the slots in turn. A slot's step must
// be waited for before its next can happen.
//
// Every lane of a warp arrives. One could arrive for all, but is no faster, and compute-sanitizer
// would report races.
template <int kSlots = 1, Waiting kWaiting = Waiting::kSleep>
class Event {
 public:
  TEMPER_DEVICE void Init(int threads) {
    for (uint64_t& barrier : barriers_) InitBarrier(barrier, threads);
  }

  TEMPER_DEVICE void Arrive(uint32_t n) { ArriveAt(barrier(n)); }
  // For a warp whose lanes may have parted.
  TEMPER_DEVICE void ArriveTogether(uint32_t n) {
    SyncWarp();
    Arrive(n);
  }
  // For what wgmma or TMA will read.
  TEMPER_DEVICE void ArriveWithStores(uint32_t n) {
    FenceSharedStores();
    ArriveTogether(n);
  }

  TEMPER_DEVICE void Wait(uint32_t n) { WaitFor(barrier(n), n / kSlots % 2); }
  // For the step that last used step n's slot, if there is one.
  TEMPER_DEVICE void WaitForPrevious(uint32_t n) { WaitFor(barrier(n), n / kSlots % 2 ^ 1); }

  TEMPER_DEVICE uint64_t& barrier(uint32_t n) { return barriers_[n % kSlots]; }

 private:
  static TEMPER_DEVICE void WaitFor(uint64_t& barrier, int parity) {
    if constexpr (kWaiting == Waiting::kSleep) {
      SleepUntilPhase(barrier, parity);
    } else {
      WaitForPhase(barrier, parity);
    }
  }

  uint64_t barriers_[kSlots];
};

// The two events of a ring of buffers.
template <int kSlots = 1, Waiting kWaiting = Waiting::kSleep>
struct Ring {
  Event<kSlots, kWaiting> full;
  Event<kSlots, kWaiting> empty;

  TEMPER_DEVICE void Init(int writing_threads, int reading_threads) {
    full.Init(writing_threads);
    empty.Init(reading_threads);
  }

  // For a whole warp. The slot is full once `bytes` more have arrived by TMA.
  TEMPER_DEVICE void Fill(uint32_t n, int bytes = 0) {
    ArriveExpecting(full.barrier(n), FirstLane() ? bytes : 0);
  }
};

}  // namespace temper::kernels::hopper

#endif  // TEMPER_KERNELS_HOPPER_RING_CUH_
