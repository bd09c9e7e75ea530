#include "client/cli/ui/http.h"

#include <httplib.h>

#include <fstream>
#include <iostream>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/system.h"
#include "curves/history.h"

namespace temper {

extern const std::string_view kUiPage;
extern const std::string_view kUiScript;
extern const std::string_view kUiStyle;

namespace {

constexpr char kText[] = "text/plain; charset=utf-8";
// A browser keeps six connections open, and each has a thread.
constexpr size_t kThreads = 32;

// Other users of a shared host reach its loopback too, and must not read with this user's token.
bool IsFromAnotherUser(const httplib::Request& request) {
  const std::string near = absl::StrFormat(":%04X", request.local_port);
  const std::string far = absl::StrFormat(":%04X", request.remote_port);
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream sockets(table);
    for (std::string line; std::getline(sockets, line);) {
      if (!absl::StrContains(line, far)) continue;
      // The columns are: slot, local address, remote address, state, queues, timer, retries, uid.
      const std::vector<std::string_view> cells = absl::StrSplit(line, ' ', absl::SkipEmpty());
      uid_t owner = 0;
      if (cells.size() > 7 && cells[1].ends_with(far) && cells[2].ends_with(near) &&
          absl::SimpleAtoi(cells[7], &owner) && owner != 0 && owner != geteuid()) {
        return true;
      }
    }
  }
  return false;
}

// Empty if the request may be answered.
std::string_view Objection(const httplib::Request& request) {
  // Another site's name can be made to resolve to loopback. The port may be that of a tunnel.
  const std::string host = request.get_header_value("Host");
  const bool has_port = absl::StrContains(host, ':') && !host.ends_with(']');
  if (host.starts_with("unix:") || !IsLocalAddress(has_port ? host : host + ":80")) {
    return "This page answers only to 127.0.0.1 and localhost.";
  }
  if (request.has_header("Origin") && request.get_header_value("Origin") != "http://" + host) {
    return "This page answers no other site.";
  }
  const std::string site = request.get_header_value("Sec-Fetch-Site");
  if (request.path != "/" && !site.empty() && site != "same-origin" && site != "none") {
    return "This page answers no other site.";
  }
  return IsFromAnotherUser(request) ? "This page is another user's; run your own `temper ui`." : "";
}

int HttpCode(const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) return httplib::BadRequest_400;
  if (absl::IsNotFound(status)) return httplib::NotFound_404;
  if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)) {
    return httplib::Forbidden_403;
  }
  return httplib::BadGateway_502;
}

void Answer(const httplib::Request& request, httplib::Response& response, const Api& api) {
  const auto refuse = [&](int code, std::string_view why) {
    response.status = code;
    response.set_content(std::string(why), kText);
  };
  if (const std::string_view objection = Objection(request); !objection.empty()) {
    return refuse(httplib::Forbidden_403, objection);
  }
  if (request.method != "GET" && request.method != "HEAD") {
    return refuse(httplib::MethodNotAllowed_405, "This page is read-only.");
  }
  std::string_view path = request.path;
  if (path == "/") return response.set_content(std::string(kUiPage), "text/html; charset=utf-8");
  if (path == "/page.js") {
    return response.set_content(absl::StrCat(kChartScript, kUiScript),
                                "text/javascript; charset=utf-8");
  }
  if (path == "/page.css") {
    return response.set_content(absl::StrCat(kPageStyle, kUiStyle), "text/css; charset=utf-8");
  }
  if (!absl::ConsumePrefix(&path, "/api/")) {
    return refuse(httplib::NotFound_404, "There is no such page.");
  }
  absl::StatusOr<std::string> json = api(path, {request.params.begin(), request.params.end()});
  if (!json.ok()) return refuse(HttpCode(json.status()), json.status().message());
  response.set_content(*std::move(json), "application/json");
}

}  // namespace

absl::Status Serve(const std::string& address, const Api& api) {
  const size_t colon = address.rfind(':');
  const std::string name = address.substr(0, colon);
  int port = 0;
  if (colon == std::string::npos || !absl::SimpleAtoi(address.substr(colon + 1), &port) ||
      port < 0 || port > UINT16_MAX) {
    return absl::InvalidArgumentError("--listen must be HOST:PORT, such as 127.0.0.1:7480");
  }

  httplib::Server server;
  server.new_task_queue = [] { return new httplib::ThreadPool(kThreads); };
  // The library's own choice, SO_REUSEPORT, would let two pages share one port.
  server.set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server.set_tcp_nodelay(true);
  server.set_default_headers(
      {{"Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
       {"X-Content-Type-Options", "nosniff"},
       {"Referrer-Policy", "no-referrer"},
       {"Cache-Control", "no-store"}});
  server.set_pre_routing_handler([&](const httplib::Request& request, httplib::Response& response) {
    Answer(request, response, api);
    return httplib::Server::HandlerResponse::Handled;
  });

  const std::string host(absl::StripSuffix(absl::StripPrefix(name, "["), "]"));
  const bool any_port = port == 0;
  if (any_port) port = server.bind_to_any_port(host);
  if (any_port ? port < 0 : !server.bind_to_port(host, port)) {
    return absl::ErrnoToStatus(errno, "cannot listen on " + address + "; choose another --listen");
  }
  CountStopSignals();
  std::cout << "http://" << name << ":" << port << "/\n" << std::flush;
  const std::jthread serving([&] { server.listen_after_bind(); });
  server.wait_until_ready();
  while (StopSignals() == 0 && server.is_running()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  server.stop();
  return absl::OkStatus();
}

}  // namespace temper
