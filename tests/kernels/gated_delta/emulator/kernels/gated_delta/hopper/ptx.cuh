// Takes the place of kernels/gated_delta/hopper/ptx.cuh, for the emulator.
#ifndef TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_KERNELS_GATED_DELTA_HOPPER_PTX_CUH_
#define TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_KERNELS_GATED_DELTA_HOPPER_PTX_CUH_

#include <bit>

#include "kernels/gated_delta/ptx.cuh"
#include "tests/kernels/gated_delta/emulator/hopper.h"

#define TEMPER_GRID_CONSTANT

namespace temper::kernels::gated_delta::hopper {

using emulator::ArriveAt;
using emulator::CommitProducts;
using emulator::ExpectBytes;
using emulator::InitBarrier;
using emulator::LoadBox;
using emulator::LoadBytes;
using emulator::PrefetchBytes;
using emulator::StoreBox;
using emulator::StoreBytes;
using emulator::WaitForPhase;
using emulator::WaitForStoresToLeave;

inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<const char*>(pointer) - SharedMemory();
}

inline int Uniform(int x) { return std::bit_cast<int>(Shuffle(std::bit_cast<float>(x), 0)); }

template <int kRegisters>
void ShrinkRegisters() {}
template <int kRegisters>
void GrowRegisters() {}
template <typename Register>
void PinRegister(Register& /*x*/) {}
inline void FenceSharedStores() {}
inline void BeginProducts() {}

template <bool kTranspose>
void StoreMatrices(void* row, const uint32_t* m) {
  emulator::StoreMatrices(row, m, kTranspose);
}

inline int Increment(int* counter) { return (*counter)++; }

inline void PublishStores(int* counter, int value) {
  emulator::RequireGlobal(counter, sizeof(*counter));
  *counter = value;
}

// Blocks run one after another, so nobody else could move the counter.
inline void WaitForCounter(const int* counter, int least) {
  emulator::Require(*counter >= least, "a block waits for a later one");
}

template <int kPending>
void WaitForProducts() {
  emulator::WaitForProducts(kPending);
}

template <int kBlocks, bool kDown, typename Block>
void MultiplyRegisters(Block* sums, const uint32_t* a, uint64_t b, bool add) {
  emulator::StartProduct({sums->x, 16 * kBlocks, add, a, 0, b, false, kDown});
}

template <int kBlocks, bool kDownA, bool kDownB, typename Block>
void MultiplyShared(Block* sums, uint64_t a, uint64_t b, bool add) {
  emulator::StartProduct({sums->x, 16 * kBlocks, add, nullptr, a, b, kDownA, kDownB});
}

}  // namespace temper::kernels::gated_delta::hopper

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_KERNELS_GATED_DELTA_HOPPER_PTX_CUH_
