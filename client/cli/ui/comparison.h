// Runs side by side, for `temper compare` and the page.
#ifndef TEMPER_CLIENT_CLI_UI_COMPARISON_H_
#define TEMPER_CLIENT_CLI_UI_COMPARISON_H_

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "client/cli/ui/run.h"

namespace temper {

// By the names that a job file uses, such as "optimizer.learning_rate".
std::map<std::string, std::string> SettingsOf(const RunView& run);

// The runs' labels, with the id added to those that are alike.
std::vector<std::string> DistinctLabels(const std::vector<RunView>& runs);

// `runs` has each one's id, name and state. `settings`, those that differ, and `figures` have rows
// of a `name` and a value for each run, null where it has none. A figure also has its `label` and
// `texts`.
nlohmann::json Compare(const std::vector<RunView>& runs);

}  // namespace temper

#endif  // TEMPER_CLIENT_CLI_UI_COMPARISON_H_
