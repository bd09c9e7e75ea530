#include "engine/device/streams.h"

#include <algorithm>

namespace temper::engine {

Streams::Streams(Device& device, const StreamOptions& options)
    : device_(device), options_(options), waits_(device), delays_(options.delay_seed) {}

void Streams::Fork() {
  if (options_.alone) return;
  uses_.clear();
  latest_ = {};
  awaited_ = {};
  events_ = 1;
  device_.Record(0, Stream::kCompute);
  for (int other = 1; other < kStreamCount; ++other) device_.Wait(static_cast<Stream>(other), 0);
}

void Streams::Follow(int stream, const Work& work) {
  if (work.stream == stream || work.event <= awaited_[stream][work.stream]) return;
  awaited_[stream][work.stream] = work.event;
  const auto wait = [&] { device_.Wait(static_cast<Stream>(stream), work.event); };
  static_cast<Stream>(stream) == Stream::kCompute ? waits_.During(work.cause, wait) : wait();
}

void Streams::Run(Stream on, Wait cause, const Access& access, const std::function<void()>& queue) {
  const auto stream = static_cast<int>(on);
  const Work work{stream, events_, cause};
  std::vector<Use> uses;
  for (const bool writes : {false, true}) {
    for (const Tensor& tensor : writes ? access.writes : access.reads) {
      if (options_.alone || tensor.empty()) continue;
      const Tensor last_row = tensor.Rows(tensor.rows - 1, 1);
      uses.push_back({tensor.data, last_row.data + last_row.bytes(), writes, work});
    }
  }
  std::array<Work, kStreamCount> awaits;
  for (const Use& use : uses) {
    for (const Use& earlier : uses_) {
      const bool conflicts =
          (use.writes || earlier.writes) && use.begin < earlier.end && earlier.begin < use.end;
      if (conflicts)
        awaits[earlier.work.stream] =
            std::ranges::max(awaits[earlier.work.stream], earlier.work, {}, &Work::event);
    }
  }
  for (const Work& earlier : awaits) Follow(stream, earlier);

  if (const int delay = options_.delay_microseconds[stream]; delay > 0) {
    device_.Stall(on, static_cast<int>(delays_() % delay));
  }
  // The host can be held up in a collective, and on a CPU it does all of it.
  on == Stream::kCommunication ? waits_.During(cause, queue) : queue();
  if (uses.empty()) return;

  device_.Record(events_++, on);
  latest_[stream] = work;
  for (const Use& use : uses) {
    // Whatever would wait for one of these now waits for `use`, which follows it.
    std::erase_if(uses_, [&](const Use& earlier) {
      return use.begin <= earlier.begin && earlier.end <= use.end &&
             (use.writes || (!earlier.writes && earlier.work.stream == stream));
    });
    uses_.push_back(use);
  }
}

void Streams::Copy(Stream stream, Tensor from, Tensor to) {
  if (from.empty()) return;
  Run(stream, kOnHostLink, {{from}, {to}}, [&] {
    device_.Copy(from, to, stream);
    if (options_.half_host_link) device_.Copy(from, to, stream);
  });
}

void Streams::Join() {
  for (const Work& work : latest_) Follow(static_cast<int>(Stream::kCompute), work);
}

}  // namespace temper::engine
