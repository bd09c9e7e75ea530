// Users' files on the shared file system.
#ifndef TEMPER_SERVER_FILES_H_
#define TEMPER_SERVER_FILES_H_

#include <functional>

#include "common/system.h"
#include "temper/v1/job_service.pb.h"

namespace temper {

// Reads chunks until `read` returns false, and returns the folder that holds them, which is named
// for their content. Nothing is kept if `cancelled` returns true by then.
absl::StatusOr<fs::path> ReceiveUpload(const v1::Team& team,
                                       const std::function<bool(v1::UploadFilesRequest*)>& read,
                                       const std::function<bool()>& cancelled);

// Sends the results in an output folder or, unless it is empty, only `file`, which is absolute or
// relative to the folder. Symbolic links are passed over.
absl::Status SendResults(const fs::path& output, const std::string& file,
                         const std::function<bool(const v1::FileChunk&)>& write);

}  // namespace temper

#endif  // TEMPER_SERVER_FILES_H_
