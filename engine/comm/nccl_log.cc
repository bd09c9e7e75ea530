#include "engine/comm/nccl_log.h"

#include <pwd.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <format>
#include <fstream>
#include <iostream>

namespace temper::engine {
namespace {

// NCCL_DEBUG_FILE may hold %h for the host and %p for the process.
std::string ExpandLogPath(std::string path) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  for (const auto& [mark, value] :
       {std::pair{"%h", std::string(host.data())}, std::pair{"%p", std::to_string(getpid())}}) {
    for (size_t at = path.find(mark); at != std::string::npos; at = path.find(mark)) {
      path.replace(at, 2, value);
    }
  }
  return path;
}

}  // namespace

// Such a line ends "Channel 00/0 : 1[0] -> 0[0] [receive] via NET/Socket/0".
std::optional<std::string> TransportInLogLine(std::string_view line) {
  const size_t via = line.find(" via ");
  if (via == std::string_view::npos || line.find(" -> ") > via) return std::nullopt;
  const std::string_view path = line.substr(via + 5);
  // The network's name follows "NET/".
  return std::string(path.substr(0, path.find_first_of("/\n", path.starts_with("NET/") ? 4 : 0)));
}

void LoadNcclSettings() {
  const char* chosen = std::getenv("NCCL_CONF_FILE");
  const passwd* user = getpwuid(getuid());
  const std::string own = chosen != nullptr && *chosen != 0 ? chosen
                          : user != nullptr ? user->pw_dir + std::string("/.nccl.conf")
                                            : "";
  for (const std::string& path : {own, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      const size_t equals = line.find('=');
      if (line.starts_with('#') || equals == std::string::npos) continue;
      setenv(line.substr(0, equals).c_str(), line.substr(equals + 1).c_str(), /*overwrite=*/0);
    }
  }
}

void NcclLog::Facts::Add(std::string_view line) {
  if (const auto transport = TransportInLogLine(line)) {
    transports.insert(*transport);
    stages_through_host |= transport->starts_with("NET/") && *transport != "NET/Socket" &&
                           line.find("/GDRDMA") == std::string_view::npos;
  }
  constexpr std::string_view kWarning = " NCCL WARN ";
  if (const size_t at = line.find(kWarning);
      at != std::string_view::npos && first_warning.empty()) {
    line.remove_prefix(at + kWarning.size());
    first_warning = line.substr(0, line.find('\n'));
  }
}

std::set<std::string> NcclLog::Facts::Warnings() const {
  std::set<std::string> warnings;
  if (transports.contains("NET/Socket")) {
    warnings.insert(
        "NCCL joins some ranks by plain sockets, which is many times slower than InfiniBand or "
        "RoCE; check the workers' RDMA devices and NCCL_* settings");
  }
  if (stages_through_host) {
    warnings.insert(
        "GPUDirect RDMA is off for some ranks, so their traffic goes through host memory; check "
        "that "
        "nvidia-peermem or DMA-BUF is available, and NCCL_NET_GDR_LEVEL");
  }
  return warnings;
}

NcclLog::NcclLog() {
  const char* level = std::getenv("NCCL_DEBUG");
  verbose_ =
      level != nullptr && (strcasecmp(level, "INFO") == 0 || strcasecmp(level, "TRACE") == 0);
  if (const char* path = std::getenv("NCCL_DEBUG_FILE")) copy_ = File::Create(ExpandLogPath(path));
  if (!verbose_) {
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_SUBSYS", "INIT", 1);
  }
  const int memory = memfd_create("nccl-log", MFD_CLOEXEC);
  if (memory < 0) ThrowErrno("cannot create NCCL's log");
  log_ = File::Open(std::format("/proc/self/fd/{}", memory));
  close(memory);
  setenv("NCCL_DEBUG_FILE", std::format("/proc/self/fd/{}", log_->descriptor()).c_str(), 1);
}

void NcclLog::ForgetWarnings() {
  Drain();
  const std::scoped_lock lock(mutex_);
  facts_.first_warning.clear();
}

NcclLog::Facts NcclLog::Drain() {
  const std::scoped_lock lock(mutex_);
  std::string text(log_->Size() - read_, '\0');
  log_->Read(read_, text.data(), std::ssize(text));
  for (size_t start = 0, end = 0; (end = text.find('\n', start)) != std::string::npos;
       start = end + 1) {
    const std::string_view line = std::string_view(text).substr(start, end + 1 - start);
    read_ += std::ssize(line);
    facts_.Add(line);
    if (!verbose_ && line.find(" NCCL WARN ") == std::string_view::npos) continue;
    if (copy_) {
      copy_->Append(line);
    } else {
      std::cerr << line;
    }
  }
  return facts_;
}

}  // namespace temper::engine
