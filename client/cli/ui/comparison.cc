#include "client/cli/ui/comparison.h"

#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/table.h"
#include "common/job.h"
#include "common/text.h"

namespace temper {
namespace {

using Settings = std::map<std::string, std::string>;
using nlohmann::json;

std::string Spell(const json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_array()) return value.dump();
  std::vector<std::string> items;
  for (const json& item : value) items.push_back(Spell(item));
  return absl::StrJoin(items, ", ");
}

void Flatten(const google::protobuf::Descriptor& type, const json& values, const std::string& path,
             Settings& settings) {
  for (const auto& [name, value] : values.items()) {
    const google::protobuf::FieldDescriptor& field = *type.FindFieldByName(name);
    const auto* section = field.message_type();
    if (section != nullptr && !field.is_repeated() && section->file() == type.file()) {
      Flatten(*section, value, absl::StrCat(path, name, "."), settings);
    } else if (field.enum_type() != nullptr && value.is_string()) {
      settings[path + name] = ShortName(*field.enum_type()->FindValueByName(Spell(value)));
    } else if (!value.empty() && !Spell(value).empty()) {
      settings[path + name] = Spell(value);
    }
  }
}

// A folder without a record of its spec still has its identity: some settings, and hashes of the
// model and the data, which only another identity can be compared with.
std::vector<Settings> Comparable(const std::vector<RunView>& runs) {
  std::vector<Settings> all;
  all.reserve(runs.size());
  for (const RunView& run : runs) all.push_back(SettingsOf(run));
  const bool any_spec = std::ranges::any_of(runs, [](const auto& r) { return r.job.has_spec(); });
  for (const RunView& run : runs) {
    if (run.job.has_spec() || (!any_spec && !run.identity.empty())) continue;
    for (Settings& settings : all) {
      std::erase_if(settings, [&](const auto& setting) {
        const std::string& name = setting.first;
        return !run.identity.contains(name) || !absl::StrContains(name, '.') ||
               name.starts_with("model.") || name.starts_with("data.");
      });
    }
  }
  return all;
}

json Differences(const std::vector<RunView>& runs) {
  const std::vector<Settings> all = Comparable(runs);
  std::set<std::string> names;
  for (const Settings& settings : all) {
    for (const auto& [name, value] : settings) names.insert(name);
  }
  json rows = json::array();
  for (const std::string& name : names) {
    if (name == "name" || name == "output.dir") continue;  // They only tell runs apart.
    std::vector<json> values;
    values.reserve(all.size());
    for (const Settings& settings : all) {
      values.push_back(settings.contains(name) ? json(settings.at(name)) : json());
    }
    if (std::ranges::count(values, values[0]) < std::ssize(values)) {
      rows.push_back({{"name", name}, {"values", values}});
    }
  }
  return rows;
}

json Figures(const std::vector<RunView>& runs) {
  const std::vector<json> none(runs.size());
  json rows = json::array();
  for (size_t i = 0; i < runs.size(); ++i) {
    size_t place =
        0;  // A figure that the runs before lack goes after the one that it follows here.
    for (const Figure& figure : FiguresOf(runs[i].history)) {
      auto row = std::find_if(rows.begin(), rows.end(),
                              [&](const json& row) { return row["name"] == figure.key; });
      if (row == rows.end()) {
        const json blank = {
            {"name", figure.key}, {"label", figure.label}, {"values", none}, {"texts", none}};
        row = rows.insert(rows.begin() + place, blank);
      }
      (*row)["values"][i] = figure.value;
      (*row)["texts"][i] = figure.text;
      place = row - rows.begin() + 1;
    }
  }
  return rows;
}

std::string Render(const json& comparison) {
  std::vector<std::vector<std::string>> table = {{""}, {"State"}};
  for (const json& run : comparison["runs"]) {
    table[0].push_back(run["name"]);
    table[1].push_back(run["state"]);
  }
  const auto add = [&](const json& rows, const char* label, const char* cells) {
    table.emplace_back();
    for (const json& row : rows) {
      std::vector<std::string>& line = table.emplace_back(1, row[label].get<std::string>());
      for (const json& cell : row[cells]) line.push_back(cell.is_null() ? "-" : Spell(cell));
    }
  };
  add(comparison["settings"], "name", "values");
  if (comparison["settings"].empty()) table.push_back({"No known setting differs."});
  add(comparison["figures"], "label", "texts");
  Table aligned;
  for (std::vector<std::string>& line : table) aligned.Add(std::move(line));
  return aligned.Text();
}

}  // namespace

Settings SettingsOf(const RunView& run) {
  if (!run.job.has_spec()) return run.identity;
  Settings settings;
  Flatten(*v1::JobSpec::descriptor(), json::parse(ToJson(run.job.spec())), "", settings);
  return settings;
}

std::vector<std::string> DistinctLabels(const std::vector<RunView>& runs) {
  std::vector<std::string> labels;
  for (const RunView& run : runs) {
    const bool alike = std::ranges::count(runs, run.label(), &RunView::label) > 1;
    labels.push_back(alike ? absl::StrCat(run.label(), " (", run.job.id(), ")") : run.label());
  }
  return labels;
}

json Compare(const std::vector<RunView>& runs) {
  json comparison = {{"settings", Differences(runs)}, {"figures", Figures(runs)}};
  const std::vector<std::string> labels = DistinctLabels(runs);
  for (size_t i = 0; i < runs.size(); ++i) {
    const v1::Job& job = runs[i].job;
    comparison["runs"].push_back({{"id", job.id()},
                                  {"name", labels[i]},
                                  {"state", job.state() ? ShortName(job.state()) : "unknown"}});
  }
  return comparison;
}

absl::Status CompareCommand(const Arguments& arguments) {
  std::optional<Client> client;
  std::vector<std::shared_ptr<Run>> runs;
  for (const std::string& name : arguments.runs) {
    if (std::error_code ignored; fs::is_directory(name, ignored)) {
      runs.push_back(Run::InFolder(name));
      continue;
    }
    if (absl::StrContains(name, '/') || arguments.controller.address.empty()) {
      return absl::NotFoundError(absl::StrCat(
          Printable(name), " is no folder; for a job's id, name the cluster with --controller or ",
          "TEMPER_CONTROLLER"));
    }
    if (!client) {
      ABSL_ASSIGN_OR_RETURN(client, Client::Connect(arguments.controller));
    }
    runs.push_back(Run::OnCluster(*client, name));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<RunView> views, ViewAll(runs));
  const json comparison = Compare(views);
  std::cout << (arguments.json ? comparison.dump(2) + "\n" : Render(comparison));
  return absl::OkStatus();
}

}  // namespace temper
