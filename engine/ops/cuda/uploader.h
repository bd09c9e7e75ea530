#ifndef TEMPER_ENGINE_OPS_CUDA_UPLOADER_H_
#define TEMPER_ENGINE_OPS_CUDA_UPLOADER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "engine/ops/cuda/runtime.h"

namespace temper::engine::cuda_ops {

// Sends a pack's tables to the device in one copy, in stream order, through a ring of pinned
// buffers. The host waits only if it is a whole ring of packs ahead. Not thread-safe.
class Uploader {
 public:
  // The elements of the device buffer that a table takes.
  static constexpr int64_t Room(int64_t size) { return RoundUp(size, 4); }

  // `device` is int32.
  Uploader(Tensor device, cudaStream_t stream);
  ~Uploader();

  void Begin();
  // Returns where the table will lie, 16-byte aligned, from Send until the next Send.
  int32_t* Add(std::span<const int32_t> table);
  void Send();

 private:
  int32_t* slot() const { return ring_.get() + slot_ * device_.size(); }

  Tensor device_;
  cudaStream_t stream_;
  Owned<int32_t*, cudaFreeHost> ring_;
  std::vector<Owned<cudaEvent_t, cudaEventDestroy>> sent_;
  int64_t slot_ = 0;
  int64_t used_ = 0;
};

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_UPLOADER_H_
