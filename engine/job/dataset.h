#ifndef TEMPER_ENGINE_JOB_DATASET_H_
#define TEMPER_ENGINE_JOB_DATASET_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/core/file.h"
#include "engine/ops/ops.h"

namespace temper::engine {

// The prepare stage's token shards, mapped into memory. prepare.proto gives the format.
class Dataset {
 public:
  explicit Dataset(const fs::path& dir);

  const std::vector<int32_t>& lengths() const { return lengths_; }
  int64_t CountTargets(int32_t example) const;

  // Joins the examples, and pads the row to a multiple of `multiple`, or to shape.max_tokens if
  // that is less. Throws if an id is outside the vocabulary.
  Pack MakePack(std::span<const int32_t> examples, const OpsShape& shape, int64_t multiple) const;

 private:
  fs::path dir_;
  std::vector<int32_t> lengths_;
  std::shared_ptr<const int64_t[]> offsets_;
  std::shared_ptr<const int32_t[]> ids_;
  std::shared_ptr<const int32_t[]> labels_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_JOB_DATASET_H_
