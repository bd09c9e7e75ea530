// Kernels of the communication stream. Sizes are multiples of 16 bytes and pointers aligned to
// that. Each returns the launch's status.
#ifndef TEMPER_KERNELS_COLLECTIVE_COLLECTIVE_H_
#define TEMPER_KERNELS_COLLECTIVE_COLLECTIVE_H_

#include <cuda_runtime_api.h>

#include <cstdint>

namespace temper::kernels {

// out[i] = the sum over s of in[s * size + i], plus out[i] if `add`.
cudaError_t SumSlices(const float* in, int slices, int64_t size, bool add, float* out,
                      cudaStream_t stream);

// Writes `copies` copies of `in`, one after another.
cudaError_t Repeat(const void* in, int64_t bytes, int copies, void* out, cudaStream_t stream);

// Holds the stream up, with one sleeping thread.
cudaError_t Stall(int microseconds, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_COLLECTIVE_COLLECTIVE_H_
