#ifndef TEMPER_ENGINE_COMM_NCCL_LOG_H_
#define TEMPER_ENGINE_COMM_NCCL_LOG_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "engine/core/file.h"

namespace temper::engine {

// The transport that a line of NCCL's log connects two ranks by, such as "NET/IB" or "P2P".
std::optional<std::string> TransportInLogLine(std::string_view line);

// NCCL tells which transports it chose only in its log. This takes the log over, so create it
// before the first NCCL call, and passes on what NCCL_DEBUG asked for, to NCCL_DEBUG_FILE or
// stderr.
class NcclLog {
 public:
  NcclLog();

  // Reads what has been logged since the last call.
  void Drain();
  const std::set<std::string>& transports() const { return transports_; }

 private:
  bool verbose_ = false;
  std::optional<File> log_;
  std::optional<File> copy_;
  int64_t read_ = 0;
  std::set<std::string> transports_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_COMM_NCCL_LOG_H_
