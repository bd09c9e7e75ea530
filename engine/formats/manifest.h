// A checkpoint is a folder of safetensors files and the manifest.json that lists them. Each file
// holds ranges of the trained tensors, flattened, as fp32 vectors named "FIELD/TENSOR".
#ifndef TEMPER_ENGINE_FORMATS_MANIFEST_H_
#define TEMPER_ENGINE_FORMATS_MANIFEST_H_

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/formats/identity.h"
#include "engine/formats/safetensors.h"

namespace temper::engine {

inline constexpr int kCheckpointVersion = 2;

enum Field : uint8_t { kMasterWeights, kFirstMoments, kSecondMoments, kFieldCount };
inline constexpr std::array<std::string_view, kFieldCount> kFieldNames = {
    "weights", "first_moments", "second_moments"};

inline std::string StoredName(int field, const std::string& tensor) {
  return std::string(kFieldNames[field]) + "/" + tensor;
}

// What the evaluations so far have shown.
struct EvalHistory {
  int best_step = 0;  // 0 until one has followed a step.
  double best_loss = 0;
  int since_best = 0;
  std::string data;  // The examples' hash. Empty in version 1.

  // Returns whether this one is the best.
  bool Add(int step, double loss) {
    if (best_step != 0 && loss >= best_loss) {
      ++since_best;
      return false;
    }
    *this = {step, loss, 0, data};
    return true;
  }
};

struct Manifest {
  struct Range {
    std::string tensor;
    int64_t first = 0;
    int64_t size = 0;
  };
  struct Part {
    std::string file;
    int64_t bytes = 0;
    std::string checksum;
    std::vector<Range> ranges;
  };

  // Steps done. With `job`, this fixes the schedule and the position in the data.
  int step = 0;
  JobIdentity job;
  std::vector<Part> parts;
  EvalHistory evals;
};

void WriteManifest(const fs::path& dir, const Manifest& manifest);
// Throws a JobError if the format is newer than this program, and a DamagedFile if damaged.
Manifest ReadManifest(const fs::path& dir);

// Reads any range of any tensor, however the checkpoint was cut.
class CheckpointReader {
 public:
  explicit CheckpointReader(fs::path dir);

  const Manifest& manifest() const { return manifest_; }
  // Reads parts `worker`, `worker + workers` and so on whole, and throws a DamagedFile unless each
  // has the manifest's size and checksum.
  void Verify(int worker = 0, int workers = 1) const;
  void Read(Field field, const std::string& tensor, int64_t first, std::span<float> out);
  // Throws if a part was damaged since this was made, so that Read may not have seen what Verify
  // did.
  void RequireUnchanged() const;

 private:
  std::string Stamp() const;
  const StoredTensor& Find(const std::string& file, const std::string& name);

  const fs::path dir_;
  const Manifest manifest_;
  const std::string stamp_;
  std::multimap<std::string, std::pair<std::string, Manifest::Range>> ranges_;  // With its file.
  std::map<std::string, std::map<std::string, StoredTensor>> headers_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FORMATS_MANIFEST_H_
