#include "client/cli/deliveries.h"

#include "absl/time/clock.h"
#include "common/job.h"

namespace temper {
namespace {

constexpr absl::Duration kTrackerPatience = absl::Seconds(30);
constexpr absl::Duration kPollInterval = absl::Milliseconds(200);

v1::Delivery Find(const v1::Job& job, v1::DeliveryTarget target) {
  const auto found = std::ranges::find(job.deliveries(), target, &v1::Delivery::target);
  return found == job.deliveries().end() ? v1::Delivery() : *found;
}

bool IsPending(const v1::Delivery& delivery) {
  return delivery.state() == v1::DELIVERY_STATE_PENDING;
}

}  // namespace

std::string Describe(const v1::Delivery& delivery) {
  std::string text = absl::StrCat(ShortName(delivery.target()), ": ", ShortName(delivery.state()));
  if (!delivery.location().empty()) absl::StrAppend(&text, ", ", delivery.location());
  if (!delivery.problem().empty()) absl::StrAppend(&text, "; ", delivery.problem());
  return text;
}

absl::Status AwaitDeliveries(const Client& client, const std::string& id, Display& display,
                             const std::function<absl::Status()>& private_cluster) {
  const int signals = StopSignals();
  v1::Delivery mirror;
  v1::Delivery tracker;
  for (absl::Time well = absl::Now();; absl::SleepFor(kPollInterval)) {
    const absl::StatusOr<v1::Job> job = client.GetJob(id);
    ABSL_RETURN_IF_ERROR(private_cluster ? private_cluster() : absl::OkStatus());
    if (absl::IsUnavailable(job.status())) continue;
    if (absl::IsNotFound(job.status())) return absl::OkStatus();  // It was deleted at once.
    ABSL_RETURN_IF_ERROR(job.status());
    mirror = Find(*job, v1::DELIVERY_TARGET_MIRROR);
    tracker = Find(*job, v1::DELIVERY_TARGET_MLFLOW);
    if (tracker.problem().empty()) well = absl::Now();
    const bool tracks = private_cluster && absl::Now() - well < kTrackerPatience;
    if (StopSignals() > signals || !(IsPending(mirror) || (tracks && IsPending(tracker)))) break;
    display.Status(Describe(IsPending(mirror) ? mirror : tracker), /*minor=*/false);
  }
  display.Clear();
  if (tracker.target()) display.Say(Describe(tracker));
  if (private_cluster && IsPending(tracker)) {
    display.Say("warning: MLflow is behind; the same command sends it the rest");
  }
  if (mirror.state() == v1::DELIVERY_STATE_DONE) display.Say(Describe(mirror));
  if (IsPending(mirror)) {
    return absl::CancelledError("the results are not mirrored yet; the same command does that");
  }
  if (mirror.state() != v1::DELIVERY_STATE_FAILED) return absl::OkStatus();
  return absl::AbortedError("the results are in output.dir, but were not mirrored: " +
                            mirror.problem());
}

}  // namespace temper
