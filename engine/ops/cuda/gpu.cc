// What the current device can run.
#include "engine/ops/cuda/gpu.h"

#include <cstdlib>
#include <string>

#include "engine/core/error.h"
#include "engine/ops/cuda/cuda_ops.h"
#include "engine/ops/cuda/runtime.h"

namespace temper::engine {
namespace cuda_ops {
namespace {

int MajorCapability() {
  int device = 0;
  int major = 0;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  return major;
}

}  // namespace

void RequireGpuWithFp8() {
  if (MajorCapability() < 9) {
    throw JobError("training.precision",
                   "training.precision is fp8, which needs a Hopper or newer GPU; use bf16");
  }
}

}  // namespace cuda_ops

CudaKernels BestCudaKernels() {
  const char* variable = std::getenv("TEMPER_KERNELS");  // NOLINT(concurrency-mt-unsafe)
  const std::string forced = variable == nullptr ? "" : variable;
  if (!forced.empty() && forced != "sm80") {
    throw std::invalid_argument("TEMPER_KERNELS is \"" + forced +
                                "\"; set it to sm80, or unset it for the GPU's fastest kernels");
  }
  const int major = cuda_ops::MajorCapability();
  if (major < 8) throw std::runtime_error("this GPU is older than sm_80, the oldest with kernels");
  return major == 9 && forced.empty() ? CudaKernels::kSm90 : CudaKernels::kSm80;
}

}  // namespace temper::engine
