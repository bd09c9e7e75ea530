#include "worker/recorder.h"

#include "worker/tensorboard.h"

namespace temper {

void Recorder::Run() {
  const v1::OutputSpec& output = task_.spec().spec().output();
  EventFile events(output.dir());
  bool reported = false;
  bool warned = false;
  for (bool last = false; !last;) {
    last = ended_.WaitForNotificationWithTimeout(absl::Seconds(1));
    // Until rank 0 has started, metrics.jsonl may still have the steps that it will cut back.
    if (!last && !task_.Report().has_started()) continue;
    if (!last && !std::exchange(reported, true)) task_.LeaveReport(/*ended=*/false);
    if (!output.tensorboard() || !HoldsOutput(task_.spec())) continue;
    const absl::Status status = events.Update();
    if (!status.ok() && !std::exchange(warned, true)) task_.Warn(std::string(status.message()));
  }
}

}  // namespace temper
