// c10d's key-value store, through which a job's ranks find each other.
#ifndef TEMPER_ENGINE_COMM_STORE_H_
#define TEMPER_ENGINE_COMM_STORE_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace c10d {
class TCPStore;
}

namespace temper::engine {

// One connection, for one thread. A lost connection is a PeerError. There is no deadline: the
// controller ends an attempt that stalls.
class Store {
 public:
  // Serves the store on a free port of `host`, and on no other address.
  static Store Serve(const std::string& host);
  // `address` is the server's address().
  static Store Connect(const std::string& address);

  const std::string& address() const { return address_; }
  // The network interface by which this host reaches the server.
  std::string Interface() const;

  // At most kMaxValueBytes.
  void Set(const std::string& key, std::string_view value);
  bool Has(const std::string& key);
  // Waits for the key.
  std::string Get(const std::string& key);
  // Gets the key and deletes it.
  std::string Take(const std::string& key);

  // Every rank calls this with the same `key`, new each time, and gets all ranks' values.
  std::vector<std::string> Exchange(const std::string& key, int rank, int ranks,
                                    std::string_view value);

  static constexpr int64_t kMaxValueBytes = 4 << 20;

 private:
  Store(const std::string& host, int port, int listener);

  std::string host_;
  std::string address_;
  std::shared_ptr<c10d::TCPStore> store_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_COMM_STORE_H_
