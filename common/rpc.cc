#include "common/rpc.h"

#include "common/system.h"
#include "common/text.h"
#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "temper/v1/error_details.pb.h"

namespace temper {
namespace {

void AddDetail(const google::protobuf::Message& detail, v1::RpcStatus& status) {
  google::protobuf::Any& any = *status.add_details();
  any.set_type_url(absl::StrCat("type.googleapis.com/google.rpc.", detail.GetDescriptor()->name()));
  any.set_value(detail.SerializeAsString());
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const Endpoint& endpoint) {
  const bool local = IsLocalAddress(endpoint.address);
  auto credentials = grpc::InsecureChannelCredentials();
  if (!endpoint.insecure && (!local || !endpoint.ca_file.empty())) {
    grpc::SslCredentialsOptions options;
    if (!endpoint.ca_file.empty()) {
      ABSL_ASSIGN_OR_RETURN(options.pem_root_certs, ReadFile(endpoint.ca_file));
    }
    credentials = grpc::SslCredentials(options);
  }
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(4 * kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  // Finds out a connection that was cut without a word.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
  arguments.SetInt("grpc.http2.ping_timeout_ms", 10'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC would also obey https_proxy and http_proxy, which a cluster's hosts set to reach the hub.
  if (local || GetEnv("grpc_proxy").empty()) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(endpoint.address, credentials, arguments);
}

void Authorise(const Endpoint& endpoint, grpc::ClientContext& context) {
  if (!endpoint.token.empty()) context.AddMetadata("authorization", "Bearer " + endpoint.token);
}

grpc::Status ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  // Clients drop trailers past 8 KiB, and the message travels in them twice, encoded.
  const std::string message = ToValidUtf8(status.message().substr(0, 1500));
  v1::RpcStatus details;
  details.set_code(status.raw_code());
  details.set_message(message);
  v1::ErrorInfo info;
  info.set_reason(absl::StatusCodeToString(status.code()));
  info.set_domain("temper");
  AddDetail(info, details);
  if (const std::string field = FieldOf(status); !field.empty()) {
    v1::BadRequest request;
    request.add_field_violations()->set_field(ToValidUtf8(field.substr(0, 200)));
    request.mutable_field_violations(0)->set_description(ToValidUtf8(message.substr(0, 300)));
    AddDetail(request, details);
  }
  return {static_cast<grpc::StatusCode>(status.code()), message, details.SerializeAsString()};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace temper
