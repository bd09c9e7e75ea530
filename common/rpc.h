// gRPC channels and statuses.
#ifndef TEMPER_COMMON_RPC_H_
#define TEMPER_COMMON_RPC_H_

#include <memory>
#include <string>

#include "common/status.h"

namespace grpc {
class Channel;
class ClientContext;
class Status;
}  // namespace grpc

namespace temper {

inline constexpr int kMaxMessageBytes = 4 << 20;
inline constexpr int kWorkerProtocol = 1;

// How to reach a controller.
struct Endpoint {
  // HOST:PORT or unix:PATH.
  std::string address;
  std::string token;
  // The authority to trust, as a PEM file. Without one, an address on this host is reached without
  // TLS, and any other with the system's authorities.
  std::string ca_file;
  // No TLS, whatever the address.
  bool insecure = false;
};

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const Endpoint& endpoint);
void Authorise(const Endpoint& endpoint, grpc::ClientContext& context);

// Adds google.rpc's ErrorInfo, and its BadRequest if the status names a field.
grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace temper

#endif  // TEMPER_COMMON_RPC_H_
