#include "engine/device/cuda_device.h"

#include <algorithm>
#include <format>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "engine/core/error.h"
#include "engine/core/units.h"
#include "engine/ops/cuda/cuda_ops.h"
#include "kernels/collective/collective.h"

namespace temper::engine {
namespace {

// A bare context is about this large, and the plan's runtime pool already allows for it.
constexpr int64_t kContextBytes = 512 * kMiB;

// NVIDIA's data sheets, without sparsity. The first name that matches counts.
constexpr std::pair<std::string_view, double> kPeakFlops[] = {
    {"H100 PCIe", 756e12}, {"H100 NVL", 835e12}, {"H200 NVL", 835e12},
    {"H100", 989.4e12},    {"H200", 989.4e12},   {"A100", 312e12}};

std::pair<int64_t, int64_t> FreeAndTotalMemory() {
  size_t free = 0;
  size_t total = 0;
  CheckCudaCall(cudaMemGetInfo(&free, &total), "reading the GPU's memory");
  return {free, total};
}

void RecordNumbered(std::vector<cudaEvent_t>& events, int number, unsigned flags,
                    cudaStream_t stream) {
  while (std::ssize(events) <= number) {
    cudaEvent_t created = nullptr;
    CheckCudaCall(cudaEventCreateWithFlags(&created, flags), "creating an event");
    events.push_back(created);
  }
  CheckCudaCall(cudaEventRecord(events[number], stream), "recording an event");
}

}  // namespace

void CheckCudaCall(cudaError_t status, const std::string& what) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(
      std::format("CUDA failed while {}: {}", what, cudaGetErrorString(status)));
}

CudaDevice::CudaDevice(int index) {
  CheckCudaCall(cudaSetDevice(index), std::format("opening GPU {}", index));
  cudaDeviceProp properties{};
  CheckCudaCall(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");
  name_ = properties.name;
  if (properties.major < 8) {
    throw JobError("resources.device",
                   std::format("{} has compute capability {}.{}; the kernels need 8.0 or more",
                               name_, properties.major, properties.minor));
  }
  const auto [free, total] = FreeAndTotalMemory();
  limit_ = std::min(total, free + kContextBytes);

  // Other ranks wait on this rank's collectives, so those go first when blocks compete.
  int least = 0;
  int greatest = 0;
  CheckCudaCall(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
  for (const int i : {0, 1}) {
    CheckCudaCall(cudaStreamCreateWithPriority(&streams_[i], cudaStreamNonBlocking,
                                               i == 0 ? least : greatest),
                  "creating a stream");
  }
}

CudaDevice::~CudaDevice() {
  for (void* block : blocks_) cudaFree(block);
  for (cudaEvent_t event : events_) cudaEventDestroy(event);
  for (cudaEvent_t stamp : stamps_) cudaEventDestroy(stamp);
  for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
}

std::optional<double> CudaDevice::PeakFlops() const {
  for (const auto& [name, flops] : kPeakFlops) {
    if (name_.find(name) != std::string::npos) return flops;
  }
  return std::nullopt;
}

int64_t CudaDevice::MemoryInUse() const {
  const auto [free, total] = FreeAndTotalMemory();
  return total - free;
}

Tensor CudaDevice::Allocate(int64_t bytes) {
  if (bytes == 0) return {};
  void* data = nullptr;
  CheckCudaCall(cudaMalloc(&data, bytes), "allocating " + FormatBytes(bytes));
  const Tensor block = Tensor::Vector(blocks_.emplace_back(data), DType::kByte, bytes);
  Zero(block);
  return block;
}

void CudaDevice::CopyIn(const void* host, Tensor to) {
  // A copy from pageable memory returns once the source has been read.
  CheckCudaCall(cudaMemcpyAsync(to.data, host, to.bytes(), cudaMemcpyHostToDevice, streams_[0]),
                "copying to the GPU");
}

void CudaDevice::CopyOut(Tensor from, void* host) {
  CheckCudaCall(cudaMemcpyAsync(host, from.data, from.bytes(), cudaMemcpyDeviceToHost, streams_[0]),
                "running the queued work");
  CheckCudaCall(cudaStreamSynchronize(streams_[0]), "running the queued work");
}

void CudaDevice::Zero(Tensor tensor) {
  CheckCudaCall(cudaMemsetAsync(tensor.data, 0, tensor.bytes(), streams_[0]), "clearing memory");
}

void CudaDevice::Record(int event, Stream on) {
  RecordNumbered(events_, event, cudaEventDisableTiming, stream(on));
}

void CudaDevice::Stamp(int stamp) { RecordNumbered(stamps_, stamp, cudaEventDefault, streams_[0]); }

double CudaDevice::SecondsBetween(int first, int second) const {
  float milliseconds = 0;
  CheckCudaCall(cudaEventElapsedTime(&milliseconds, stamps_.at(first), stamps_.at(second)),
                "timing a wait");
  return milliseconds / 1e3;
}

void CudaDevice::Wait(Stream on, int event) {
  CheckCudaCall(cudaStreamWaitEvent(stream(on), events_.at(event)), "waiting for an event");
}

void CudaDevice::Stall(Stream on, int microseconds) {
  CheckCudaCall(kernels::Stall(microseconds, stream(on)), "stalling a stream");
}

void CudaDevice::Synchronize() {
  CheckCudaCall(cudaDeviceSynchronize(), "running the queued work");
}

OpsMemory CudaDevice::MemoryOfOps(const OpsShape& shape, bool deterministic) const {
  return CudaOpsMemory(shape, deterministic, BestCudaKernels());
}

std::unique_ptr<Ops> CudaDevice::MakeOps(const OpsShape& shape, bool deterministic,
                                         Tensor scratch) {
  return MakeCudaOps(shape, deterministic, scratch, streams_[0]);
}

}  // namespace temper::engine
