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
  // Throws StaleInputs if the folder is gone or damaged.
  explicit Dataset(const fs::path& dir);

  const std::vector<int32_t>& lengths() const { return lengths_; }
  int64_t CountTargets(int32_t example) const;

  // Reads all of it, and throws StaleInputs unless it has this PreparedData.fingerprint.
  void Verify(const std::string& fingerprint) const;

  struct RowShape {
    int64_t vocab;
    // The row is padded to a multiple of this, or to `most` if that is less.
    int64_t multiple;
    int64_t most;
    bool keyed;  // Whether it has Pack::keys, which depend on no more than the example and the
                 // position.
  };
  // Joins the examples. Throws if an id is outside the vocabulary.
  Pack MakePack(std::span<const int32_t> examples, const RowShape& shape) const;

 private:
  void Open();

  fs::path dir_;
  std::vector<int32_t> lengths_;
  std::shared_ptr<const int64_t[]> offsets_;
  std::shared_ptr<const int32_t[]> ids_;
  std::shared_ptr<const int32_t[]> labels_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_JOB_DATASET_H_
