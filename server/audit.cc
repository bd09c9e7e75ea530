#include "server/audit.h"

#include "absl/log/absl_log.h"
#include "absl/strings/numbers.h"
#include "common/job.h"
#include "common/text.h"
#include "server/paging.h"
#include "server/times.h"

namespace temper {
namespace {

constexpr int kRefusalsPerMinute = 60;

}  // namespace

void AuditLog::Record(v1::AuditEntry entry, const absl::Status& outcome) {
  const absl::Time now = absl::Now();
  *entry.mutable_time() = ToTimestamp(now);
  entry.set_code(absl::StatusCodeToString(outcome.code()));
  entry.set_subject(Abbreviate(entry.subject(), 300));
  entry.set_detail(Abbreviate(outcome.ok() ? entry.detail() : outcome.message(), 1000));
  if (!outcome.ok()) {
    const absl::MutexLock lock(mutex_);
    Refusals& refusals = refusals_[entry.user()];
    const int64_t minute = absl::ToUnixSeconds(now) / 60;
    if (std::exchange(refusals.minute, minute) != minute) refusals.kept = 0;
    if (refusals.kept == kRefusalsPerMinute) {
      ++refusals.left_out;
      return;
    }
    ++refusals.kept;
    if (const int64_t count = std::exchange(refusals.left_out, 0); count > 0) {
      absl::StrAppend(entry.mutable_detail(), " (after ", Plural(count, "refusal"), " not listed)");
    }
  }
  const absl::Status written = store_.Write(
      {{"INSERT INTO audit (time, team, user, data) VALUES (?, ?, ?, ?)",
        {UnixSeconds(entry.time()), entry.team(), entry.user(), Blob{entry.SerializeAsString()}}}});
  if (!written.ok()) ABSL_LOG(ERROR) << "not in the audit log: " << Printable(ToJson(entry));
}

absl::StatusOr<v1::ListAuditEntriesResponse> AuditLog::List(
    const v1::ListAuditEntriesRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const int size, PageSize(request.page_size()));
  int64_t before = std::numeric_limits<int64_t>::max();
  if (!request.page_token().empty() && !absl::SimpleAtoi(request.page_token(), &before)) {
    return BadField("page_token", "did not come from this call");
  }
  const Statement query = {
      "SELECT id, data FROM audit NOT INDEXED WHERE id < ?1 AND time >= ?2 AND time < ?3 "
      "AND ?4 IN ('', team) AND ?5 IN ('', user) ORDER BY id DESC LIMIT ?6",
      {before, UnixSeconds(request.start_time()),
       request.has_end_time() ? UnixSeconds(request.end_time()) : 1e18, request.team(),
       request.user(), int64_t{size + 1}}};
  v1::ListAuditEntriesResponse page;
  bool whole = true;
  ABSL_RETURN_IF_ERROR(store_.Read(query, [&](const Row& row) {
    if (page.entries_size() == size) return page.set_next_page_token(absl::StrCat(before));
    before = row.Int(0);
    whole &= page.add_entries()->ParseFromString(row.Bytes(1));
  }));
  if (!whole) return absl::DataLossError("an entry of the audit log is corrupt");
  return page;
}

absl::Status AuditLog::Expire(absl::Time time) {
  return store_.Write(
      {{"DELETE FROM audit WHERE id IN (SELECT id FROM audit WHERE time < ? LIMIT 1000)",
        {UnixSeconds(time)}}});
}

}  // namespace temper
