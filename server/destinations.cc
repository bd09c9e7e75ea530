#include "server/destinations.h"

#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/paths.h"
#include "common/text.h"

namespace temper {
namespace {

bool IsServer(std::string_view uri) {
  return (uri.starts_with("http://") || uri.starts_with("https://")) && !uri.ends_with("//");
}

std::string Trimmed(std::string_view text) {
  return ToValidUtf8(absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF")));
}

absl::Status ReadMlflow(const fs::path& base, const v1::MlflowSettings& settings,
                        const std::string& team, v1::MlflowAccess& access) {
  if (!IsServer(settings.uri())) {
    return BadField("teams.mlflow.uri", "must be a server's http:// or https:// address");
  }
  access.set_uri(settings.uri());
  access.set_experiment(settings.experiment().empty() ? team : settings.experiment());
  if (settings.token_file().empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const std::string token, ReadFile(base / settings.token_file()));
  access.set_token(Trimmed(token));
  return absl::OkStatus();
}

// No message quotes the file, which may be any secret.
absl::Status ReadKeys(const fs::path& path, v1::S3Access& access) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  std::map<std::string, std::string> values;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::pair<std::string_view, std::string_view> sides =
        absl::StrSplit(line, absl::MaxSplits('=', 1));
    const std::string name = absl::AsciiStrToLower(Trimmed(sides.first));
    if (name.starts_with("aws_") && !values.emplace(name, Trimmed(sides.second)).second) {
      return BadField("teams.s3.credentials_file", "has several profiles; leave only the team's");
    }
  }
  access.set_access_key_id(values["aws_access_key_id"]);
  access.set_secret_access_key(values["aws_secret_access_key"]);
  access.set_session_token(values["aws_session_token"]);
  if (!access.access_key_id().empty() && !access.secret_access_key().empty()) {
    return absl::OkStatus();
  }
  return BadField("teams.s3.credentials_file",
                  "needs the lines aws_access_key_id = ... and aws_secret_access_key = ...");
}

absl::Status ReadS3(const fs::path& base, const v1::S3Settings& settings, v1::S3Access& access) {
  if (!settings.endpoint().empty() && !IsServer(settings.endpoint())) {
    return BadField("teams.s3.endpoint", "must be an http:// or https:// address");
  }
  access.set_endpoint(settings.endpoint());
  access.set_region(settings.region().empty() ? "us-east-1" : settings.region());
  if (settings.prefixes().empty()) return BadField("teams.s3.prefixes", "must name at least one");
  for (const std::string& prefix : settings.prefixes()) {
    const std::string_view folder = absl::StripSuffix(prefix, "/");
    if (!folder.starts_with("s3://") || folder.find_first_of("*?[") != std::string_view::npos) {
      return BadField("teams.s3.prefixes", absl::StrCat("has \"", prefix, "\"; write ",
                                                        "s3://BUCKET/FOLDER, without wildcards"));
    }
    access.add_prefixes(folder);
  }
  if (settings.credentials_file().empty()) {
    return BadField("teams.s3.credentials_file", "is required: jobs never use a host's keys");
  }
  return ReadKeys(base / settings.credentials_file(), access);
}

}  // namespace

absl::StatusOr<Destinations> ReadDestinations(const fs::path& base,
                                              const v1::ControllerConfig::TeamConfig& team) {
  Destinations destinations;
  if (team.has_mlflow()) {
    ABSL_RETURN_IF_ERROR(ReadMlflow(base, team.mlflow(), team.name(), destinations.mlflow));
  }
  if (team.has_s3()) {
    ABSL_RETURN_IF_ERROR(ReadS3(base, team.s3(), destinations.s3));
  }
  return destinations;
}

Destinations DestinationsFromEnvironment() {
  const auto setting = [](const char* name) { return Trimmed(GetEnv(name)); };
  v1::MlflowAccess mlflow;
  mlflow.set_uri(setting("MLFLOW_TRACKING_URI"));
  mlflow.set_token(setting("MLFLOW_TRACKING_TOKEN"));
  mlflow.set_username(setting("MLFLOW_TRACKING_USERNAME"));
  mlflow.set_password(setting("MLFLOW_TRACKING_PASSWORD"));
  mlflow.set_experiment_id(setting("MLFLOW_EXPERIMENT_ID"));
  mlflow.set_experiment(setting("MLFLOW_EXPERIMENT_NAME"));
  if (mlflow.experiment().empty()) mlflow.set_experiment("Default");
  if (const std::string host = setting("DATABRICKS_HOST");
      mlflow.uri() == "databricks" && !host.empty()) {
    mlflow.set_uri(IsServer(host) ? host : "https://" + host);
    mlflow.set_token(setting("DATABRICKS_TOKEN"));
  }
  return {.mlflow = mlflow};
}

absl::Status CheckBuckets(v1::JobSpec spec, const v1::S3Access& s3) {
  const auto check = [&](const std::string& field, const std::string& path) {
    const auto holds = [&](const std::string& prefix) {
      return (path + "/").starts_with(prefix + "/") && !absl::StrContains(path + "/", "/../");
    };
    if (!path.starts_with("s3://") || std::ranges::any_of(s3.prefixes(), holds)) {
      return absl::OkStatus();
    }
    const std::string allowed = s3.prefixes().empty() ? "it has none, and an operator can add some"
                                                      : absl::StrJoin(s3.prefixes(), ", ");
    return WithField(
        absl::PermissionDeniedError(absl::StrCat(
            field, " has \"", path, "\", which is outside the team's S3 prefixes: ", allowed)),
        field);
  };
  ABSL_RETURN_IF_ERROR(check("output.mirror", spec.output().mirror()));
  return VisitPaths(spec, [&](const JobPath& path) { return check(path.field, path.value); });
}

}  // namespace temper
