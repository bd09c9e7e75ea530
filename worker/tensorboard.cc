#include "worker/tensorboard.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <bit>

#include "absl/crc/crc32c.h"
#include "absl/time/clock.h"
#include "tensorboard.pb.h"

namespace temper {
namespace {

// TensorBoard reads every file that has "tfevents" in its name, in the order of the names.
constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr std::string_view kSuffix = ".temper";
constexpr char kDraft[] = ".draft";

double Now() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

template <typename Number>
std::string Bytes(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// A TFRecord is the length and the data, each followed by its masked CRC-32C.
std::string Record(const tensorboard::Event& event) {
  const auto checked = [](const std::string& bytes) {
    const auto crc = static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
    return bytes + Bytes<uint32_t>(std::rotr(crc, 15) + 0xa282ead8);
  };
  const std::string data = event.SerializeAsString();
  return checked(Bytes<uint64_t>(data.size())) + checked(data);
}

// The session's start makes a TensorBoard that is already running drop the steps that it has.
std::string Opening(double time) {
  tensorboard::Event version;
  version.set_wall_time(time);
  tensorboard::Event start = version;
  version.set_file_version("brain.Event:2");
  start.mutable_session_log()->set_status(tensorboard::SessionLog::STATUS_START);
  return Record(version) + Record(start);
}

std::string Scalars(const Step& step, double time) {
  tensorboard::Event event;
  event.set_wall_time(time);
  event.set_step(step.number);
  for (const auto& [name, value] : step.metrics) {
    tensorboard::Summary::Value& scalar = *event.mutable_summary()->add_value();
    scalar.set_tag(name);
    scalar.set_simple_value(static_cast<float>(value));
  }
  return Record(event);
}

absl::Status ReplaceEarlier(const Fd& folder) {
  std::error_code error;
  for (fs::directory_iterator next(absl::StrCat("/proc/self/fd/", folder.get()), error);
       !error && next != fs::end(next); next.increment(error)) {
    const std::string name = next->path().filename();
    if (name.starts_with(kPrefix) && name.ends_with(kSuffix)) {
      unlinkat(folder.get(), name.c_str(), 0);
    }
  }
  const std::string name = absl::StrCat(kPrefix, absl::ToUnixMicros(absl::Now()), kSuffix);
  return renameat(folder.get(), kDraft, folder.get(), name.c_str()) == 0
             ? absl::OkStatus()
             : absl::ErrnoToStatus(errno, name);
}

}  // namespace

absl::Status EventFile::Update() {
  absl::Status status = metrics_ ? Append() : absl::OkStatus();
  if (status.ok() && !metrics_) status = Rewrite();
  if (!status.ok()) metrics_.reset();
  return At("cannot write " + (dir_ / "tensorboard").string(), status);
}

absl::Status EventFile::Append() {
  bool cut_back = false;
  std::string records;
  const auto add = [&](const Step& step) {
    if (!cut_back) records += Scalars(step, Now());
  };
  ABSL_RETURN_IF_ERROR(metrics_->Read([&] { cut_back = true; }, add));
  if (cut_back) metrics_.reset();
  return WriteAll(file_, records);
}

absl::Status EventFile::Rewrite() {
  // The team can write in output.dir, so no link in it is followed.
  const fs::path path = dir_ / "tensorboard";
  mkdir(path.c_str(), 0777);
  const Fd folder(open(path.c_str(), O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!folder.valid()) return absl::ErrnoToStatus(errno, "opening it");
  unlinkat(folder.get(), kDraft, 0);
  file_ = Fd(openat(folder.get(), kDraft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file_.valid()) return absl::ErrnoToStatus(errno, "creating a file");

  // A line of metrics.jsonl has no time of day, so those of earlier steps are counted back from
  // now.
  double time = Now();
  const auto seconds = [](const Step& step) { return step.Find("seconds").value_or(0); };
  const auto count_back = [&](const Step& step) { time -= seconds(step); };
  ABSL_RETURN_IF_ERROR(MetricsFile(dir_).Read([] {}, count_back));
  absl::Status status = WriteAll(file_, Opening(time));
  const auto write = [&](const Step& step) {
    if (status.ok()) status = WriteAll(file_, Scalars(step, time += seconds(step)));
  };
  ABSL_RETURN_IF_ERROR(metrics_.emplace(dir_).Read([] {}, write));
  return status.ok() ? ReplaceEarlier(folder) : status;
}

}  // namespace temper
