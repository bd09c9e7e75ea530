#include "client/cli/sharing.h"

#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/client.h"
#include "client/cli/table.h"
#include "common/job.h"
#include "common/text.h"

namespace temper {
namespace {

using google::protobuf::Timestamp;

// A span counts from now: forwards, or with a `direction` of -1 backwards.
absl::StatusOr<Timestamp> ParseWhen(std::string_view flag, std::string_view typed, int direction) {
  const std::string text = absl::AsciiStrToLower(absl::StripAsciiWhitespace(typed));
  std::optional<absl::Time> time;
  const bool days = text.ends_with('d');
  if (absl::Duration span;
      absl::ParseDuration(days ? text.substr(0, text.size() - 1) + "h" : text, &span) &&
      span > absl::ZeroDuration() &&
      (!days || std::ranges::count_if(text, absl::ascii_isalpha) == 1)) {
    time = absl::Now() + span * (days ? 24 : 1) * direction;
  }
  for (const char* format : {"%Y-%m", "%Y-%m-%d", "%Y-%m-%d%ET%H:%M", "%Y-%m-%d %H:%M",
                             "%Y-%m-%d %H:%M:%S", absl::RFC3339_full}) {
    if (absl::Time parsed; absl::ParseTime(format, text, &parsed, nullptr)) time = parsed;
  }
  if (!time || *time < absl::UnixEpoch() ||
      *time > absl::FromCivil(absl::CivilYear(9999), absl::UTCTimeZone())) {
    return absl::InvalidArgumentError(absl::StrCat(
        flag, " is \"", typed,
        "\"; give a span such as 30d, 12h or 90m, or a date in UTC such as 2026-03-01"));
  }
  Timestamp stamp;
  stamp.set_seconds(absl::ToUnixSeconds(*time));
  stamp.set_nanos(static_cast<int>(absl::ToUnixMillis(*time) % 1000) * 1'000'000);
  return stamp;
}

absl::Status Narrow(const Arguments& arguments, auto& request) {
  request.set_team(ToValidUtf8(arguments.team));
  request.set_user(ToValidUtf8(arguments.user));
  if (!arguments.since.empty()) {
    ABSL_ASSIGN_OR_RETURN(*request.mutable_start_time(), ParseWhen("--since", arguments.since, -1));
  }
  if (!arguments.until.empty()) {
    ABSL_ASSIGN_OR_RETURN(*request.mutable_end_time(), ParseWhen("--until", arguments.until, -1));
  }
  return absl::OkStatus();
}

absl::Status Print(const Arguments& arguments, const google::protobuf::Message& message,
                   const std::string& text) {
  std::cout << (arguments.json ? ToJson(message, /*indent=*/true) + "\n" : text) << std::flush;
  return absl::OkStatus();
}

std::string PeriodOf(const v1::Usage& usage, v1::UsagePeriod period) {
  if (!usage.has_start_time()) return "";
  const char* format = period == v1::USAGE_PERIOD_MONTH ? "%Y-%m"
                       : period == v1::USAGE_PERIOD_DAY ? "%Y-%m-%d"
                                                        : "%Y-%m-%dT%H:00Z";
  return absl::FormatTime(format, absl::FromUnixSeconds(usage.start_time().seconds()),
                          absl::UTCTimeZone());
}

// Teams and tokens have plain names, which need no quotes and which no spreadsheet takes for
// formulas.
std::string UsageCsv(const v1::UsageReport& report, v1::UsagePeriod period) {
  std::string text = "period,team,user,gpu_seconds,cpu_seconds,tokens,sm_active\n";
  for (const v1::Usage& row : report.rows()) {
    absl::StrAppendFormat(&text, "%s,%s,%s,%.3f,%.3f,%d,%s\n", PeriodOf(row, period), row.team(),
                          row.user(), row.gpu_seconds(), row.cpu_seconds(), row.tokens(),
                          row.has_sm_active() ? absl::StrFormat("%.4f", row.sm_active()) : "");
  }
  return Printable(text);
}

std::string UsageTable(const v1::UsageReport& report, v1::UsagePeriod period) {
  Table table;
  auto add = [&](std::vector<std::string> cells) {
    if (!period) cells.erase(cells.begin());
    table.Add(std::move(cells));
  };
  auto add_usage = [&](const v1::Usage& usage, const std::string& user) {
    add({PeriodOf(usage, period), usage.team(), user,
         absl::StrFormat("%.2f", usage.gpu_seconds() / 3600),
         absl::StrFormat("%.2f", usage.cpu_seconds() / 3600), FormatCount(usage.tokens()),
         usage.has_sm_active() ? Percent(usage.sm_active()) : "-"});
  };
  add({"PERIOD", "TEAM", "USER", "GPU HOURS", "CPU HOURS", "TOKENS", "SM ACTIVITY"});
  for (const v1::Usage& row : report.rows()) add_usage(row, row.user());
  for (const v1::Usage& team : report.teams()) add_usage(team, "(total)");
  return table.Text();
}

std::string AuditTable(const v1::ListAuditEntriesResponse& all) {
  Table table;
  table.Add({"TIME", "USER", "TEAM", "ACTION", "SUBJECT", "RESULT", "DETAIL"});
  // So that no caller can add a line of its own.
  auto flat = [](std::string text) {
    std::ranges::replace(text, '\n', ' ');
    return text;
  };
  for (const v1::AuditEntry& entry : all.entries()) {
    table.Add({When(entry.time()), entry.user().empty() ? "-" : entry.user(), entry.team(),
               entry.method(), flat(entry.subject()), absl::AsciiStrToLower(entry.code()),
               flat(entry.detail())});
  }
  return table.Text();
}

}  // namespace

absl::Status PriorityCommand(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Client client, Client::Connect(arguments.controller));
  ABSL_ASSIGN_OR_RETURN(const v1::Job job,
                        client.SetJobPriority(arguments.subject, arguments.priority));
  return Print(arguments, job,
               absl::StrCat(job.id(), " has priority ", job.spec().resources().priority(), "\n"));
}

absl::Status UsageCommand(const Arguments& arguments) {
  if (arguments.csv && arguments.json) return absl::InvalidArgumentError("choose --csv or --json");
  v1::GetUsageRequest request;
  ABSL_RETURN_IF_ERROR(Narrow(arguments, request));
  v1::UsagePeriod period{};
  if (v1::UsagePeriod_Parse("USAGE_PERIOD_" + absl::AsciiStrToUpper(arguments.period), &period)) {
    request.set_period(period);
  }
  ABSL_ASSIGN_OR_RETURN(const Client client, Client::Connect(arguments.controller));
  ABSL_ASSIGN_OR_RETURN(const v1::UsageReport report, client.GetUsage(request));
  return Print(arguments, report,
               arguments.csv ? UsageCsv(report, period) : UsageTable(report, period));
}

absl::Status AuditCommand(const Arguments& arguments) {
  v1::ListAuditEntriesRequest request;
  ABSL_RETURN_IF_ERROR(Narrow(arguments, request));
  ABSL_ASSIGN_OR_RETURN(const Client client, Client::Connect(arguments.controller));
  v1::ListAuditEntriesResponse all;
  do {
    request.set_page_size(arguments.limit == 0 ? 500 : arguments.limit - all.entries_size());
    ABSL_ASSIGN_OR_RETURN(const auto page, client.ListAuditEntries(request));
    all.mutable_entries()->MergeFrom(page.entries());
    all.set_next_page_token(page.next_page_token());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty() && all.entries_size() != arguments.limit);
  if (!request.page_token().empty()) std::cerr << "there are older entries; --limit 0 lists all\n";
  return Print(arguments, all, AuditTable(all));
}

absl::Status TokenConfirmCommand(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Client client, Client::Connect(arguments.controller));
  ABSL_ASSIGN_OR_RETURN(const v1::Token token, client.ConfirmToken(arguments.subject));
  return Print(arguments, token, absl::StrCat("confirmed ", token.name(), "\n"));
}

absl::Status SetExpiry(const Arguments& arguments, v1::Token& token) {
  if (!arguments.expires) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(*token.mutable_expire_time(),
                        ParseWhen("--expires", *arguments.expires, 1));
  return absl::OkStatus();
}

}  // namespace temper
