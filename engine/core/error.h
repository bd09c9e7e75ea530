// The engine throws, and the rank's main reports the exception as the attempt's failure.
#ifndef TEMPER_ENGINE_CORE_ERROR_H_
#define TEMPER_ENGINE_CORE_ERROR_H_

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace temper::engine {

// failure.proto's FailureKind and FailureCause say what these mean.
enum class Owner : uint8_t { kJob, kUnknown, kPeer, kHost, kPassing };
enum class Cause : uint8_t { kOther, kStaleInputs, kSave, kDevice, kNetwork };

class Error : public std::runtime_error {
 public:
  Error(Owner owner, Cause cause, const std::string& message, std::string field = "")
      : std::runtime_error(message), owner_(owner), cause_(cause), field_(std::move(field)) {}

  Owner owner() const { return owner_; }
  Cause cause() const { return cause_; }
  // The job field to change, or empty.
  const std::string& field() const { return field_; }

 private:
  Owner owner_;
  Cause cause_;
  std::string field_;
};

// The job itself is at fault, so another try would fail alike.
class JobError : public Error {
 public:
  JobError(std::string field, const std::string& message)
      : Error(Owner::kJob, Cause::kOther, message, std::move(field)) {}
};

// Another rank failed or stopped answering.
class PeerError : public Error {
 public:
  explicit PeerError(const std::string& message, Cause cause = Cause::kOther)
      : Error(Owner::kPeer, cause, message) {}
};

// What the prepare stage left for this job is gone or damaged.
class StaleInputs : public Error {
 public:
  explicit StaleInputs(const std::string& message)
      : Error(Owner::kPassing, Cause::kStaleInputs, message) {}
};

// A file was read, and does not hold what it should.
class DamagedFile : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Whose any exception is. A file system's errors pass, unless they say that a file is not there.
Owner OwnerOf(const std::exception& error);

// Whether the exception shows that a file is damaged or missing, and not only that reading failed.
bool ShowsDamage(const std::exception& error);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_ERROR_H_
