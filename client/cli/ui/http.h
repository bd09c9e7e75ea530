#ifndef TEMPER_CLIENT_CLI_UI_HTTP_H_
#define TEMPER_CLIENT_CLI_UI_HTTP_H_

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace temper {

// Gives the JSON of /api/TOPIC?QUERY, on any thread.
using Api = std::function<absl::StatusOr<std::string>(
    std::string_view topic, const std::multimap<std::string, std::string>& query)>;

// Serves the page and `api` on a loopback HOST:PORT, prints its address, and returns on Ctrl-C.
absl::Status Serve(const std::string& address, const Api& api);

}  // namespace temper

#endif  // TEMPER_CLIENT_CLI_UI_HTTP_H_
