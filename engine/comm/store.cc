#include "engine/comm/store.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <format>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>

#include "engine/core/error.h"
#include "engine/core/file.h"

namespace temper::engine {
namespace {

// Opens a socket, and binds or connects it to `host`.
int OpenSocket(const std::string& host, const char* port, int type,
               int (*attach)(int, const sockaddr*, socklen_t)) {
  const addrinfo hints{.ai_socktype = type};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port, &hints, &found); error != 0) {
    throw std::runtime_error(std::format("cannot resolve {}: {}", host, gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  const int descriptor = socket(found->ai_family, type | SOCK_CLOEXEC, 0);
  if (descriptor < 0 || attach(descriptor, found->ai_addr, found->ai_addrlen) != 0) {
    ThrowErrno("cannot use the address " + host);
  }
  return descriptor;
}

// In numbers; empty if the address is not an IP address.
std::pair<std::string, std::string> HostAndPort(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
    getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
  }
  return {host.data(), port.data()};
}

std::pair<std::string, std::string> LocalEnd(int descriptor) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  if (getsockname(descriptor, address, &size) != 0) ThrowErrno("cannot read a socket's address");
  return HostAndPort(address);
}

template <typename Call>
auto Reaching(const std::string& address, const Call& call) {
  try {
    return call();
  } catch (const c10::Error& error) {
    throw PeerError(std::format("lost rank 0 at {}: {}", address, error.what_without_backtrace()),
                    Cause::kNetwork);
  }
}

}  // namespace

Store::Store(const std::string& host, int port, int listener)
    : host_(host), address_(std::format("{}:{}", host, port)) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.waitWorkers = false;
  options.timeout = std::chrono::minutes(2);
  options.isServer = listener >= 0;
  if (options.isServer) options.masterListenFd = listener;
  store_ = Reaching(address_, [&] { return std::make_shared<c10d::TCPStore>(host, options); });
  store_->setTimeout(std::chrono::days(7));
}

Store Store::Serve(const std::string& host) {
  const int listener = OpenSocket(host, "0", SOCK_STREAM, bind);
  const auto [bound_host, port] = LocalEnd(listener);
  return {bound_host, std::stoi(port), listener};
}

Store Store::Connect(const std::string& address) {
  const size_t colon = address.rfind(':');
  return {address.substr(0, colon), std::stoi(address.substr(colon + 1)), -1};
}

std::string Store::Interface() const {
  // Connecting a datagram socket picks a route and sends nothing.
  const int probe = OpenSocket(host_, "1", SOCK_DGRAM, connect);
  const std::string local = LocalEnd(probe).first;
  close(probe);
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) ThrowErrno("cannot list network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (HostAndPort(entry->ifa_addr).first == local) return entry->ifa_name;
  }
  throw std::runtime_error("no network interface has the address " + local);
}

void Store::Set(const std::string& key, std::string_view value) {
  Reaching(address_, [&] { store_->set(key, std::vector<uint8_t>(value.begin(), value.end())); });
}

bool Store::Has(const std::string& key) {
  return Reaching(address_, [&] { return store_->check({key}); });
}

std::string Store::Get(const std::string& key) {
  const std::vector<uint8_t> value = Reaching(address_, [&] { return store_->get(key); });
  return {value.begin(), value.end()};
}

std::string Store::Take(const std::string& key) {
  std::string value = Get(key);
  Reaching(address_, [&] { store_->deleteKey(key); });
  return value;
}

std::vector<std::string> Store::Exchange(const std::string& key, int rank, int ranks,
                                         std::string_view value) {
  Set(std::format("{}/{}", key, rank), value);
  std::vector<std::string> values(ranks);
  for (int other = 0; other < ranks; ++other) values[other] = Get(std::format("{}/{}", key, other));
  return values;
}

}  // namespace temper::engine
