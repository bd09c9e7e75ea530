#include "engine/ops/cuda/uploader.h"

#include <algorithm>
#include <utility>

namespace temper::engine::cuda_ops {
namespace {

// The ring holds more micro-batches than the driver's own queue of launches can, unless they are
// so long that a few keep the GPU busy.
int64_t RingSize(int64_t largest_pack) {
  constexpr int64_t kUsualLimit = (32 << 20) / sizeof(int32_t);
  return std::clamp(kUsualLimit, 4 * largest_pack, 32 * largest_pack);
}

}  // namespace

Uploader::Uploader(Tensor device, cudaStream_t stream)
    : device_(device), stream_(stream), ring_size_(RingSize(device.size())) {
  void* ring = nullptr;
  Check(cudaMallocHost(&ring, ring_size_ * sizeof(int32_t)));
  ring_.reset(static_cast<int32_t*>(ring));
}

Uploader::~Uploader() {
  if (!sent_.empty()) cudaEventSynchronize(sent_.back().done.get());
}

void Uploader::Begin() {
  constexpr size_t kMostInFlight = 1024;
  start_ += std::exchange(used_, 0);
  if (start_ % ring_size_ + device_.size() > ring_size_) start_ = RoundUp(start_, ring_size_);
  const int64_t overwritten = start_ + device_.size() - ring_size_;
  while (!sent_.empty() && (sent_.front().start < overwritten || sent_.size() >= kMostInFlight)) {
    cudaEvent_t done = sent_.front().done.get();
    const cudaError_t state = cudaEventQuery(done);
    Check(state == cudaErrorNotReady ? cudaEventSynchronize(done) : state);
    sent_.pop_front();
  }
}

int32_t* Uploader::Add(std::span<const int32_t> table) {
  const int64_t first = used_;
  used_ += Room(std::ssize(table));
  Require(used_ <= device_.size(), "tables that fit their planned memory");
  std::ranges::copy(table, staged() + first);
  return device_.as<int32_t>() + first;
}

void Uploader::Send() {
  Check(cudaMemcpyAsync(device_.data, staged(), used_ * sizeof(int32_t), cudaMemcpyHostToDevice,
                        stream_));
  cudaEvent_t done = nullptr;
  Check(cudaEventCreateWithFlags(&done, cudaEventDisableTiming));
  sent_.push_back({start_, Owned<cudaEvent_t, cudaEventDestroy>(done)});
  Check(cudaEventRecord(done, stream_));
}

}  // namespace temper::engine::cuda_ops
