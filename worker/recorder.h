#ifndef TEMPER_WORKER_RECORDER_H_
#define TEMPER_WORKER_RECORDER_H_

#include <thread>

#include "absl/synchronization/notification.h"
#include "worker/task.h"

namespace temper {

// While an attempt trains, keeps what the worker derives from metrics.jsonl: a first report.html,
// which tells `temper ui` what the folder holds, and TensorBoard's events. It has a thread of its
// own, so a slow disk holds up no rank, and it only ever warns. When destroyed, it writes the last
// steps.
class Recorder {
 public:
  explicit Recorder(Task& task) : task_(task), thread_(&Recorder::Run, this) {}
  ~Recorder() { ended_.Notify(); }

 private:
  void Run();

  Task& task_;
  absl::Notification ended_;
  std::jthread thread_;
};

}  // namespace temper

#endif  // TEMPER_WORKER_RECORDER_H_
