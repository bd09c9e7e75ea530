#ifndef TEMPER_ENGINE_DEVICE_CUDA_DEVICE_H_
#define TEMPER_ENGINE_DEVICE_CUDA_DEVICE_H_

#include <cuda_runtime_api.h>

#include <array>
#include <vector>

#include "engine/device/device.h"

namespace temper::engine {

// Throws unless `status` is success.
void CheckCudaCall(cudaError_t status, const std::string& what);

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index);
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override;

  cudaStream_t stream(Stream stream) const { return streams_[static_cast<int>(stream)]; }

  std::string Name() const override { return name_; }
  std::optional<double> PeakFlops() const override;
  int64_t MemoryLimit() const override { return limit_; }
  int64_t MemoryInUse() const override;

  Tensor Allocate(int64_t bytes) override;
  void CopyIn(const void* host, Tensor to) override;
  void CopyOut(Tensor from, void* host) override;
  void Zero(Tensor tensor) override;

  void Record(int event, Stream stream) override;
  void Wait(Stream stream, int event) override;
  void Stall(Stream stream, int microseconds) override;
  void Synchronize() override;
  void Stamp(int stamp) override;
  double SecondsBetween(int first, int second) const override;

  OpsMemory MemoryOfOps(const OpsShape& shape, bool deterministic) const override;
  std::unique_ptr<Ops> MakeOps(const OpsShape& shape, bool deterministic, Tensor scratch) override;

 private:
  std::string name_;
  int64_t limit_ = 0;
  std::array<cudaStream_t, 2> streams_{};
  std::vector<cudaEvent_t> events_;
  std::vector<cudaEvent_t> stamps_;
  std::vector<void*> blocks_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_DEVICE_CUDA_DEVICE_H_
