#include "engine/device/cuda_device.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <format>
#include <fstream>
#include <string_view>
#include <utility>

#include "engine/core/error.h"
#include "engine/core/units.h"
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
  constexpr std::array kOfTheHost = {
      cudaErrorInitializationError,  cudaErrorInsufficientDriver,
      cudaErrorDevicesUnavailable,   cudaErrorNoDevice,
      cudaErrorInvalidDevice,        cudaErrorECCUncorrectable,
      cudaErrorNvlinkUncorrectable,  cudaErrorSystemNotReady,
      cudaErrorSystemDriverMismatch, cudaErrorCompatNotSupportedOnDevice};
  throw Error(std::ranges::count(kOfTheHost, status) > 0 ? Owner::kHost : Owner::kUnknown,
              Cause::kDevice,
              std::format("CUDA failed while {}: {}", what, cudaGetErrorString(status)));
}

CudaDevice::CudaDevice(int index) : index_(index) {
  MakeCurrent();
  cudaDeviceProp properties{};
  CheckCudaCall(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");
  name_ = properties.name;
  if (properties.major < 8) {
    throw JobError("resources.device",
                   std::format("{} has compute capability {}.{}; the kernels need 8.0 or more",
                               name_, properties.major, properties.minor));
  }

  // Other ranks wait on this rank's collectives, so those go first when blocks compete.
  int least = 0;
  int greatest = 0;
  CheckCudaCall(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
  for (int i = 0; i < kStreamCount; ++i) {
    CheckCudaCall(cudaStreamCreateWithPriority(&streams_[i], cudaStreamNonBlocking,
                                               i == 0 ? least : greatest),
                  "creating a stream");
  }
}

CudaDevice::~CudaDevice() {
  for (void* block : blocks_) cudaFree(block);
  for (const HostBlock& block : host_blocks_) cudaHostUnregister(block.bytes().data);
  for (cudaEvent_t event : events_) cudaEventDestroy(event);
  for (cudaEvent_t stamp : stamps_) cudaEventDestroy(stamp);
  for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
}

void CudaDevice::MakeCurrent() const {
  CheckCudaCall(cudaSetDevice(index_), std::format("opening GPU {}", index_));
}

int CudaDevice::Attribute(cudaDeviceAttr attribute) const {
  int value = 0;
  CheckCudaCall(cudaDeviceGetAttribute(&value, attribute, index_), "reading the GPU's properties");
  return value;
}

std::optional<int> CudaDevice::NumaNode() const {
  int node = -1;
  std::ifstream(std::format("/sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.0/numa_node",
                            Attribute(cudaDevAttrPciDomainId), Attribute(cudaDevAttrPciBusId),
                            Attribute(cudaDevAttrPciDeviceId))) >>
      node;
  return node >= 0 ? std::optional(node) : std::nullopt;
}

// The H100's, scaled by this GPU's data sheet and by timed copies. Those are rounded to a
// generation of PCIe, so that noise seldom changes a plan. A link that is shared may fall between
// two.
Rates CudaDevice::MeasureRates() {
  constexpr double kH100Flops = 989.4e12;
  constexpr double kH100Bytes = 3.35e12;
  Rates rates{.sms = Attribute(cudaDevAttrMultiProcessorCount)};
  const double flops_a_clock = Attribute(cudaDevAttrComputeCapabilityMinor) == 0 ? 2048 : 768;
  rates.gemm_flops *=
      PeakFlops().value_or(flops_a_clock * rates.sms * 1e3 * Attribute(cudaDevAttrClockRate)) /
      kH100Flops;
  rates.memory_bytes *= 2e3 * Attribute(cudaDevAttrMemoryClockRate) *
                        Attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 / kH100Bytes;

  const Tensor host = AllocateOnHost(16 * kMiB);
  const Tensor own = Allocate(host.bytes());
  const auto share = [&](Tensor from, Tensor to, double usual_rate) {
    std::array<double, 5> seconds{};
    for (double& each : seconds) {
      Stamp(0);
      Copy(from, to, Stream::kCompute);
      Stamp(1);
      Synchronize();
      each = SecondsBetween(0, 1);
    }
    std::ranges::sort(seconds);
    const double generations =
        std::log2(static_cast<double>(to.bytes()) / seconds[seconds.size() / 2] / usual_rate);
    return std::exp2(generations < 0 ? std::round(2 * generations) / 2 : std::round(generations));
  };
  const double up = share(host, own, rates.upload_bytes);
  const double down = share(own, host, rates.download_bytes);
  Free(own);
  rates.upload_bytes *= up;
  rates.download_bytes *= down;
  rates.both_ways_bytes *= std::min(up, down);
  return rates;
}

int64_t CudaDevice::MemoryLimit() const {
  const auto [free, total] = FreeAndTotalMemory();
  return std::min(total, free + kContextBytes);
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

void CudaDevice::Free(Tensor block) {
  if (std::erase(blocks_, block.data) > 0) CheckCudaCall(cudaFree(block.data), "freeing memory");
  host_blocks_.remove_if([&](const HostBlock& held) {
    if (held.bytes().data != block.data) return false;
    CheckCudaCall(cudaHostUnregister(block.data), "freeing host memory");
    return true;
  });
}

Tensor CudaDevice::AllocateOnHost(int64_t bytes) {
  if (bytes == 0) return {};
  HostBlock& block = host_blocks_.emplace_back(bytes);
  block.Populate(NumaNode());
  const cudaError_t status = cudaHostRegister(block.bytes().data, bytes, cudaHostRegisterMapped);
  if (status == cudaSuccess) return block.bytes();
  host_blocks_.pop_back();
  int64_t pinned = 0;
  for (const HostBlock& earlier : host_blocks_) pinned += earlier.bytes().bytes();
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  throw JobError(
      "training.offload",
      std::format("the plan pins {} of host memory or more, and this host stopped after {} "
                  "({}; its limit on locked memory is {}); raise the limit, or lower "
                  "resources.host_memory_gib",
                  FormatBytes(pinned + bytes), FormatBytes(pinned), cudaGetErrorString(status),
                  locked.rlim_cur == RLIM_INFINITY
                      ? "none"
                      : FormatBytes(static_cast<int64_t>(locked.rlim_cur))));
}

void CudaDevice::Copy(Tensor from, Tensor to, Stream on) {
  CheckCudaCall(cudaMemcpyAsync(to.data, from.data, to.bytes(), cudaMemcpyDefault, stream(on)),
                "queueing a copy");
}

void CudaDevice::CopyIn(const void* host, Tensor to) {
  // A copy from pageable memory returns once the source has been read.
  CheckCudaCall(cudaMemcpyAsync(to.data, host, to.bytes(), cudaMemcpyDefault, streams_[0]),
                "copying to the GPU");
}

void CudaDevice::CopyOut(Tensor from, void* host) {
  CheckCudaCall(cudaMemcpyAsync(host, from.data, from.bytes(), cudaMemcpyDefault, streams_[0]),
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

}  // namespace temper::engine
