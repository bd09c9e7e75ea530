// Hopper's barriers, TMA and wgmma, for the emulator.
//
// All that is asynchronous happens as late as it may. A load spoils its target at once, and fills
// it when its barrier is waited for. A store reads shared memory when it is waited for. A wgmma
// adds to its sums when it is waited for, and fails if its operands have changed since it began.
#ifndef TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_HOPPER_H_
#define TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_HOPPER_H_

#include <cuda.h>
#include <vector_types.h>

#include <cstdint>

namespace temper::emulator {

void InitBarrier(uint64_t& barrier, int arrivals);
void ArriveAt(uint64_t& barrier);
void ExpectBytes(uint64_t& barrier, int bytes);
void WaitForPhase(uint64_t& barrier, int parity);

void LoadBytes(void* to, const void* from, int bytes, uint64_t& barrier);
void PrefetchBytes(const void* from, int bytes);
void StoreBytes(void* to, const void* from, int bytes);
void LoadBox(void* to, const CUtensorMap& map, int3 at, uint64_t& barrier);
void StoreBox(const CUtensorMap& map, int3 at, const void* from, bool add);
void WaitForStoresToLeave();

// Where the 128-byte swizzle puts an offset in shared memory.
inline uint32_t Swizzle(uint32_t offset) { return offset ^ (offset >> 7 & 7) << 4; }

// One thread's operands of wgmma.mma_async.m64nNk16.f32.bf16.bf16.
struct Wgmma {
  float* sums;
  int columns;
  bool add;
  const uint32_t* left_registers;  // Or null, for a descriptor.
  uint64_t left;
  uint64_t right;
  bool left_transposed;
  bool right_transposed;
};

void StartWgmma(Wgmma wgmma);
void CommitWgmmas();
void WaitForWgmmas(int pending_groups);

}  // namespace temper::emulator

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_HOPPER_H_
