#include "client/cli/ui/site.h"

#include <deque>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cli/commands.h"
#include "client/cli/ui/comparison.h"
#include "client/cli/ui/http.h"
#include "common/job.h"

namespace temper {
namespace {

using nlohmann::json;

constexpr int64_t kRowsPerPage = 100;
constexpr size_t kMaxCompared = 16;
constexpr size_t kMaxOpenRuns = kMaxCompared + 4;
constexpr size_t kMaxLogLines = 1000;

std::string Text(const Site::Query& query, const std::string& name) {
  const auto found = query.find(name);
  return found == query.end() ? "" : found->second;
}

std::optional<int64_t> Number(const Site::Query& query, const std::string& name) {
  int64_t number = 0;
  const bool given = absl::SimpleAtoi(Text(query, name), &number) && number >= 0;
  return given ? std::optional(number) : std::nullopt;
}

std::string Dump(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

// The tab that lists the job, besides "all".
std::string GroupOf(const v1::Job& job) {
  const bool waits = job.state() == v1::JOB_STATE_PREPARING || job.state() == v1::JOB_STATE_QUEUED;
  return waits ? "queue" : ShortName(job.state());
}

bool Matches(const v1::Job& job, const std::vector<std::string>& words) {
  return std::ranges::all_of(words, [&](const std::string& word) {
    const std::initializer_list<std::string_view> texts = {
        job.id(), job.spec().name(), job.team(), job.creator(), job.spec().model().source()};
    return std::ranges::any_of(
        texts, [&](std::string_view text) { return absl::StrContainsIgnoreCase(text, word); });
  });
}

json Row(const v1::Job& job) {
  const v1::JobProgress& progress = job.progress();
  json row = {{"id", job.id()},
              {"name", job.spec().name()},
              {"state", ShortName(job.state())},
              {"status", job.state() == v1::JOB_STATE_SUCCEEDED ? "" : job.status()},
              {"team", job.team()},
              {"creator", job.creator()},
              {"model", job.spec().model().source()},
              {"position", job.waiting().position()},
              {"step", progress.step()},
              {"steps", progress.steps()},
              {"time", (job.has_create_time() ? job.create_time() : job.end_time()).seconds()}};
  if (progress.has_eval_loss()) row["eval_loss"] = progress.eval_loss();
  if (progress.has_last_step()) {
    row["loss"] = progress.last_step().loss();
    row["tokens_per_second"] = progress.last_step().tokens_per_second();
  }
  return row;
}

}  // namespace

Site::Site(std::string title, std::optional<Client> client, Listing::Lister lister)
    : title_(std::move(title)), client_(std::move(client)), listing_(std::move(lister)) {}

absl::StatusOr<std::string> Site::Answer(std::string_view topic, const Query& query) {
  if (topic == "site") return Dump({{"title", title_}, {"cluster", client_.has_value()}});
  if (topic == "jobs") return Jobs(query);
  if (topic == "run" || topic == "compare") return Runs(query, topic == "compare");
  if (topic == "logs" && client_) return Logs(query);
  if (topic != "fleet" || !client_) return absl::NotFoundError("there is no such page");
  ABSL_ASSIGN_OR_RETURN(const v1::ListWorkersResponse fleet, client_->GetFleet());
  return ToJson(fleet);
}

absl::StatusOr<std::string> Site::Jobs(const Query& query) {
  ABSL_ASSIGN_OR_RETURN(const auto all, listing_.Get());
  const std::string group = Text(query, "group");
  const std::vector<std::string> words = absl::StrSplit(Text(query, "search"), ' ');
  std::map<std::string, int> counts = {{"all", 0}};
  std::vector<const v1::Job*> shown;
  for (const v1::Job& job : *all) {
    if (!Matches(job, words)) continue;
    ++counts["all"];
    ++counts[GroupOf(job)];
    if (group.empty() || group == GroupOf(job)) shown.push_back(&job);
  }
  if (group == "queue") {
    std::ranges::reverse(shown);
    std::ranges::stable_sort(shown, {}, [](const v1::Job* job) {
      return std::pair(job->waiting().position() == 0, job->waiting().position());
    });
  }
  const int64_t pages = std::max<int64_t>(1, (std::ssize(shown) + kRowsPerPage - 1) / kRowsPerPage);
  const int64_t page = std::clamp<int64_t>(Number(query, "page").value_or(1), 1, pages);
  json rows = json::array();
  const int64_t end = std::min<int64_t>(page * kRowsPerPage, std::ssize(shown));
  for (int64_t i = (page - 1) * kRowsPerPage; i < end; ++i) rows.push_back(Row(*shown[i]));
  return Dump({{"counts", counts}, {"page", page}, {"pages", pages}, {"rows", rows}});
}

absl::StatusOr<std::shared_ptr<Run>> Site::Open(const std::string& id) {
  if (!client_) {
    // An id is a path here, and only the folders that the command named may be read.
    ABSL_ASSIGN_OR_RETURN(const auto jobs, listing_.Get());
    if (std::ranges::none_of(*jobs, [&](const v1::Job& job) { return job.id() == id; })) {
      return absl::NotFoundError(absl::StrCat(id, " is not among the folders of this page"));
    }
  }
  const absl::MutexLock lock(mutex_);
  const auto open = std::ranges::find_if(runs_, [&](const auto& run) { return run.first == id; });
  if (open != runs_.end()) {
    runs_.splice(runs_.begin(), runs_, open);
  } else {
    runs_.emplace_front(id, client_ ? Run::OnCluster(*client_, id) : Run::InFolder(id));
    if (runs_.size() > kMaxOpenRuns) runs_.pop_back();
  }
  return runs_.front().second;
}

absl::StatusOr<std::string> Site::Runs(const Query& query, bool compared) {
  if (!query.contains("id") || query.count("id") > (compared ? kMaxCompared : 1)) {
    return absl::InvalidArgumentError(absl::StrCat("choose from 1 to ", kMaxCompared, " runs"));
  }
  std::vector<std::shared_ptr<Run>> runs;
  for (auto [id, end] = query.equal_range("id"); id != end; ++id) {
    ABSL_ASSIGN_OR_RETURN(runs.emplace_back(), Open(id->second));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<RunView> views, ViewAll(runs));
  std::vector<RunView> zoomed;
  if (const auto first = Number(query, "from"), last = Number(query, "to"); first && last) {
    ABSL_ASSIGN_OR_RETURN(zoomed, ViewAll(runs, StepRange{*first, *last}));
  }
  const std::vector<RunView>& drawn = zoomed.empty() ? views : zoomed;

  const std::vector<std::string> labels = DistinctLabels(views);
  std::vector<std::pair<std::string, const History*>> lines;
  lines.reserve(drawn.size());
  for (size_t i = 0; i < drawn.size(); ++i) lines.emplace_back(labels[i], &drawn[i].history);
  json answer = Compare(views);
  answer["charts"] = json::parse(ToJson(compared ? ChartsOf(lines) : ChartsOf(drawn[0].history)));
  if (!compared) {
    answer["job"] = json::parse(ToJson(views[0].job));
    answer["all_settings"] = SettingsOf(views[0]);
  }
  return Dump(answer);
}

absl::StatusOr<std::string> Site::Logs(const Query& query) const {
  std::deque<v1::LogLine> lines;
  const auto keep = [&](const v1::LogLine& line) {
    lines.push_back(line);
    if (lines.size() > kMaxLogLines) lines.pop_front();
  };
  ABSL_RETURN_IF_ERROR(
      client_->ReadLogs(Text(query, "id"), Number(query, "after").value_or(0), keep));
  const auto add = [](std::string* text, const v1::LogLine& line) { *text += ToJson(line); };
  return absl::StrCat("[", absl::StrJoin(lines, ",", add), "]");
}

absl::Status UiCommand(const Arguments& arguments) {
  if (arguments.listen.starts_with("unix:") || !IsLocalAddress(arguments.listen)) {
    return absl::InvalidArgumentError(
        "--listen must be a loopback HOST:PORT, such as 127.0.0.1:7480, since the page needs no "
        "password; from another host, forward the port with ssh -L");
  }
  if (arguments.runs.empty()) {
    if (arguments.controller.address.empty()) {
      return absl::InvalidArgumentError(
          "name output folders, or the cluster with --controller or TEMPER_CONTROLLER");
    }
    ABSL_ASSIGN_OR_RETURN(const Client client, Client::Connect(arguments.controller));
    v1::ListJobsRequest probe;
    probe.set_page_size(1);
    ABSL_RETURN_IF_ERROR(client.ListJobs(probe).status());  // A wrong address or token fails here.
    Site site(arguments.controller.address, client, Listing::OfCluster(client));
    return Serve(arguments.listen, std::bind_front(&Site::Answer, &site));
  }
  for (const std::string& dir : arguments.runs) {
    if (std::error_code ignored; !fs::is_directory(dir, ignored)) {
      return absl::NotFoundError(dir + " is no folder");
    }
  }
  Site site(absl::StrJoin(arguments.runs, ", "), std::nullopt, Listing::OfFolders(arguments.runs));
  return Serve(arguments.listen, std::bind_front(&Site::Answer, &site));
}

}  // namespace temper
