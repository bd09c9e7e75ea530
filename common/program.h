// What the three programs' main functions share.
#ifndef TEMPER_COMMON_PROGRAM_H_
#define TEMPER_COMMON_PROGRAM_H_

#include <openssl/crypto.h>

#include <csignal>
#include <exception>
#include <iostream>
#include <string_view>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/status/status.h"
#include "common/text.h"

namespace temper {

// Prints the cause of a failure, and returns the exit status.
inline int Exit(std::string_view program, const absl::Status& status) {
  if (status.ok()) return 0;
  std::cerr << program << ": " << Printable(status.message()) << "\n";
  return absl::IsCancelled(status) ? 128 + SIGINT : 1;
}

// Calls `body`, with log lines of `severity` and above going to stderr.
inline int RunProgram(std::string_view program, absl::LogSeverityAtLeast severity,
                      int (*body)(int, char**), int argc, char** argv) {
  // gRPC's threads outlive main, and would free what OpenSSL's exit handler frees.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  try {
    absl::InitializeLog();
    absl::SetStderrThreshold(severity);
    return body(argc, argv);
  } catch (const std::exception& error) {  // From std::filesystem, for one.
    return Exit(program, absl::InternalError(error.what()));
  }
}

}  // namespace temper

#endif  // TEMPER_COMMON_PROGRAM_H_
