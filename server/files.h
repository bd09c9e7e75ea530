// Users' files on the shared file system.
#ifndef TEMPER_SERVER_FILES_H_
#define TEMPER_SERVER_FILES_H_

#include <functional>

#include "absl/time/time.h"
#include "server/store.h"
#include "temper/v1/job_service.pb.h"

namespace temper {

fs::path UploadsIn(const fs::path& home);
// Whether ReceiveUpload or RemoveIfUntouched gave the folder its name.
bool IsUpload(const fs::path& folder);

// Creates those of the team's folders that are new. One whose parent is missing too is left alone,
// since that is what a missing mount looks like.
void MakeNewFolders(const v1::Team& team);

// Reads chunks until `read` returns false, and returns the folder that holds them, which is named
// for their content. Nothing is kept if `cancelled` returns true by then.
absl::StatusOr<fs::path> ReceiveUpload(const v1::Team& team,
                                       const std::function<bool(v1::UploadFilesRequest*)>& read,
                                       const std::function<bool()>& cancelled);

// Sends the results in an output folder or, unless it is empty, only `file`, which is absolute or
// relative to the folder. Symbolic links are passed over.
absl::Status SendResults(const fs::path& output, const std::string& file,
                         const std::function<bool(const v1::FileChunk&)>& write);

// Whether the folder has neither changed nor been uploaded again.
bool IsUntouchedSince(const fs::path& folder, absl::Time time);
// The folder loses its name first, so that no part of it passes for the whole.
absl::StatusOr<bool> RemoveIfUntouched(const fs::path& folder, absl::Time time);

// Notes that a folder is to be removed, in case the controller stops before that is done.
Statement TrashFolder(const fs::path& folder);
absl::Status RemoveTrashedFolder(Store& store, const fs::path& folder);

}  // namespace temper

#endif  // TEMPER_SERVER_FILES_H_
