#ifndef TEMPER_ENGINE_OPS_CUDA_UPLOADER_H_
#define TEMPER_ENGINE_OPS_CUDA_UPLOADER_H_

#include <cstdint>
#include <deque>
#include <span>

#include "engine/ops/cuda/runtime.h"

namespace temper::engine::cuda_ops {

// Sends a pack's tables to the device in one copy, in stream order, through a ring of pinned
// memory in which each pack takes only what it needs. The host waits only if it is a whole ring of
// packs ahead. Not thread-safe.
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
  struct Sent {
    int64_t start;
    Owned<cudaEvent_t, cudaEventDestroy> done;
  };

  int32_t* staged() const { return ring_.get() + start_ % ring_size_; }

  Tensor device_;
  cudaStream_t stream_;
  int64_t ring_size_;
  Owned<int32_t*, cudaFreeHost> ring_;
  // Places count elements along the ring, and go on rising from one lap to the next.
  std::deque<Sent> sent_;
  int64_t start_ = 0;
  int64_t used_ = 0;
};

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_UPLOADER_H_
