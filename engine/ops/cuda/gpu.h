#ifndef TEMPER_ENGINE_OPS_CUDA_GPU_H_
#define TEMPER_ENGINE_OPS_CUDA_GPU_H_

namespace temper::engine::cuda_ops {

// Throws a JobError if the current device is older than Hopper.
void RequireGpuWithFp8();

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_GPU_H_
