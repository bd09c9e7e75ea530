// The gRPC layer over Cluster and Access.
#ifndef TEMPER_SERVER_RPC_SERVER_H_
#define TEMPER_SERVER_RPC_SERVER_H_

#include <memory>
#include <string>

#include "common/status.h"

namespace temper {

class Access;
class AuditLog;
class Cluster;
class RpcMetrics;
class Store;

// Serves JobService, WorkerService, health and reflection until it is destroyed.
class RpcServer {
 public:
  // Refuses an address that other hosts can reach unless there are TLS and teams, or `insecure`.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const std::string& address, bool insecure,
                                                          Cluster& cluster, Access& access,
                                                          Store& store, AuditLog& audit,
                                                          RpcMetrics& calls);
  virtual ~RpcServer() = default;
  // With the port that it got.
  virtual const std::string& address() const = 0;
  // New connections get the certificate of the configuration as it is now.
  virtual absl::Status RenewCertificate() = 0;
};

}  // namespace temper

#endif  // TEMPER_SERVER_RPC_SERVER_H_
