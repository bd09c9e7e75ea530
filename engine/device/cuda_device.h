#ifndef TEMPER_ENGINE_DEVICE_CUDA_DEVICE_H_
#define TEMPER_ENGINE_DEVICE_CUDA_DEVICE_H_

#include <cuda_runtime_api.h>

#include <array>
#include <list>
#include <vector>

#include "engine/device/device.h"
#include "engine/device/host_memory.h"

namespace temper::engine {

// Throws unless `status` is success. The error is the host's if no job could have caused it.
void CheckCudaCall(cudaError_t status, const std::string& what);

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index);
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override;

  cudaStream_t stream(Stream stream) const { return streams_[static_cast<int>(stream)]; }
  // For the calling thread.
  void MakeCurrent() const;

  std::string Name() const override { return name_; }
  std::optional<double> PeakFlops() const override;
  Rates MeasureRates() override;
  int64_t MemoryLimit() const override;
  int64_t MemoryInUse() const override;

  Tensor Allocate(int64_t bytes) override;
  void Free(Tensor block) override;
  Tensor AllocateOnHost(int64_t bytes) override;
  void CopyIn(const void* host, Tensor to) override;
  void CopyOut(Tensor from, void* host) override;
  void Copy(Tensor from, Tensor to, Stream stream) override;
  void Zero(Tensor tensor) override;

  void Record(int event, Stream stream) override;
  void Wait(Stream stream, int event) override;
  void Stall(Stream stream, int microseconds) override;
  void Synchronize() override;
  void Stamp(int stamp) override;
  double SecondsBetween(int first, int second) const override;

 private:
  int Attribute(cudaDeviceAttr attribute) const;
  std::optional<int> NumaNode() const;

  const int index_;
  std::string name_;
  std::array<cudaStream_t, kStreamCount> streams_{};
  std::vector<cudaEvent_t> events_;
  std::vector<cudaEvent_t> stamps_;
  std::vector<void*> blocks_;
  std::list<HostBlock> host_blocks_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_DEVICE_CUDA_DEVICE_H_
