#ifndef TEMPER_ENGINE_OPS_CUDA_DELTA_SHAPE_H_
#define TEMPER_ENGINE_OPS_CUDA_DELTA_SHAPE_H_

#include "engine/ops/ops.h"
#include "kernels/gated_delta/gated_delta.h"

namespace temper::engine::cuda_ops {

inline bool HasDelta(const OpsShape& shape) { return shape.value_heads > 0; }

// The table is the same for both kinds of kernel, and those for sm_80 need more scratch.
inline kernels::GatedDeltaShape DeltaShape(const OpsShape& shape, int64_t tokens,
                                           bool hopper = false) {
  return {tokens, shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim, hopper};
}

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_DELTA_SHAPE_H_
