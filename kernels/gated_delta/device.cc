#include "kernels/gated_delta/device.h"

#include <stdexcept>
#include <string>

namespace temper::kernels::gated_delta {

Device CurrentDevice(cudaStream_t stream) {
  int index = 0;
  Check(cudaGetDevice(&index));
  Device device{.stream = stream};
  Check(cudaDeviceGetAttribute(&device.major, cudaDevAttrComputeCapabilityMajor, index));
  Check(cudaDeviceGetAttribute(&device.sms, cudaDevAttrMultiProcessorCount, index));
  Check(
      cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
  return device;
}

void Check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("gated delta rule: ") + cudaGetErrorString(status));
  }
}

}  // namespace temper::kernels::gated_delta
