#ifndef TEMPER_KERNELS_GATED_DELTA_DEVICE_H_
#define TEMPER_KERNELS_GATED_DELTA_DEVICE_H_

#include <cuda_runtime_api.h>

namespace temper::kernels::gated_delta {

struct Device {
  cudaStream_t stream;
  int major;  // Of its compute capability.
  int sms;
  int shared_bytes;  // The most for one block.
};

Device CurrentDevice(cudaStream_t stream);

// Throws std::runtime_error for an error.
void Check(cudaError_t status);

}  // namespace temper::kernels::gated_delta

#endif  // TEMPER_KERNELS_GATED_DELTA_DEVICE_H_
