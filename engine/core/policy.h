#ifndef TEMPER_ENGINE_CORE_POLICY_H_
#define TEMPER_ENGINE_CORE_POLICY_H_

#include <cstdint>

namespace temper::engine {

// A job's say on a way to save memory.
enum class Policy : uint8_t { kAuto, kNever, kAlways };

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_POLICY_H_
