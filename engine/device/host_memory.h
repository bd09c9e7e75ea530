#ifndef TEMPER_ENGINE_DEVICE_HOST_MEMORY_H_
#define TEMPER_ENGINE_DEVICE_HOST_MEMORY_H_

#include <cstdint>
#include <optional>

#include "engine/core/tensor.h"

namespace temper::engine {

// The host's memory, or the lowest limit of this process's control groups.
int64_t HostMemory();
int64_t ResidentBytes();
int64_t PeakResidentBytes();

// Zeroed pages of this process's own.
class HostBlock {
 public:
  explicit HostBlock(int64_t bytes);
  HostBlock(const HostBlock&) = delete;
  HostBlock& operator=(const HostBlock&) = delete;
  ~HostBlock();

  // Takes the pages now, on `numa_node` while that has room. Several threads and huge pages make
  // this much quicker than leaving it to whoever pins them.
  void Populate(std::optional<int> numa_node);

  Tensor bytes() const { return bytes_; }

 private:
  Tensor bytes_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_DEVICE_HOST_MEMORY_H_
