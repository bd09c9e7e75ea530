#ifndef TEMPER_SERVER_JOB_SERVICE_H_
#define TEMPER_SERVER_JOB_SERVICE_H_

#include <memory>
#include <string>

#include "grpcpp/impl/service_type.h"
#include "grpcpp/server_context.h"
#include "server/audit.h"
#include "server/cluster.h"

namespace temper {

std::unique_ptr<grpc::Service> MakeJobService(Cluster& cluster, Access& access, Store& store,
                                              AuditLog& audit);

inline std::string AuthorizationOf(const grpc::ServerContextBase& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

}  // namespace temper

#endif  // TEMPER_SERVER_JOB_SERVICE_H_
