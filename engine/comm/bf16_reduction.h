#ifndef TEMPER_ENGINE_COMM_BF16_REDUCTION_H_
#define TEMPER_ENGINE_COMM_BF16_REDUCTION_H_

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "engine/core/tensor.h"
#include "engine/device/cuda_device.h"
#include "kernels/collective/collective.h"

namespace temper::engine {

// A reduce-scatter that sends bf16 and sums in fp32, a part of every slice at a time.
// exchange(sent, received, size) is an all-to-all of `size` elements for each rank.
template <typename Exchange>
void ReduceScatterInBf16(Tensor whole, bool add, Tensor shard, Tensor staging, cudaStream_t stream,
                         const Exchange& exchange) {
  const auto slices = static_cast<int>(whole.cols / shard.cols);
  const int64_t most = staging.cols / 2 / slices / 128 * 128;
  auto* sent = staging.as<uint16_t>();
  uint16_t* received = sent + most * slices;
  for (int64_t first = 0; first < shard.cols; first += most) {
    const int64_t size = std::min(most, shard.cols - first);
    CheckCudaCall(
        kernels::PackSlices(whole.as<float>() + first, slices, shard.cols, size, sent, stream),
        "rounding gradients");
    exchange(sent, received, size);
    CheckCudaCall(
        kernels::SumSlices(received, slices, size, add, shard.as<float>() + first, stream),
        "adding gradients");
  }
}

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_COMM_BF16_REDUCTION_H_
