#ifndef TEMPER_ENGINE_CORE_UNITS_H_
#define TEMPER_ENGINE_CORE_UNITS_H_

#include <cstdint>
#include <format>
#include <string>

namespace temper::engine {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kGiB = int64_t{1} << 30;

inline std::string FormatBytes(int64_t bytes) {
  const auto in = [&](int64_t unit) { return static_cast<double>(bytes) / unit; };
  return bytes >= kGiB ? std::format("{:.1f} GiB", in(kGiB)) : std::format("{:.1f} MiB", in(kMiB));
}

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_UNITS_H_
