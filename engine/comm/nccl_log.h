#ifndef TEMPER_ENGINE_COMM_NCCL_LOG_H_
#define TEMPER_ENGINE_COMM_NCCL_LOG_H_

#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "engine/core/file.h"

namespace temper::engine {

// The transport that a line of NCCL's log connects two ranks by, such as "NET/IB" or "P2P".
std::optional<std::string> TransportInLogLine(std::string_view line);

// NCCL reads its configuration files into the environment, where what is set already wins. This
// does that early, so that Temper's own defaults do not override an operator's.
void LoadNcclSettings();

// NCCL tells which transports it chose only in its log. This takes the log over, so create it
// before the first NCCL call, and passes on what NCCL_DEBUG asked for, to NCCL_DEBUG_FILE or
// stderr. Thread-safe.
class NcclLog {
 public:
  NcclLog();

  struct Facts {
    std::set<std::string> transports;
    bool stages_through_host = false;  // Some RDMA connection is without GPUDirect.
    std::string first_warning;         // Since the collectives last worked.

    void Add(std::string_view line);
    std::set<std::string> Warnings() const;
  };
  // Reads what has been logged since the last call.
  Facts Drain();
  // The warnings so far did no harm.
  void ForgetWarnings();

 private:
  bool verbose_ = false;
  std::optional<File> log_;
  std::optional<File> copy_;
  int64_t read_ = 0;
  std::mutex mutex_;
  Facts facts_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_COMM_NCCL_LOG_H_
