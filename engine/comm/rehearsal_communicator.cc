#include <algorithm>
#include <cstring>

#include "engine/comm/bf16_reduction.h"
#include "engine/comm/communicator.h"
#include "engine/device/cuda_device.h"
#include "kernels/collective/collective.h"

namespace temper::engine {
namespace {

class RehearsalCommunicator final : public Communicator {
 public:
  RehearsalCommunicator(Device& device, const Topology& topology, const std::optional<Rates>& paced)
      : gpu_(dynamic_cast<CudaDevice*>(&device)), topology_(topology), paced_(paced) {}

  void Divide(const Topology& topology, bool /*by_host*/) override { topology_ = topology; }

  void Gather(Peers peers, Tensor shard, Tensor whole) override {
    const auto slices = static_cast<int>(whole.cols / shard.cols);
    // An FP8 shard may be cut from the transposes of copies. If the copies lined up, it would
    // repeat itself in step with the gradients, and amplify them in every layer.
    const int turn = shard.dtype == DType::kE4M3 ? 32 : 0;
    if (gpu_ != nullptr) {
      return CheckCudaCall(kernels::Repeat(shard.data, shard.bytes(), slices, turn, whole.data,
                                           PaceOf(peers, whole.bytes()), stream()),
                           "rehearsing a gather");
    }
    for (int64_t s = 0; s < slices; ++s) {
      auto* const copy = whole.data + s * shard.bytes();
      auto* const end = copy + shard.bytes();
      std::memmove(copy, shard.data, shard.bytes());
      std::rotate(copy, end - s * (s + 1) / 2 * turn % shard.bytes(), end);
    }
  }

  void ReduceScatter(Tensor whole, bool add, Tensor shard, Tensor staging) override {
    const auto slices = static_cast<int>(whole.cols / shard.cols);
    auto* sums = shard.as<float>();
    if (gpu_ == nullptr) {
      if (!add) std::memset(sums, 0, shard.bytes());
      for (int s = 0; s < slices; ++s) {
        for (int64_t i = 0; i < shard.cols; ++i) sums[i] += whole.as<float>()[s * shard.cols + i];
      }
    } else if (staging.empty()) {
      CheckCudaCall(kernels::SumSlices(whole.as<float>(), slices, shard.cols, add, sums,
                                       PaceOf(Peers::kGroup, whole.bytes()), stream()),
                    "rehearsing a reduce-scatter");
    } else {
      const auto exchange = [&](const uint16_t* sent, uint16_t* received, int64_t size) {
        const int64_t bytes = 2 * size * slices;
        CheckCudaCall(
            kernels::Repeat(sent, bytes, 1, 0, received, PaceOf(Peers::kGroup, bytes), stream()),
            "rehearsing an all-to-all");
      };
      ReduceScatterInBf16(whole, add, shard, staging, stream(), exchange);
    }
  }

  void AllReduce(Peers peers, Tensor values, Stream on) override {
    if (gpu_ == nullptr || !paced_) return;
    CheckCudaCall(kernels::Hold(PaceOf(peers, 2 * values.bytes()), gpu_->stream(on)),
                  "rehearsing an all-reduce");
  }
  void Maximise(Tensor values) override { AllReduce(Peers::kGroup, values, Stream::kCompute); }

  std::string Transport() override { return "none"; }

 private:
  cudaStream_t stream() const { return gpu_->stream(Stream::kCommunication); }

  kernels::Pace PaceOf(Peers peers, int64_t bytes) const {
    if (!paced_) return {};
    const double rate =
        topology_.CrossesHosts(peers) ? paced_->between_hosts_bytes : paced_->within_host_bytes;
    return {topology_.RingBytes(peers, static_cast<double>(bytes)) /
            (rate * topology_.LinkShare(peers))};
  }

  CudaDevice* const gpu_;  // Null on a CPU.
  Topology topology_;
  const std::optional<Rates> paced_;
};

}  // namespace

std::unique_ptr<Communicator> MakeRehearsalCommunicator(Device& device, const Topology& topology,
                                                        const std::optional<Rates>& paced) {
  return std::make_unique<RehearsalCommunicator>(device, topology, paced);
}

}  // namespace temper::engine
