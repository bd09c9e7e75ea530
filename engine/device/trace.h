// Kineto's trace of the GPU's kernels and of the CUDA calls that the host makes.
#ifndef TEMPER_ENGINE_DEVICE_TRACE_H_
#define TEMPER_ENGINE_DEVICE_TRACE_H_

#include <string>

namespace temper {

void StartGpuTrace();
// Writes Chrome's trace format.
void FinishGpuTrace(const std::string& path);

}  // namespace temper

#endif  // TEMPER_ENGINE_DEVICE_TRACE_H_
