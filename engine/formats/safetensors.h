// The safetensors format: a little-endian uint64, a JSON header of that length, and the data.
#ifndef TEMPER_ENGINE_FORMATS_SAFETENSORS_H_
#define TEMPER_ENGINE_FORMATS_SAFETENSORS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/core/file.h"

namespace temper::engine {

struct StoredTensor {
  std::string name;
  std::string dtype;  // Such as "BF16".
  std::vector<int64_t> shape;
  int64_t bytes = 0;
  int64_t offset = 0;  // From the start of the file.

  int64_t size() const;
};

// The tensors of a file, in the order of their data. Throws if the header is damaged or the file
// is too short for it.
std::vector<StoredTensor> ReadSafetensorsHeader(const fs::path& path);

// All that precedes the data, for tensors whose data will follow in this order.
std::string SafetensorsHeader(std::span<const StoredTensor> tensors);

std::string FormatShape(const std::vector<int64_t>& shape);

// The size of an F32, BF16 or F16 element, and 0 for any other type.
int64_t FloatBytes(const std::string& dtype);

// Reads elements from `first` on, of one of those three types.
void ReadFloats(const File& file, const StoredTensor& tensor, int64_t first, std::span<float> out);
// Enough of a tensor to tell it from another.
std::string FirstBytes(const File& file, const StoredTensor& tensor);
// Rounds to the nearest, ties to even. Gives nothing if a result is not finite.
std::optional<std::string> EncodeFiniteFloats(std::span<const float> values,
                                              const std::string& dtype);

// Tensors are moved this many elements at a time.
inline constexpr int64_t kChunkElements = 1 << 22;

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FORMATS_SAFETENSORS_H_
