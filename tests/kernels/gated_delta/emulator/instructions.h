// PTX's warp-wide instructions and 16-bit conversions, for the emulator.
#ifndef TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_INSTRUCTIONS_H_
#define TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_INSTRUCTIONS_H_

#include <array>
#include <cstdint>

namespace temper::emulator {

// To and from the bits of fp16, or else of bf16.
uint32_t Narrow(float x, bool fp16);
float Widen(uint16_t bits, bool fp16);

void SyncWarp();
// shfl.sync.idx
float Shuffle(float x, int lane);
// ldmatrix.m8n8.x4
std::array<uint32_t, 4> LoadMatrices(const void* row, bool transpose);
// stmatrix.m8n8.x4
void StoreMatrices(void* row, const uint32_t* matrices, bool transpose);
// movmatrix.m8n8.trans
uint32_t TransposeMatrix(uint32_t matrix);
// mma.m16n8k16.row.col
void MultiplyMatrices(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, bool fp16);

}  // namespace temper::emulator

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_INSTRUCTIONS_H_
