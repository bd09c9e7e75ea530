// What a job's result depends on.
#ifndef TEMPER_ENGINE_FORMATS_IDENTITY_H_
#define TEMPER_ENGINE_FORMATS_IDENTITY_H_

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "engine/core/file.h"

namespace temper::engine {

// Values by the name of the job field that sets them. A field that is zero, false or empty is left
// out, so that a new field with such a default changes no stored identity. A model, an adapter and
// examples stand as their hashes.
struct JobIdentity {
  std::map<std::string, std::string> values;
  // For version 1, which hashed only the first bytes of each tensor: the same fields' hashes made
  // that way. An identity that was stored so has them only here.
  std::map<std::string, std::string> samples;

  void Set(const std::string& field, const std::string& value);
  // Empty if the field is left out.
  std::string Get(const std::string& field) const;
  // Only the fields that begin so.
  JobIdentity Part(std::initializer_list<std::string_view> starts) const;
};

// From the `values` that a file of this format version holds.
JobIdentity ReadIdentity(const nlohmann::json& stored, int version);

// Throws a JobError that names a field in which the job differs from what `place` holds. A job may
// have more epochs or steps than the stored one.
void RequireSameJob(const JobIdentity& job, const JobIdentity& stored, const fs::path& place);

// The first such field, or empty, and a phrase with both of its values.
std::string FirstDifference(const JobIdentity& job, const JobIdentity& stored);
std::string DescribeChange(const JobIdentity& job, const JobIdentity& stored,
                           const std::string& field);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FORMATS_IDENTITY_H_
