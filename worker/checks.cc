#include "worker/checks.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <netdb.h>
#include <sys/resource.h>
#include <sys/vfs.h>

#include <fstream>
#include <future>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "common/host_memory.h"
#include "common/job.h"
#include "common/text.h"

namespace temper {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to load LibTorch from a cold network disk.
constexpr std::chrono::seconds kDeadline(180);
constexpr std::chrono::milliseconds kGlance(20);
constexpr int64_t kLeastSharedMemoryBytes = 1 << 30;
constexpr int kIpcLockCapability = 14;

v1::HostCheck Passed(std::string_view name, std::string_view detail) {
  return MakeCheck(name, v1::CHECK_RESULT_PASSED, detail);
}

v1::HostCheck Warning(std::string_view name, std::string_view detail) {
  return MakeCheck(name, v1::CHECK_RESULT_WARNING, detail);
}

v1::HostCheck Judge(std::string_view name, const absl::Status& status, std::string_view if_ok) {
  if (status.ok()) return Passed(name, if_ok);
  return MakeCheck(name, v1::CHECK_RESULT_FAILED,
                   absl::IsCancelled(status) ? "no answer in " + FormatSeconds(kDeadline.count())
                                             : std::string(status.message()));
}

Cancelled WithDeadline(const Cancelled& cancelled) {
  return [cancelled, end = Clock::now() + kDeadline] { return cancelled() || Clock::now() > end; };
}

absl::Status ProbeOnce(const fs::path& dir) {
  ABSL_RETURN_IF_ERROR(MakeFolders(dir));
  const std::string content = RandomHex(8);
  const fs::path file = dir / (".probe-" + content);
  const absl::Cleanup remove = [&] { unlink(file.c_str()); };
  ABSL_RETURN_IF_ERROR(WriteFile(file, content));
  ABSL_ASSIGN_OR_RETURN(const std::string read, ReadFile(file));
  if (read == content) return absl::OkStatus();
  return absl::DataLossError("a file in " + dir.string() + " reads back as other bytes");
}

// A call on a mount whose server has gone never returns, so it gets a thread that can be left.
absl::Status Probe(const fs::path& dir, const Cancelled& cancelled) {
  static absl::Mutex mutex(absl::kConstInit);
  static auto* const left_behind = new std::vector<std::future<absl::Status>>;
  const auto is_ready = [](const std::future<absl::Status>& answer) {
    return answer.wait_for(kGlance) == std::future_status::ready;
  };
  {
    const absl::MutexLock lock(mutex);
    std::erase_if(*left_behind, is_ready);
    if (!left_behind->empty()) return absl::CancelledError("");
  }
  // Twice, since somebody may be clearing the cache.
  std::packaged_task<absl::Status()> probe(
      [dir] { return ProbeOnce(dir).ok() ? absl::OkStatus() : ProbeOnce(dir); });
  std::future<absl::Status> answer = probe.get_future();
  std::thread(std::move(probe)).detach();
  while (!cancelled()) {
    if (is_ready(answer)) return answer.get();
  }
  const absl::MutexLock lock(mutex);
  left_behind->push_back(std::move(answer));
  return absl::CancelledError("");
}

absl::Status PreviewOneRow(const StageOptions& options, const fs::path& dir,
                           const Cancelled& cancelled) {
  ABSL_RETURN_IF_ERROR(MakeFolders(dir));
  ABSL_RETURN_IF_ERROR(
      WriteFile(dir / "config.json", R"({"model_type": "llama", "vocab_size": 8})"));
  ABSL_RETURN_IF_ERROR(WriteFile(dir / "rows.jsonl", R"({"input_ids": [1, 2, 3]})"));
  v1::JobSpec spec;
  spec.mutable_model()->set_source(dir.string());
  spec.mutable_model()->set_random_init(true);
  spec.mutable_data()->add_train((dir / "rows.jsonl").string());
  spec.mutable_output()->set_dir((dir / "out").string());
  ABSL_RETURN_IF_ERROR(CompleteSpec(spec));
  const v1::PrepareRequest::Preview all;
  return Prepare(spec, &all, options, {.cancelled = cancelled}).status();
}

v1::RankTask CheckOn(v1::Device device) {
  v1::RankTask task;
  task.mutable_spec()->mutable_resources()->set_device(device);
  task.mutable_check();
  return task;
}

// Any message shows that the program loads its libraries and speaks the protocol.
absl::Status AwaitAnyAnswer(const StageOptions& options, const Cancelled& cancelled) {
  ABSL_ASSIGN_OR_RETURN(const auto child, StartRank(CheckOn(v1::DEVICE_CPU), options));
  return Follow(options.rank_program, *child, {.cancelled = cancelled}, [&] {
    const std::optional<std::string> frame = child->NextFrame();
    return frame && v1::RankEvent().ParseFromString(*frame);
  });
}

// Such as "mlx5_0:1". Only those that are up.
std::vector<std::string> RdmaPorts() {
  std::vector<std::string> ports;
  std::error_code ignored;
  for (const fs::path& adapter : fs::directory_iterator("/sys/class/infiniband", ignored)) {
    for (const fs::path& port : fs::directory_iterator(adapter / "ports", ignored)) {
      if (!ReadFile(port / "state").value_or("").starts_with("4:")) continue;  // IBV_PORT_ACTIVE
      ports.push_back(adapter.filename().string() + ":" + port.filename().string());
    }
  }
  std::ranges::sort(ports);
  return ports;
}

bool MayLockAnyMemory() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (uint64_t bits = 0; word == "CapEff:" && status >> std::hex >> bits) {
      return (bits >> kIpcLockCapability & 1) != 0;
    }
  }
  return false;
}

v1::HostCheck CheckLockedMemory(bool needed) {
  constexpr std::string_view kName = "locked memory";
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY || MayLockAnyMemory()) return Passed(kName, "no limit");
  const std::string most = "at most " + FormatBytes(static_cast<int64_t>(limit.rlim_cur));
  if (!needed) return Passed(kName, most + ", which only RDMA would exceed");
  return Warning(kName, most + ", too little for RDMA; set LimitMEMLOCK=infinity for the service " +
                            "that starts the worker, such as slurmd or containerd");
}

v1::HostCheck CheckSharedMemory(int gpus) {
  constexpr std::string_view kName = "shared memory";
  std::error_code error;
  const fs::space_info space = fs::space("/dev/shm", error);
  const int64_t bytes = error ? 0 : static_cast<int64_t>(space.capacity);
  const std::string size = "/dev/shm has " + FormatBytes(bytes);
  if (gpus < 2 || bytes >= kLeastSharedMemoryBytes) return Passed(kName, size);
  return Warning(kName,
                 size + ", and NCCL passes data through it; give the container 1 GiB or more");
}

absl::Status TryListening(const std::string& address) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(address.c_str(), "0", &hints, &found); error != 0) {
    return absl::NotFoundError(gai_strerror(error));
  }
  const absl::Cleanup release = [&] { freeaddrinfo(found); };
  const Fd fd(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (fd.valid() && bind(fd.get(), found->ai_addr, found->ai_addrlen) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot bind");
}

v1::HostCheck CheckNetwork(const std::string& address, const std::vector<std::string>& ports) {
  constexpr std::string_view kName = "network";
  if (const absl::Status status = TryListening(address); !status.ok()) {
    return Warning(kName, absl::StrCat("ranks cannot listen on ", address, " (", status.message(),
                                       "); name one of this host's with --address"));
  }
  return Passed(kName, absl::StrCat("ranks listen on ", address, "; ",
                                    ports.empty() ? "no RDMA port is up, so NCCL will use sockets"
                                                  : "RDMA on " + absl::StrJoin(ports, " ")));
}

// A missing mount leaves its mount point, an empty folder on the host's own disk.
bool IsOnLocalDisk(const fs::path& dir) {
  struct statfs disk{};
  if (statfs(dir.c_str(), &disk) != 0) return false;
  return disk.f_type == EXT4_SUPER_MAGIC || disk.f_type == XFS_SUPER_MAGIC ||
         disk.f_type == BTRFS_SUPER_MAGIC || disk.f_type == TMPFS_MAGIC ||
         disk.f_type == OVERLAYFS_SUPER_MAGIC;
}

}  // namespace

v1::HostCheck MakeCheck(std::string_view name, v1::CheckResult result, std::string_view detail) {
  v1::HostCheck check;
  check.set_name(name);
  check.set_result(result);
  check.set_detail(Abbreviate(detail, 1000));
  return check;
}

v1::HostCheck CheckSharedFolder(const fs::path& dir, bool has_peers, const Cancelled& cancelled) {
  const absl::Status status = Probe(dir, WithDeadline(cancelled));
  if (absl::IsResourceExhausted(status)) return Warning(kSharedFolderCheck, status.message());
  if (status.ok() && has_peers && IsOnLocalDisk(dir)) {
    return Warning(kSharedFolderCheck, dir.string() + " is on this host's own disk; unless other " +
                                           "hosts mount it, check the mount and --cache-dir");
  }
  return Judge(kSharedFolderCheck, status, dir.string() + " can be written and read");
}

v1::HostCheck CheckPrepareStage(StageOptions options, const fs::path& scratch,
                                const Cancelled& cancelled) {
  const fs::path dir = fs::absolute(scratch) / ("check-" + RandomHex(6));
  options.cache_dir = dir / "cache";
  const absl::Status status = PreviewOneRow(options, dir, WithDeadline(cancelled));
  std::error_code ignored;
  fs::remove_all(dir, ignored);
  return Judge(kPrepareCheck, status, "it reads data");
}

v1::HostCheck CheckRankProgram(StageOptions options, const Cancelled& cancelled) {
  options.rank_environment["CUDA_VISIBLE_DEVICES"] = "";
  return Judge(kRankCheck, AwaitAnyAnswer(options, WithDeadline(cancelled)),
               options.rank_program + " runs");
}

v1::HostCheck CheckGpu(StageOptions options, const Gpu& gpu, const Cancelled& cancelled) {
  if (!gpu.fault.empty()) return MakeCheck(gpu.id(), v1::CHECK_RESULT_FAILED, gpu.fault);
  options.rank_environment["CUDA_VISIBLE_DEVICES"] = gpu.uuid;
  const auto answer =
      RunRank(CheckOn(v1::DEVICE_CUDA), options, {.cancelled = WithDeadline(cancelled)});
  return Judge(gpu.id(), answer.status(),
               absl::StrCat(gpu.name, ", ", FormatBytes(gpu.memory_bytes), ", driver ", gpu.driver,
                            ", computes a known answer"));
}

std::vector<v1::HostCheck> CheckSettings(const std::string& address, int gpus) {
  const std::vector<std::string> ports = RdmaPorts();
  return {Passed("host memory", FormatBytes(HostMemoryBytes())),
          CheckLockedMemory(gpus > 0 && !ports.empty()), CheckSharedMemory(gpus),
          CheckNetwork(address, ports)};
}

}  // namespace temper
