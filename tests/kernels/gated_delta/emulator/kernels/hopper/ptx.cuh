// Takes the place of kernels/hopper/ptx.cuh, as far as the gated delta rule uses it.
#ifndef TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_KERNELS_HOPPER_PTX_CUH_
#define TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_KERNELS_HOPPER_PTX_CUH_

#include <bit>

#include "kernels/gated_delta/ptx.cuh"
#include "tests/kernels/gated_delta/emulator/hopper.h"

#define TEMPER_GRID_CONSTANT

namespace temper::kernels::hopper {

using emulator::ArriveAt;
using emulator::CommitWgmmas;
using emulator::ExpectBytes;
using emulator::InitBarrier;
using emulator::LoadBox;
using emulator::LoadBytes;
using emulator::PrefetchBytes;
using emulator::StoreBox;
using emulator::StoreBytes;
using emulator::SyncWarp;
using emulator::WaitForPhase;
using emulator::WaitForStoresToLeave;

inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<const char*>(pointer) - emulator::SharedMemory();
}

inline bool FirstLane() { return emulator::ThreadIndex() % 32 == 0; }
inline int Uniform(int x) {
  return std::bit_cast<int>(emulator::Shuffle(std::bit_cast<float>(x), 0));
}

template <int kRegisters>
void ShrinkRegisters() {}
template <int kRegisters>
void GrowRegisters() {}
template <typename Register>
void PinRegister(Register& /*x*/) {}
inline void RenewRegister(float& /*x*/) {}
inline void FenceSharedStores() {}
inline void BeginWgmmas() {}

template <bool kTranspose>
void StoreMatrices(void* row, const uint32_t* m) {
  emulator::StoreMatrices(row, m, kTranspose);
}

inline void ArriveExpecting(uint64_t& barrier, int bytes) {
  ExpectBytes(barrier, bytes);
  ArriveAt(barrier);
}

inline void SleepUntilPhase(uint64_t& barrier, int parity) { WaitForPhase(barrier, parity); }

inline int Increment(int* counter) { return (*counter)++; }

inline void IncrementAfterStores(int* counter) {
  emulator::RequireGlobal(counter, sizeof(*counter));
  ++*counter;
}

inline void PublishStores(int* counter, int value) {
  emulator::RequireGlobal(counter, sizeof(*counter));
  *counter = value;
}

// Blocks run one after another, so nobody else could move the counter.
inline void WaitForCounter(const int* counter, int least) {
  emulator::Require(*counter >= least, "a block waits for a later one");
}

template <int kPending>
void WaitForWgmmas() {
  emulator::WaitForWgmmas(kPending);
}

template <int kCols, bool kDown>
void WgmmaFromRegisters(float* accumulator, const uint32_t* a, uint64_t b, bool add) {
  emulator::StartWgmma({accumulator, kCols, add, a, 0, b, false, kDown});
}

template <int kCols, bool kDownA, bool kDownB>
void WgmmaFromShared(float* accumulator, uint64_t a, uint64_t b, bool add) {
  emulator::StartWgmma({accumulator, kCols, add, nullptr, a, b, kDownA, kDownB});
}

}  // namespace temper::kernels::hopper

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_KERNELS_HOPPER_PTX_CUH_
