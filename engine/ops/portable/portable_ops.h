#ifndef TEMPER_ENGINE_OPS_PORTABLE_PORTABLE_OPS_H_
#define TEMPER_ENGINE_OPS_PORTABLE_PORTABLE_OPS_H_

#include <cstdint>
#include <memory>

#include "engine/ops/ops.h"

namespace temper::engine {

enum class TensorPlace : uint8_t { kHost, kCuda };

// Operations composed of ATen calls. They read and write tensors of any floating type and compute
// in `arithmetic`: fp32 for training, fp64 as the reference for kernels. They need no scratch and
// save nothing. With kCuda, for references too large for a CPU, they run on the default stream.
std::unique_ptr<Ops> MakePortableOps(const OpsShape& shape, DType arithmetic = DType::kF32,
                                     TensorPlace place = TensorPlace::kHost);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_OPS_PORTABLE_PORTABLE_OPS_H_
