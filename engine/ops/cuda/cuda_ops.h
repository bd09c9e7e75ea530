#ifndef TEMPER_ENGINE_OPS_CUDA_CUDA_OPS_H_
#define TEMPER_ENGINE_OPS_CUDA_CUDA_OPS_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

#include "engine/ops/ops.h"

namespace temper::engine {

// The kernels to use, where there is a choice. Those for sm_80 run on every later GPU too.
enum class CudaKernels : uint8_t { kSm80, kSm90 };

// The fastest kernels that the current device runs, or those for sm_80 if the environment has
// TEMPER_KERNELS=sm80. Throws if that variable holds anything else.
CudaKernels BestCudaKernels();

// Needs no GPU. Throws a JobError that names the operation and the shape if a kernel is missing.
// The sizes depend on the kernels.
OpsMemory CudaOpsMemory(const OpsShape& shape, bool deterministic,
                        CudaKernels choice = CudaKernels::kSm80);

// Operations on the current device, queued on `stream`. `scratch` is OpsMemory::scratch bytes,
// with any content. If `deterministic`, equal inputs give equal bits.
std::unique_ptr<Ops> MakeCudaOps(const OpsShape& shape, bool deterministic, Tensor scratch,
                                 cudaStream_t stream, CudaKernels choice = BestCudaKernels());

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_OPS_CUDA_CUDA_OPS_H_
