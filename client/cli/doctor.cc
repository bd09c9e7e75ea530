// `temper doctor`: the checks that a worker makes of its host.
#include <iostream>

#include "client/cli/client.h"
#include "client/cli/commands.h"
#include "client/cli/job_input.h"
#include "client/cli/table.h"
#include "common/job.h"
#include "common/text.h"
#include "google/protobuf/json/json.h"
#include "temper/v1/doctor.pb.h"

namespace temper {
namespace {

v1::HostCheck CheckController(const Endpoint& endpoint) {
  const absl::StatusOr<Client> client = Client::Connect(endpoint);
  const absl::Status status = client.ok() ? client->GetTeam().status() : client.status();
  // A worker's token has no team to ask about, and a refusal for that reason is an answer too.
  const bool answers = client.ok() && !absl::IsUnavailable(status) &&
                       !absl::IsUnauthenticated(status) && !absl::IsDeadlineExceeded(status);
  v1::HostCheck check;
  check.set_name("controller");
  check.set_result(answers ? v1::CHECK_RESULT_PASSED : v1::CHECK_RESULT_FAILED);
  check.set_detail(ToValidUtf8(answers ? endpoint.address + " answers" : status.message()));
  return check;
}

}  // namespace

absl::Status DoctorCommand(const Arguments& arguments) {
  std::vector<std::string> flags = {"--print-checks"};
  for (const auto& [flag, value] :
       {std::pair("--python", arguments.python), std::pair("--cache-dir", arguments.cache_dir),
        std::pair("--address", arguments.address),
        std::pair("--controller", arguments.controller.address)}) {
    if (!value.empty()) flags.insert(flags.end(), {flag, value});
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> lines, AskWorker(flags));
  v1::HostChecks all;
  for (const std::string& line : lines) {
    ABSL_RETURN_IF_ERROR(google::protobuf::json::JsonStringToMessage(line, &all));
  }
  if (!arguments.controller.address.empty()) {
    *all.add_checks() = CheckController(arguments.controller);
  }

  Table table;
  for (const v1::HostCheck& check : all.checks()) {
    table.Add({ShortName(check.result()), check.name(), check.detail()});
  }
  std::cout << (arguments.json ? ToJson(all, /*indent=*/true) + "\n" : table.Text());
  const auto failed =
      std::ranges::count(all.checks(), v1::CHECK_RESULT_FAILED, &v1::HostCheck::result);
  if (failed == 0) return absl::OkStatus();
  return absl::FailedPreconditionError("this host fails " + Plural(failed, "check"));
}

}  // namespace temper
