#ifndef TEMPER_ENGINE_OPS_CUDA_CUDA_OPS_H_
#define TEMPER_ENGINE_OPS_CUDA_CUDA_OPS_H_

#include <cuda_runtime_api.h>

#include <memory>

#include "engine/ops/ops.h"

namespace temper {

// Needs no GPU. Throws a JobError that names the operation and the shape if a kernel is missing.
OpsMemory CudaOpsMemory(const OpsShape& shape, bool deterministic);

// Operations on the current device, queued on `stream`. `scratch` is OpsMemory::scratch bytes,
// with any content. If `deterministic`, equal inputs give equal bits.
std::unique_ptr<Ops> MakeCudaOps(const OpsShape& shape, bool deterministic, Tensor scratch,
                                 cudaStream_t stream);

}  // namespace temper

#endif  // TEMPER_ENGINE_OPS_CUDA_CUDA_OPS_H_
