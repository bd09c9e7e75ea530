#ifndef TEMPER_ENGINE_JOB_DATASET_H_
#define TEMPER_ENGINE_JOB_DATASET_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/core/file.h"
#include "engine/ops/ops.h"

namespace temper::engine {

// prepare.proto's PreparedData says what these mean.
struct PreparedData {
  fs::path dir;  // Empty: there is none.
  std::string fingerprint;
  std::string origins_hash;
  std::vector<std::string> files;
  std::vector<std::string> datasets;
};

// The prepare stage's token shards, mapped into memory. prepare.proto gives the format. Here an
// example is what a row takes whole: one of the stored sequences, or a pair of them.
class Dataset {
 public:
  // Throws StaleInputs if the folder is gone or damaged.
  explicit Dataset(PreparedData prepared);

  const PreparedData& prepared() const { return prepared_; }
  bool pairs() const { return pairs_; }
  // Example e is the sequences from e times this on.
  int64_t sequences_each() const { return pairs_ ? 2 : 1; }
  int64_t sequences() const { return std::ssize(lengths_) * sequences_each(); }
  const std::vector<int32_t>& lengths() const { return lengths_; }  // Of the examples.

  int64_t Length(int64_t sequence) const { return offsets_[sequence + 1] - offsets_[sequence]; }
  int64_t CountTargets(int64_t sequence) const;

  struct Origin {
    int32_t file = 0;
    int32_t dataset = 0;
    int64_t row = 0;
  };
  // Format 1 has none, and gives zeros.
  bool has_origins() const { return origins_ != nullptr; }
  Origin OriginOf(int32_t example) const {
    return has_origins() ? origins_[example * sequences_each()] : Origin();
  }

  // Reads all of it, and throws StaleInputs unless it has its hashes.
  void Verify() const;

  struct RowShape {
    int64_t vocab;
    // The row is padded to a multiple of this, or to `most` if that is less.
    int64_t multiple;
    int64_t most;
    bool keyed;  // Whether it has Pack::keys, which depend on no more than the example and the
                 // position.

    int64_t Padded(int64_t tokens) const { return std::min(RoundUp(tokens, multiple), most); }
  };
  // Joins the examples. Throws if an id is outside the vocabulary.
  Pack MakePack(std::span<const int32_t> examples, const RowShape& shape) const;

 private:
  void Open();
  void AddSequence(int64_t sequence, const RowShape& shape, Pack& pack) const;

  PreparedData prepared_;
  bool pairs_ = false;
  std::vector<int32_t> lengths_;
  std::shared_ptr<const int64_t[]> offsets_;
  std::shared_ptr<const int32_t[]> ids_;
  std::shared_ptr<const int32_t[]> labels_;
  std::shared_ptr<const float[]> weights_;
  std::shared_ptr<const Origin[]> origins_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_JOB_DATASET_H_
