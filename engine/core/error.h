#ifndef TEMPER_ENGINE_CORE_ERROR_H_
#define TEMPER_ENGINE_CORE_ERROR_H_

#include <stdexcept>
#include <string>
#include <utility>

namespace temper::engine {

// The engine throws, and the rank's main reports the exception as the attempt's failure. Any
// exception but the two below is a fault of this process, its device or its host.

// The job itself is at fault, so another try would fail alike.
class JobError : public std::runtime_error {
 public:
  JobError(std::string field, const std::string& message)
      : std::runtime_error(message), field_(std::move(field)) {}

  // The job field to change, or empty.
  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

// Another rank failed or stopped answering.
class PeerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_ERROR_H_
