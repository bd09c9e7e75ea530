// Writes a Hugging Face folder from a checkpoint, a few megabytes at a time.
#ifndef TEMPER_ENGINE_FORMATS_EXPORT_H_
#define TEMPER_ENGINE_FORMATS_EXPORT_H_

#include <string>

#include "engine/formats/manifest.h"
#include "engine/job/source_model.h"

namespace temper::engine {

// The source's weight files, with its names, types and order, and trained values where there are
// any. If `config` has LoRA, the adapters are merged in. Writes files `worker`, `worker + workers`
// and so on into `dir`.
void ExportWeights(const SourceModel& source, const ModelConfig& config,
                   CheckpointReader& checkpoint, const fs::path& dir, int worker, int workers);

// Everything else: the index, the source's other files, the overlay's in their place, and the
// README. `overlay` may be empty.
void ExportOtherFiles(const SourceModel& source, const fs::path& overlay, const std::string& readme,
                      const fs::path& dir);

// The same beside an adapter, without the files that would make the folder look like a model.
void ExportAdapterCompanions(const SourceModel& source, const fs::path& overlay,
                             const std::string& readme, const fs::path& dir);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FORMATS_EXPORT_H_
