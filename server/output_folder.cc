#include "server/output_folder.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/struct.pb.h"

namespace temper {
namespace {

constexpr std::string_view kRecord = "temper.json";

// Its job and attempt.
std::pair<std::string, int> ReadRecord(const fs::path& output) {
  std::error_code ignored;
  if (!fs::is_regular_file(output / kRecord, ignored)) return {};
  google::protobuf::Struct record;
  const std::string text = ReadFile(output / kRecord).value_or("");
  if (!google::protobuf::json::JsonStringToMessage(text, &record).ok()) return {};
  auto& fields = *record.mutable_fields();
  return {fields["job_id"].string_value(),
          static_cast<int>(std::clamp(fields["attempt"].number_value(), 0.0, 1e9))};
}

}  // namespace

std::string OwnerOf(const fs::path& output) { return ReadRecord(output).first; }

std::optional<int> LastAttemptIn(const fs::path& output, const std::string& job_id) {
  std::error_code error;
  if (!fs::is_directory(output, error)) return std::nullopt;
  auto [owner, last] = ReadRecord(output);
  if (owner != job_id) last = 0;
  for (fs::directory_iterator next(output / ".attempts", error); !error && next != fs::end(next);
       next.increment(error)) {
    const std::string name = next->path().filename();
    std::string_view number = name;
    if (int attempt = 0; absl::ConsumePrefix(&number, job_id + ".") &&
                         absl::SimpleAtoi(number, &attempt) && attempt <= 1'000'000'000) {
      last = std::max(last, attempt);
    }
  }
  return last;
}

bool HoldsOutputs(const fs::path& folder) {
  std::error_code error;
  for (fs::recursive_directory_iterator next(folder, error); !error && next != fs::end(next);
       next.increment(error)) {
    const fs::path name = next->path().filename();
    // An attempt keeps drafts of its own record there.
    if (name == ".attempts") next.disable_recursion_pending();
    if (name == kRecord && next.depth() > 0) return true;
  }
  return static_cast<bool>(error);
}

absl::StatusOr<fs::path> MoveAside(const fs::path& output, const std::string& job_id) {
  if (OwnerOf(output) != job_id) return fs::path();
  // `temper train` takes this lock too, and the controller knows nothing else of it.
  const absl::StatusOr<Fd> lock = LockFile(output / ".lock");
  if (absl::IsAlreadyExists(lock.status()) || HoldsOutputs(output)) {
    return absl::FailedPreconditionError(
        absl::StrCat("another job uses ", output.string(), " or a folder in it"));
  }
  if (OwnerOf(output) != job_id) return fs::path();
  fs::path aside = absl::StrCat(output.string(), ".deleted-", job_id);
  if (rename(output.c_str(), aside.c_str()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot remove the job's output.dir");
  }
  return aside;
}

}  // namespace temper
