#ifndef TEMPER_ENGINE_CORE_CHECKSUM_H_
#define TEMPER_ENGINE_CORE_CHECKSUM_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace temper::engine {

// XXH3's 64-bit hash of a stream of bytes.
class Checksum {
 public:
  Checksum();

  Checksum& Add(const void* data, int64_t bytes);
  Checksum& Add(std::string_view text) {
    return Add(text.data(), static_cast<int64_t>(text.size()));
  }

  uint64_t Value() const;
  std::string Hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_CHECKSUM_H_
