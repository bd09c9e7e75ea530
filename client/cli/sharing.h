// The subcommands of `temper` by which teams share a cluster. See docs/cli.md.
#ifndef TEMPER_CLIENT_CLI_SHARING_H_
#define TEMPER_CLIENT_CLI_SHARING_H_

#include "client/cli/commands.h"
#include "temper/v1/job_service.pb.h"

namespace temper {

absl::Status PriorityCommand(const Arguments& arguments);
absl::Status UsageCommand(const Arguments& arguments);
absl::Status AuditCommand(const Arguments& arguments);
absl::Status TokenConfirmCommand(const Arguments& arguments);

// From --expires, if that was given.
absl::Status SetExpiry(const Arguments& arguments, v1::Token& token);

}  // namespace temper

#endif  // TEMPER_CLIENT_CLI_SHARING_H_
