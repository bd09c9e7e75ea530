#include "engine/core/checksum.h"

#include <xxhash.h>

#include <format>

namespace temper::engine {

Checksum::Checksum()
    : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  XXH3_64bits_reset(state_.get());
}

Checksum& Checksum::Add(const void* data, int64_t bytes) {
  XXH3_64bits_update(state_.get(), data, bytes);
  return *this;
}

uint64_t Checksum::Value() const { return XXH3_64bits_digest(state_.get()); }
std::string Checksum::Hex() const { return std::format("{:016x}", Value()); }

}  // namespace temper::engine
