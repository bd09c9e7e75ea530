// Takes the place of kernels/gated_delta/ptx.cuh, so that the kernels compile for the emulator.
#ifndef TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_KERNELS_GATED_DELTA_PTX_CUH_
#define TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_KERNELS_GATED_DELTA_PTX_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/gated_delta/device.h"
#include "tests/kernels/gated_delta/emulator/emulator.h"
#include "tests/kernels/gated_delta/emulator/instructions.h"

#define TEMPER_DEVICE inline
#define TEMPER_KERNEL(threads, blocks)

namespace temper::kernels::gated_delta {

using emulator::BlockCount;
using emulator::BlockIndex;
using emulator::CommitCopies;
using emulator::SharedMemory;
using emulator::Shuffle;
using emulator::SyncBlock;
using emulator::SyncWarp;
using emulator::ThreadIndex;
using emulator::TransposeMatrix;

template <typename... Arguments>
void Launch(void (*kernel)(Arguments...), int blocks, int threads, int shared_bytes,
            const Device& device, Arguments... arguments) {
  Check(shared_bytes <= device.shared_bytes ? cudaSuccess : cudaErrorInvalidValue);
  emulator::RunGrid(blocks, threads, shared_bytes, [&] { kernel(arguments...); });
}

inline void FollowPrevious() {}

inline float ShuffleXor(float x, int mask) { return Shuffle(x, (ThreadIndex() % 32) ^ mask); }

inline void CopyAsync16(void* to, const void* from, bool valid) {
  emulator::CopyAsync(to, from, 16, valid);
}

template <int kPending>
void WaitForCopies() {
  emulator::WaitForCopies(kPending);
}

template <bool kTranspose>
void LoadMatrices(const void* row, uint32_t& m0, uint32_t& m1, uint32_t& m2, uint32_t& m3) {
  const auto matrices = emulator::LoadMatrices(row, kTranspose);
  m0 = matrices[0];
  m1 = matrices[1];
  m2 = matrices[2];
  m3 = matrices[3];
}

template <bool kFp16>
void MultiplyMatrices(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  emulator::MultiplyMatrices(c, a, b0, b1, kFp16);
}

template <bool kFp16>
uint32_t PackPair(float low, float high) {
  return emulator::Narrow(low, kFp16) | emulator::Narrow(high, kFp16) << 16;
}

template <bool kFp16>
void UnpackPair(uint32_t pair, float& low, float& high) {
  low = emulator::Widen(pair & 0xFFFF, kFp16);
  high = emulator::Widen(pair >> 16, kFp16);
}

inline float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float InverseRoot(float x) { return 1 / std::sqrt(x); }

}  // namespace temper::kernels::gated_delta

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_KERNELS_GATED_DELTA_PTX_CUH_
