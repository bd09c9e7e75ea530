// Kernels of the communication stream. Sizes are multiples of 16 bytes and pointers aligned to
// that. Each returns the launch's status.
#ifndef TEMPER_KERNELS_COLLECTIVE_COLLECTIVE_H_
#define TEMPER_KERNELS_COLLECTIVE_COLLECTIVE_H_

#include <cuda_runtime_api.h>

#include <cstdint>

namespace temper::kernels {

// With seconds above 0, a kernel takes from the GPU what NCCL would during a collective of that
// length: kPacedBlocks blocks move all the data, and each keeps an SM to itself until `seconds`
// after it began.
struct Pace {
  double seconds = 0;
};
inline constexpr int kPacedBlocks = 16;

// out[i] = the sum over s of in[s * size + i], plus out[i] if `add`. Sums are fp32, in the order of
// the slices. The second and third take bf16.
cudaError_t SumSlices(const float* in, int slices, int64_t size, bool add, float* out, Pace pace,
                      cudaStream_t stream);
cudaError_t SumSlices(const uint16_t* in, int slices, int64_t size, bool add, float* out, Pace pace,
                      cudaStream_t stream);
inline cudaError_t SumSlices(const uint16_t* in, int slices, int64_t size, bool add, float* out,
                             cudaStream_t stream) {
  return SumSlices(in, slices, size, add, out, {}, stream);
}

// out[s * size + i] = in[s * stride + i], rounded to bf16.
cudaError_t PackSlices(const float* in, int slices, int64_t stride, int64_t size, uint16_t* out,
                       cudaStream_t stream);

// Writes `copies` copies of `in`, one after another, with copy n rotated right by
// (1 + ... + n) * `turn` bytes. `in` may be one that is not rotated.
cudaError_t Repeat(const void* in, int64_t bytes, int copies, int turn, void* out, Pace pace,
                   cudaStream_t stream);

// A paced kernel with no data.
cudaError_t Hold(Pace pace, cudaStream_t stream);

// Holds the stream up, with one sleeping thread.
cudaError_t Stall(int microseconds, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_COLLECTIVE_COLLECTIVE_H_
