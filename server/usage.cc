#include "server/usage.h"

#include <map>

#include "server/times.h"

namespace temper {
namespace {

constexpr int64_t kHour = 3600;
// Leaves the answer under the 4 MiB that clients accept by default.
constexpr int kMaxRows = 20'000;

struct Sums {
  double gpu_seconds = 0;
  double cpu_seconds = 0;
  int64_t tokens = 0;
  double measured_seconds = 0;
  double sm_active_seconds = 0;

  Sums& Add(const Row& row) {
    gpu_seconds += row.Real(3);
    cpu_seconds += row.Real(4);
    tokens += row.Int(5);
    measured_seconds += row.Real(6);
    sm_active_seconds += row.Real(7);
    return *this;
  }

  void WriteTo(v1::Usage& usage) const {
    usage.set_gpu_seconds(gpu_seconds);
    usage.set_cpu_seconds(cpu_seconds);
    usage.set_tokens(tokens);
    if (measured_seconds > 0) usage.set_sm_active(sm_active_seconds / measured_seconds);
  }
};

std::string_view StartOf(v1::UsagePeriod period) {
  switch (period) {
    case v1::USAGE_PERIOD_HOUR:
      return "hour";
    case v1::USAGE_PERIOD_DAY:
      return "unixepoch(hour, 'unixepoch', 'start of day')";
    case v1::USAGE_PERIOD_MONTH:
      return "unixepoch(hour, 'unixepoch', 'start of month')";
    default:
      return "0";
  }
}

}  // namespace

int RanksOf(const v1::Attempt& attempt) {
  int ranks = 0;
  for (const v1::Attempt::Host& host : attempt.hosts()) ranks += host.devices_size();
  return ranks;
}

void AddUsage(const v1::Job& job, const Stint& stint, Store::Batch& batch) {
  const bool gpu = job.spec().resources().device() == v1::DEVICE_CUDA;
  // The clock may have been set back.
  const absl::Time start = std::min(stint.start, stint.end);
  const int64_t last = absl::ToUnixSeconds(stint.end) / kHour * kHour;
  for (int64_t hour = absl::ToUnixSeconds(start) / kHour * kHour; hour <= last; hour += kHour) {
    const double seconds =
        stint.ranks *
        absl::ToDoubleSeconds(std::min(stint.end, absl::FromUnixSeconds(hour + kHour)) -
                              std::max(start, absl::FromUnixSeconds(hour)));
    batch.push_back(
        {"INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT DO UPDATE SET "
         "gpu_seconds = gpu_seconds + ?4, cpu_seconds = cpu_seconds + ?5, tokens = tokens + ?6, "
         "measured_seconds = measured_seconds + ?7, sm_active_seconds = sm_active_seconds + ?8",
         {hour, job.team(), job.creator(), gpu ? seconds : 0, gpu ? 0 : seconds,
          hour == last ? stint.tokens : 0, stint.sm_active ? seconds : 0,
          stint.sm_active.value_or(0) * seconds}});
  }
}

absl::StatusOr<v1::UsageReport> ReadUsage(Store& store, const v1::GetUsageRequest& request) {
  if (!v1::UsagePeriod_IsValid(request.period())) return BadField("period", "is not a period");
  const double start = UnixSeconds(request.start_time());
  const double end = request.has_end_time() ? UnixSeconds(request.end_time()) : 1e18;
  if (end < start) return BadField("end_time", "is before start_time");
  const Statement query = {
      absl::StrCat("SELECT ", StartOf(request.period()),
                   ", team, user, sum(gpu_seconds), sum(cpu_seconds), sum(tokens), "
                   "sum(measured_seconds), sum(sm_active_seconds) FROM usage "
                   "WHERE hour > ?1 AND hour < ?2 AND ?3 IN ('', team) AND ?4 IN ('', user) "
                   "GROUP BY 1, 2, 3 ORDER BY 1, 2, 3 LIMIT ",
                   kMaxRows + 1),
      {start - kHour, end, request.team(), request.user()}};
  v1::UsageReport report;
  std::map<std::string, Sums> teams;
  ABSL_RETURN_IF_ERROR(store.Read(query, [&](const Row& row) {
    v1::Usage& usage = *report.add_rows();
    if (request.period()) usage.mutable_start_time()->set_seconds(row.Int(0));
    usage.set_team(row.Bytes(1));
    usage.set_user(row.Bytes(2));
    Sums().Add(row).WriteTo(usage);
    teams[usage.team()].Add(row);
  }));
  if (report.rows_size() > kMaxRows) {
    return BadField("period",
                    "gives more than 20,000 rows; choose a longer one, or a shorter span");
  }
  for (const auto& [team, sums] : teams) {
    v1::Usage& usage = *report.add_teams();
    usage.set_team(team);
    sums.WriteTo(usage);
  }
  return report;
}

}  // namespace temper
