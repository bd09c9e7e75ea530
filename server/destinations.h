// The MLflow server and the buckets that a team's jobs may use.
#ifndef TEMPER_SERVER_DESTINATIONS_H_
#define TEMPER_SERVER_DESTINATIONS_H_

#include "common/system.h"
#include "temper/v1/controller.pb.h"

namespace temper {

// Holds secrets, which go to workers and nowhere else.
struct Destinations {
  // No `uri`: jobs are not tracked.
  v1::MlflowAccess mlflow;
  v1::S3Access s3;
};

// Checks the team's `mlflow` and `s3`, and reads the files that they name, relative to `base`.
absl::StatusOr<Destinations> ReadDestinations(const fs::path& base,
                                              const v1::ControllerConfig::TeamConfig& team);

// For a controller without teams, from its own MLFLOW_* settings.
Destinations DestinationsFromEnvironment();

// PermissionDenied unless each s3:// path of the job lies under one of the prefixes.
absl::Status CheckBuckets(v1::JobSpec spec, const v1::S3Access& s3);

}  // namespace temper

#endif  // TEMPER_SERVER_DESTINATIONS_H_
