// Orders the work of several streams by the memory that it touches.
#ifndef TEMPER_ENGINE_DEVICE_STREAMS_H_
#define TEMPER_ENGINE_DEVICE_STREAMS_H_

#include <array>
#include <functional>
#include <random>
#include <vector>

#include "engine/device/device.h"
#include "engine/device/waits.h"

namespace temper::engine {

// The memory that a piece of work shares with other streams.
struct Access {
  std::vector<Tensor> reads;
  std::vector<Tensor> writes;
};

struct StreamOptions {
  // Only the compute stream has work, so nothing needs ordering.
  bool alone = false;
  // The longest random stall before each piece of a stream's work, to test the waits.
  std::array<int, kStreamCount> delay_microseconds{};
  uint32_t delay_seed = 1;
  // Copies between host and device take twice their time.
  bool half_host_link = false;
};

// Between Fork and Join, work has the result that it would have if it ran in the order of the
// calls, and waits for nothing else. Outside, only the compute stream has work. Not thread-safe.
class Streams {
 public:
  Streams(Device& device, const StreamOptions& options);

  void Fork();
  // `queue` puts the work on `stream`. Compute that waits for it is counted as waiting on `cause`.
  void Run(Stream stream, Wait cause, const Access& access, const std::function<void()>& queue);
  void Compute(const Access& access, const std::function<void()>& queue) {
    Run(Stream::kCompute, kOnHost, access, queue);
  }
  // Both do nothing if `from` is empty.
  void Upload(Tensor from, Tensor to) { Copy(Stream::kUpload, from, to); }
  void Download(Tensor from, Tensor to) { Copy(Stream::kDownload, from, to); }
  void Join();

  Device& device() { return device_; }
  WaitClock& waits() { return waits_; }
  StreamOptions& options() { return options_; }

 private:
  struct Work {
    int stream = 0;
    int event = -1;
    Wait cause = kOnHost;
  };
  struct Use {
    const std::byte* begin;
    const std::byte* end;
    bool writes;
    Work work;
  };

  void Copy(Stream stream, Tensor from, Tensor to);
  void Follow(int stream, const Work& work);

  Device& device_;
  StreamOptions options_;
  WaitClock waits_;
  std::minstd_rand delays_;
  std::vector<Use> uses_;
  std::array<Work, kStreamCount> latest_;
  // For each stream, the latest event of each other one that it has waited for.
  std::array<std::array<int, kStreamCount>, kStreamCount> awaited_{};
  int events_ = 0;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_DEVICE_STREAMS_H_
