#include "engine/ops/forms.h"

#include "engine/device/cuda_device.h"
#include "engine/ops/cuda/cuda_ops.h"
#include "engine/ops/portable/portable_ops.h"

namespace temper::engine {

std::unique_ptr<Ops> MakeOps(Device& device, const OpsShape& shape, bool deterministic,
                             Tensor scratch) {
  const auto* gpu = dynamic_cast<const CudaDevice*>(&device);
  if (gpu == nullptr) return MakePortableOps(shape);
  return MakeCudaOps(shape, deterministic, scratch, gpu->stream(Stream::kCompute));
}

OpsMemory GpuOpsMemory(const OpsShape& shape, bool deterministic, bool gpu_is_open) {
  return CudaOpsMemory(shape, deterministic, gpu_is_open ? BestCudaKernels() : CudaKernels::kSm80);
}

}  // namespace temper::engine
