#include <cstring>

#include "engine/comm/communicator.h"
#include "engine/device/cuda_device.h"
#include "kernels/collective/collective.h"

namespace temper::engine {
namespace {

class RehearsalCommunicator final : public Communicator {
 public:
  explicit RehearsalCommunicator(Device& device) : gpu_(dynamic_cast<CudaDevice*>(&device)) {}

  void Gather(Peers /*peers*/, Tensor shard, Tensor whole) override {
    const auto slices = static_cast<int>(whole.cols / shard.cols);
    if (gpu_ != nullptr) {
      return CheckCudaCall(
          kernels::Repeat(shard.data, shard.bytes(), slices, whole.data, {}, stream()),
          "rehearsing a gather");
    }
    for (int s = 0; s < slices; ++s) {
      std::memcpy(whole.data + s * shard.bytes(), shard.data, shard.bytes());
    }
  }

  void ReduceScatter(Tensor whole, Write write, Tensor shard) override {
    const auto slices = static_cast<int>(whole.cols / shard.cols);
    auto* sums = shard.as<float>();
    if (gpu_ != nullptr) {
      return CheckCudaCall(kernels::SumSlices(whole.as<float>(), slices, shard.cols,
                                              write == Write::kAdd, sums, {}, stream()),
                           "rehearsing a reduce-scatter");
    }
    if (write == Write::kOverwrite) std::memset(sums, 0, shard.bytes());
    for (int s = 0; s < slices; ++s) {
      for (int64_t i = 0; i < shard.cols; ++i) sums[i] += whole.as<float>()[s * shard.cols + i];
    }
  }

  void AllReduce(Peers /*peers*/, Tensor /*values*/, Stream /*stream*/) override {}
  void Maximise(Tensor /*values*/) override {}
  std::string Transport() override { return "none"; }

 private:
  cudaStream_t stream() const { return gpu_->stream(Stream::kCommunication); }

  CudaDevice* const gpu_;  // Null on a CPU.
};

}  // namespace

std::unique_ptr<Communicator> MakeRehearsalCommunicator(Device& device) {
  return std::make_unique<RehearsalCommunicator>(device);
}

}  // namespace temper::engine
