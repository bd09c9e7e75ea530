#ifndef TEMPER_ENGINE_FORMATS_FILE_HASHES_H_
#define TEMPER_ENGINE_FORMATS_FILE_HASHES_H_

#include <span>
#include <string>

#include "engine/core/file.h"

namespace temper::engine {

// A hash of every byte of the files, read by several threads. Each file's is remembered under
// `cache_dir`, unless that is empty, for as long as the file's size, inode and times stay the same.
std::string HashFiles(std::span<const fs::path> paths, const fs::path& cache_dir);

// Changes whenever one of the files does.
std::string StampOf(std::span<const fs::path> paths);

// The raw digest, and the same in hexadecimal.
std::string Sha256(std::string_view bytes);
std::string Hex(std::string_view bytes);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FORMATS_FILE_HASHES_H_
