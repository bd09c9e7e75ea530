#include "worker/delivery.h"

#include "absl/log/absl_log.h"
#include "google/protobuf/json/json.h"

namespace temper {
namespace {

void Note(Task& task, v1::Delivery delivery) {
  delivery.set_problem(task.Clean(delivery.problem()));
  task.Update([&](v1::TaskReport& report) {
    auto& known = *report.mutable_deliveries();
    const auto same = std::ranges::find(known, delivery.target(), &v1::Delivery::target);
    (same == known.end() ? *known.Add() : *same) = delivery;
  });
}

absl::Status Run(Task& task, const StageOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Child> child,
                        StartPython("deliver", task.spec().delivery(), options));
  const StageListener listener{.cancelled = [&] { return task.killed(); },
                               .log =
                                   [&](const std::string& line) {
                                     ABSL_LOG(WARNING)
                                         << task.spec().job_id() << ": " << task.Clean(line);
                                   }};
  return Follow("the delivery", *child, listener, [&]() -> absl::StatusOr<bool> {
    while (const std::optional<std::string> line = child->NextLine()) {
      v1::Delivery delivery;
      ABSL_RETURN_IF_ERROR(google::protobuf::json::JsonStringToMessage(*line, &delivery));
      Note(task, std::move(delivery));
    }
    return child->ended() && child->exit_status() == 0;
  });
}

}  // namespace

absl::Status Deliver(Task& task, const StageOptions& options) {
  absl::Status status = Run(task, options);
  if (status.ok() || absl::IsCancelled(status)) return status;
  const v1::TaskReport report = task.Report();
  for (v1::Delivery delivery : task.spec().delivery().job().deliveries()) {
    const auto news =
        std::ranges::find(report.deliveries(), delivery.target(), &v1::Delivery::target);
    if (news != report.deliveries().end()) delivery = *news;
    if (delivery.state() != v1::DELIVERY_STATE_PENDING) continue;
    delivery.set_problem(status.message());
    Note(task, std::move(delivery));
  }
  return absl::OkStatus();
}

std::vector<std::string> DestinationSecrets(const v1::Task& task) {
  const v1::S3Access& s3 = task.confinement().s3();
  std::vector<std::string> secrets = {s3.secret_access_key(), s3.session_token(),
                                      task.delivery().mlflow().token(),
                                      task.delivery().mlflow().password()};
  for (const char* name : {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "MLFLOW_TRACKING_TOKEN"}) {
    secrets.push_back(GetEnv(name));
  }
  return secrets;
}

}  // namespace temper
