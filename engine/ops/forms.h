// Chooses the form of the operations that suits a device.
#ifndef TEMPER_ENGINE_OPS_FORMS_H_
#define TEMPER_ENGINE_OPS_FORMS_H_

#include <memory>

#include "engine/device/device.h"
#include "engine/ops/ops.h"

namespace temper::engine {

// On the device's compute stream. `scratch` is OpsMemory::scratch bytes.
std::unique_ptr<Ops> MakeOps(Device& device, const OpsShape& shape, bool deterministic,
                             Tensor scratch);

// For the GPU that is open or, without one, for the kernels that need the most memory.
OpsMemory GpuOpsMemory(const OpsShape& shape, bool deterministic, bool gpu_is_open);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_OPS_FORMS_H_
