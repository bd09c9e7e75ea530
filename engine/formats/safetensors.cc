#include "engine/formats/safetensors.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <format>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <stdexcept>

#include "engine/core/error.h"
#include "engine/core/progress.h"
#include "engine/core/tensor.h"

namespace temper::engine {
namespace {

constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

template <typename T>
void ReadAs(const File& file, int64_t offset, std::span<float> out) {
  std::vector<T> values(out.size());
  file.Read(offset, values.data(), static_cast<int64_t>(values.size() * sizeof(T)));
  std::ranges::copy(values, out.begin());
}

template <typename T>
std::optional<std::string> EncodeAs(std::span<const float> values, float overflow) {
  if (!std::ranges::all_of(values, [&](float value) { return std::abs(value) < overflow; })) {
    return std::nullopt;
  }
  const std::vector<T> rounded(values.begin(), values.end());
  return std::string(reinterpret_cast<const char*>(rounded.data()), rounded.size() * sizeof(T));
}

}  // namespace

int64_t StoredTensor::size() const {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::string FormatShape(const std::vector<int64_t>& shape) { return nlohmann::json(shape).dump(); }

int64_t FloatBytes(const std::string& dtype) {
  if (dtype == "F32") return 4;
  return dtype == "BF16" || dtype == "F16" ? 2 : 0;
}

std::vector<StoredTensor> ReadSafetensorsHeader(const fs::path& path) {
  const auto damaged = [&](const std::string& reason) {
    return DamagedFile(
        std::format("{} is not a whole safetensors file: {}", path.string(), reason));
  };
  const File file = File::Open(path);
  const int64_t file_bytes = file.Size();
  int64_t header_bytes = -1;
  if (file_bytes >= 8) file.Read(0, &header_bytes, 8);
  if (header_bytes < 0 || header_bytes > std::min(kMaxHeaderBytes, file_bytes - 8)) {
    throw damaged("it has no header");
  }
  std::string text(header_bytes, '\0');
  file.Read(8, text.data(), header_bytes);

  std::vector<StoredTensor> tensors;
  try {
    const auto header = nlohmann::json::parse(text);
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto [begin, end] = entry.at("data_offsets").get<std::pair<int64_t, int64_t>>();
      if (begin < 0 || end < begin || end > file_bytes - 8 - header_bytes) {
        throw damaged("it ends before " + name + " does");
      }
      const StoredTensor& tensor = tensors.emplace_back(StoredTensor{
          name, entry.at("dtype"), entry.at("shape"), end - begin, 8 + header_bytes + begin});
      const int64_t element = FloatBytes(tensor.dtype);
      if (element != 0 && tensor.size() * element != tensor.bytes) {
        throw damaged("the data of " + name + " does not match its shape");
      }
    }
  } catch (const nlohmann::json::exception& error) {
    throw damaged(error.what());
  }
  std::ranges::stable_sort(tensors, {}, &StoredTensor::offset);
  return tensors;
}

std::string SafetensorsHeader(std::span<const StoredTensor> tensors) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const StoredTensor& tensor : tensors) {
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes}}};
    offset += tensor.bytes;
  }
  std::string text = header.dump();
  const int64_t length = RoundUp(std::ssize(text), 8);
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), 8) + text;
}

void ReadFloats(const File& file, const StoredTensor& tensor, int64_t first, std::span<float> out) {
  const int64_t offset = tensor.offset + first * FloatBytes(tensor.dtype);
  if (tensor.dtype == "F32") {
    file.Read(offset, out.data(), static_cast<int64_t>(out.size_bytes()));
  } else if (tensor.dtype == "BF16") {
    ReadAs<c10::BFloat16>(file, offset, out);
  } else {
    ReadAs<c10::Half>(file, offset, out);
  }
  NoteProgress();
}

std::string FirstBytes(const File& file, const StoredTensor& tensor) {
  std::string start(std::min<int64_t>(tensor.bytes, 1024), '\0');
  file.Read(tensor.offset, start.data(), std::ssize(start));
  return start;
}

std::optional<std::string> EncodeFiniteFloats(std::span<const float> values,
                                              const std::string& dtype) {
  // Each limit is the least magnitude that rounds to infinity.
  if (dtype == "F32") return EncodeAs<float>(values, INFINITY);
  return dtype == "BF16" ? EncodeAs<c10::BFloat16>(values, 0x1.FFp127F)
                         : EncodeAs<c10::Half>(values, 0x1.FFEp15F);
}

}  // namespace temper::engine
