#include <ATen/Parallel.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <map>
#include <vector>

#include "engine/core/file.h"
#include "engine/core/units.h"
#include "engine/device/device.h"
#include "engine/ops/portable/portable_ops.h"

namespace temper::engine {
namespace {

int64_t HostMemoryShare(int sharers) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  // A container's limit; the file says "max" if there is none.
  if (int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    bytes = std::min(bytes, limit);
  }
  return bytes / sharers;
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int sharers) : sharers_(sharers) {
    at::set_num_threads(std::max(1, at::get_num_threads() / sharers));
  }
  CpuDevice(const CpuDevice&) = delete;
  CpuDevice& operator=(const CpuDevice&) = delete;
  ~CpuDevice() override {
    for (const Tensor& block : blocks_) munmap(block.data, block.bytes());
  }

  std::string Name() const override { return "CPU"; }
  std::optional<double> PeakFlops() const override { return std::nullopt; }
  int64_t MemoryLimit() const override { return HostMemoryShare(sharers_); }
  int64_t MemoryInUse() const override {
    int64_t mapped_pages = 0;
    int64_t resident_pages = 0;
    std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
    return resident_pages * sysconf(_SC_PAGESIZE);
  }

  Tensor Allocate(int64_t bytes) override {
    if (bytes == 0) return {};
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) ThrowErrno("cannot allocate " + FormatBytes(bytes));
    return blocks_.emplace_back(Tensor::Vector(data, DType::kByte, bytes));
  }
  void CopyIn(const void* host, Tensor to) override { std::memcpy(to.data, host, to.bytes()); }
  void CopyOut(Tensor from, void* host) override { std::memcpy(host, from.data, from.bytes()); }
  void Zero(Tensor tensor) override { std::memset(tensor.data, 0, tensor.bytes()); }

  void Record(int /*event*/, Stream /*stream*/) override {}
  void Wait(Stream /*stream*/, int /*event*/) override {}
  void Stall(Stream /*stream*/, int microseconds) override { usleep(microseconds); }
  void Synchronize() override {}
  void Stamp(int stamp) override { stamps_[stamp] = std::chrono::steady_clock::now(); }
  double SecondsBetween(int first, int second) const override {
    return std::chrono::duration<double>(stamps_.at(second) - stamps_.at(first)).count();
  }

  OpsMemory MemoryOfOps(const OpsShape& /*shape*/, bool /*deterministic*/) const override {
    return {};
  }
  std::unique_ptr<Ops> MakeOps(const OpsShape& shape, bool /*deterministic*/,
                               Tensor /*scratch*/) override {
    return MakePortableOps(shape);
  }

 private:
  const int sharers_;
  std::vector<Tensor> blocks_;
  std::map<int, std::chrono::steady_clock::time_point> stamps_;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int sharers) { return std::make_unique<CpuDevice>(sharers); }

}  // namespace temper::engine
