#ifndef TEMPER_CLIENT_CLI_DELIVERIES_H_
#define TEMPER_CLIENT_CLI_DELIVERIES_H_

#include <functional>
#include <string>

#include "client/cli/client.h"
#include "client/cli/display.h"

namespace temper {

// Such as "mirror: done, s3://models/support-bot".
std::string Describe(const v1::Delivery& delivery);

// For a job that has stopped: waits until its results are mirrored, and fails if they cannot be.
//
// `private_cluster` is given if the daemons end with this command, and fails if they have gone.
// MLflow is then waited for too, unless it stays behind for half a minute.
absl::Status AwaitDeliveries(const Client& client, const std::string& id, Display& display,
                             const std::function<absl::Status()>& private_cluster = nullptr);

}  // namespace temper

#endif  // TEMPER_CLIENT_CLI_DELIVERIES_H_
