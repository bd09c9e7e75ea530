#include "engine/ops/cuda/uploader.h"

#include <algorithm>

namespace temper::engine::cuda_ops {
namespace {

// More micro-batches than the driver's own queue of launches can hold.
constexpr int kSlots = 32;

}  // namespace

Uploader::Uploader(Tensor device, cudaStream_t stream) : device_(device), stream_(stream) {
  void* ring = nullptr;
  Check(cudaMallocHost(&ring, kSlots * device.bytes()));
  ring_.reset(static_cast<int32_t*>(ring));
  for (int i = 0; i < kSlots; ++i) {
    cudaEvent_t event = nullptr;
    Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    sent_.emplace_back(event);
  }
}

Uploader::~Uploader() { cudaEventSynchronize(sent_[slot_].get()); }

void Uploader::Begin() {
  slot_ = (slot_ + 1) % kSlots;
  used_ = 0;
  const cudaError_t state = cudaEventQuery(sent_[slot_].get());
  Check(state == cudaErrorNotReady ? cudaEventSynchronize(sent_[slot_].get()) : state);
}

int32_t* Uploader::Add(std::span<const int32_t> table) {
  const int64_t first = used_;
  used_ += Room(std::ssize(table));
  Require(used_ <= device_.size(), "tables that fit their planned memory");
  std::ranges::copy(table, slot() + first);
  return device_.as<int32_t>() + first;
}

void Uploader::Send() {
  Check(cudaMemcpyAsync(device_.data, slot(), used_ * sizeof(int32_t), cudaMemcpyHostToDevice,
                        stream_));
  Check(cudaEventRecord(sent_[slot_].get(), stream_));
}

}  // namespace temper::engine::cuda_ops
