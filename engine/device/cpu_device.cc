#include <ATen/Parallel.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <utility>

#include "engine/device/device.h"
#include "engine/device/host_memory.h"

namespace temper::engine {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int sharers) : sharers_(sharers) {
    at::set_num_threads(std::max(1, at::get_num_threads() / sharers));
  }

  std::string Name() const override { return "CPU"; }
  std::optional<double> PeakFlops() const override { return std::nullopt; }
  Rates MeasureRates() override { return {}; }
  int64_t MemoryLimit() const override { return HostMemory() / sharers_; }
  int64_t MemoryInUse() const override { return ResidentBytes(); }

  Tensor Allocate(int64_t bytes) override {
    return bytes == 0 ? Tensor() : blocks_.emplace_back(bytes).bytes();
  }
  void Free(Tensor block) override {
    blocks_.remove_if([&](const HostBlock& held) { return held.bytes().data == block.data; });
  }
  Tensor AllocateOnHost(int64_t bytes) override { return Allocate(bytes); }

  void CopyIn(const void* host, Tensor to) override { std::memcpy(to.data, host, to.bytes()); }
  void CopyOut(Tensor from, void* host) override { std::memcpy(host, from.data, from.bytes()); }
  void Copy(Tensor from, Tensor to, Stream stream) override {
    Queue(stream, [=] { std::memcpy(to.data, from.data, to.bytes()); });
  }
  void Zero(Tensor tensor) override { std::memset(tensor.data, 0, tensor.bytes()); }

  void Record(int event, Stream stream) override { events_[event] = EndOf(stream); }
  void Wait(Stream stream, int event) override {
    Queue(stream, [this, place = events_.at(event)] { RunUntil(place); });
  }
  void Stall(Stream stream, int microseconds) override {
    Queue(stream, [=] { usleep(microseconds); });
  }
  void Synchronize() override {
    for (const Stream stream : {Stream::kUpload, Stream::kDownload}) RunUntil(EndOf(stream));
  }
  void Stamp(int stamp) override { stamps_[stamp] = std::chrono::steady_clock::now(); }
  double SecondsBetween(int first, int second) const override {
    return std::chrono::duration<double>(stamps_.at(second) - stamps_.at(first)).count();
  }

 private:
  struct Backlog {
    std::deque<std::function<void()>> work;
    int64_t done = 0;
  };
  struct Place {
    Backlog* backlog;
    int64_t done;
  };

  Place EndOf(Stream stream) {
    Backlog& backlog = backlogs_[static_cast<int>(stream)];
    return {&backlog, backlog.done + std::ssize(backlog.work)};
  }

  void Queue(Stream stream, std::function<void()> work) {
    if (stream != Stream::kUpload && stream != Stream::kDownload) return work();
    EndOf(stream).backlog->work.push_back(std::move(work));
  }

  static void RunUntil(Place place) {
    for (Backlog& backlog = *place.backlog; backlog.done < place.done; ++backlog.done) {
      backlog.work.front()();
      backlog.work.pop_front();
    }
  }

  const int sharers_;
  std::list<HostBlock> blocks_;
  std::array<Backlog, kStreamCount> backlogs_;
  std::map<int, Place> events_;
  std::map<int, std::chrono::steady_clock::time_point> stamps_;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int sharers) { return std::make_unique<CpuDevice>(sharers); }

}  // namespace temper::engine
