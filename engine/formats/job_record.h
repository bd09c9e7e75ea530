// temper.json: which job an output folder belongs to, and what that job has exported there.
#ifndef TEMPER_ENGINE_FORMATS_JOB_RECORD_H_
#define TEMPER_ENGINE_FORMATS_JOB_RECORD_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "engine/formats/identity.h"

namespace temper::engine {

// As PreparedInputs has them.
struct TokenChanges {
  std::vector<int32_t> trained;
  std::vector<int32_t> added;
  int64_t vocabulary_size = 0;
};

struct ExportRecord {
  int last_step = 0;  // Of the run that ended with this export.
  int step = 0;
  bool stopped_early = false;
  std::map<std::string, int64_t> files;  // With their sizes.
};

// The sizes of the files in a folder and below it.
std::map<std::string, int64_t> ListSizes(const fs::path& dir);

struct JobRecord {
  std::string job_id;
  int attempt = 0;
  JobIdentity identity;
  int preparation = 1;
  TokenChanges tokens;
  // By folder. Each is recorded before its folder appears.
  std::map<std::string, ExportRecord> exports;
  // Version 1 knew no exports.
  bool knows_exports = true;
};

// Throws a JobError if the file is damaged, or newer than this program.
JobRecord ReadJobRecord(const fs::path& path);
void WriteJobRecord(const JobRecord& record, const fs::path& path);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FORMATS_JOB_RECORD_H_
