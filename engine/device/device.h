#ifndef TEMPER_ENGINE_DEVICE_DEVICE_H_
#define TEMPER_ENGINE_DEVICE_DEVICE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "engine/core/tensor.h"
#include "engine/ops/ops.h"

namespace temper::engine {

enum class Stream : uint8_t { kCompute, kCommunication };

// Memory and two ordered streams of work. On a CPU, all work is done as it is queued.
// Not thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string Name() const = 0;
  // The dense bf16 rate that MFU is measured against, if known.
  virtual std::optional<double> PeakFlops() const = 0;
  // What this process may use in all, if it has allocated nothing yet.
  virtual int64_t MemoryLimit() const = 0;
  virtual int64_t MemoryInUse() const = 0;

  // Zeroed bytes that last as long as the device.
  virtual Tensor Allocate(int64_t bytes) = 0;
  // These take contiguous tensors and run on the compute stream. `host` is free on return, and
  // CopyOut waits for the stream.
  virtual void CopyIn(const void* host, Tensor to) = 0;
  virtual void CopyOut(Tensor from, void* host) = 0;
  virtual void Zero(Tensor tensor) = 0;

  // Events are numbered by the caller, from 0. A wait is for the event's latest record.
  virtual void Record(int event, Stream stream) = 0;
  virtual void Wait(Stream stream, int event) = 0;
  virtual void Stall(Stream stream, int microseconds) = 0;
  virtual void Synchronize() = 0;
  // Notes the time at which the compute stream gets here. Stamps are numbered as events are.
  virtual void Stamp(int stamp) = 0;
  // The stream must have passed both.
  virtual double SecondsBetween(int first, int second) const = 0;

  virtual OpsMemory MemoryOfOps(const OpsShape& shape, bool deterministic) const = 0;
  // Operations on the compute stream.
  virtual std::unique_ptr<Ops> MakeOps(const OpsShape& shape, bool deterministic,
                                       Tensor scratch) = 0;
};

// `sharers` ranks divide this host's cores and memory.
std::unique_ptr<Device> MakeCpuDevice(int sharers);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_DEVICE_DEVICE_H_
