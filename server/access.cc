#include "server/access.h"

#include "absl/log/absl_log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/job.h"
#include "common/text.h"
#include "common/yaml_message.h"
#include "server/sha256.h"

namespace temper {
namespace {

// A caller that has been quiet may spend this many seconds' requests at once.
constexpr double kBurstSeconds = 2;

std::string NewSecret() { return "temper_" + RandomHex(24); }

absl::Status CompleteTeam(const fs::path& base, v1::ControllerConfig::TeamConfig& team,
                          Config& config) {
  if (!IsPlainName(team.name())) return BadField("teams.name", kPlainNameRule);
  if (config.FindTeam(team.name()) != &team) return BadField("teams.name", "is given twice");
  if (!team.has_share()) team.set_share(1);
  if (team.share() <= 0) return BadField("teams.share", "must be more than 0");
  if (team.quota() < 0) return BadField("teams.quota", "must be 0 or more");
  if (team.folders().empty()) return BadField("teams.folders", "must name at least one folder");
  for (std::string& folder : *team.mutable_folders()) {
    if (folder.empty()) return BadField("teams.folders", "has an empty name");
    folder = (base / folder / "").lexically_normal().parent_path().string();
  }
  if (!team.hub_token_file().empty()) {
    ABSL_ASSIGN_OR_RETURN(const std::string token, ReadFile(base / team.hub_token_file()));
    config.hub_tokens[team.name()] = ToValidUtf8(absl::StripAsciiWhitespace(token));
  }
  return absl::OkStatus();
}

absl::Status Complete(const fs::path& base, Config& config) {
  v1::ControllerConfig& file = config.file;
  if (file.version() > 1) return BadField("version", "is newer than this controller");
  v1::ControllerConfig::Limits& limits = *file.mutable_limits();
  if (!limits.has_max_active_jobs()) limits.set_max_active_jobs(10'000);
  if (!limits.has_requests_per_second()) limits.set_requests_per_second(200);
  if (!limits.has_max_upload_gib()) limits.set_max_upload_gib(2);
  if (limits.max_active_jobs() < 0) return BadField("limits.max_active_jobs", "must be 0 or more");
  if (limits.requests_per_second() < 1) {
    return BadField("limits.requests_per_second", "must be 1 or more");
  }
  if (limits.max_upload_gib() < 0 || limits.max_upload_gib() > 1e6) {
    return BadField("limits.max_upload_gib", "must be from 0 to 1000000");
  }
  if (file.has_tls()) {
    v1::ControllerConfig::Tls& tls = *file.mutable_tls();
    if (tls.certificate().empty() || tls.key().empty()) {
      return BadField("tls", "needs both certificate and key");
    }
    tls.set_certificate((base / tls.certificate()).string());
    tls.set_key((base / tls.key()).string());
  }
  for (auto& team : *file.mutable_teams()) {
    ABSL_RETURN_IF_ERROR(At("team \"" + team.name() + "\"", CompleteTeam(base, team, config)));
  }
  return absl::OkStatus();
}

}  // namespace

const v1::ControllerConfig::TeamConfig* Config::FindTeam(std::string_view name) const {
  for (const auto& team : file.teams()) {
    if (team.name() == name) return &team;
  }
  return nullptr;
}

absl::StatusOr<Config> ReadConfig(const fs::path& path) {
  Config config;
  fs::path base;
  if (!path.empty()) {
    ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
    ABSL_RETURN_IF_ERROR(ParseYaml(text, path.string(), config.file));
    base = fs::absolute(path).parent_path();
  }
  ABSL_RETURN_IF_ERROR(At(path.string(), Complete(base, config)));
  return config;
}

absl::StatusOr<std::unique_ptr<Access>> Access::Open(const fs::path& config_path,
                                                     const fs::path& state_dir, Store& store) {
  ABSL_ASSIGN_OR_RETURN(Config config, ReadConfig(config_path));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Store::Row> rows, store.ReadAll(Store::Table::kTokens));
  std::unique_ptr<Access> access(new Access(config_path, store));
  bool needs_operator = !config.open();
  {
    const absl::MutexLock lock(access->mutex_);
    access->config_ = std::make_shared<const Config>(std::move(config));
    for (const Store::Row& row : rows) {
      v1::Token& token = access->tokens_[row.key];
      if (!token.ParseFromString(row.data)) return absl::DataLossError("a stored token is corrupt");
      if (token.role() == v1::ROLE_OPERATOR) needs_operator = false;
    }
  }
  if (needs_operator) {
    // The file comes first, since a crash in between must not leave a token that nobody has.
    const std::string secret = NewSecret();
    ABSL_RETURN_IF_ERROR(WriteFile(state_dir / "operator.token", secret + "\n"));
    v1::Token token;
    token.set_name("operator-" + RandomHex(2));
    token.set_role(v1::ROLE_OPERATOR);
    ABSL_RETURN_IF_ERROR(access->AddToken(token, secret).status());
    ABSL_LOG(INFO) << "an operator's token is in " << (state_dir / "operator.token").string();
  }
  return access;
}

std::shared_ptr<const Config> Access::config() const {
  const absl::MutexLock lock(mutex_);
  return config_;
}

void Access::Reload() {
  if (config_path_.empty()) return;
  absl::StatusOr<Config> config = ReadConfig(config_path_);
  const absl::MutexLock lock(mutex_);
  // A file that is half written must not open the cluster to everyone.
  if (config.ok() && config->open() != config_->open()) {
    config = absl::FailedPreconditionError("going between teams and none needs a restart");
  }
  if (!config.ok() && config.status() != last_reload_) {
    ABSL_LOG(ERROR) << "keeping the old configuration: " << config.status().message();
  }
  last_reload_ = config.status();
  if (!config.ok()) return;
  if (config->file.SerializeAsString() != config_->file.SerializeAsString()) {
    ABSL_LOG(INFO) << "reloaded " << config_path_.string();
  }
  config_ = std::make_shared<const Config>(*std::move(config));
}

absl::StatusOr<Caller> Access::Authenticate(std::string_view header, v1::Role needed) const {
  const absl::MutexLock lock(mutex_);
  if (config_->open()) return Caller{"local", v1::ROLE_OPERATOR, std::string(kDefaultTeam)};
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(header, kScheme)) {
    return absl::UnauthenticatedError("this controller needs a bearer token; set TEMPER_TOKEN");
  }
  const auto found = tokens_.find(Sha256().Add(header.substr(kScheme.size())).Hex());
  if (found == tokens_.end()) return absl::UnauthenticatedError("the token is unknown or revoked");
  const v1::Token& token = found->second;
  if (token.role() != needed && (token.role() != v1::ROLE_OPERATOR || needed != v1::ROLE_USER)) {
    return absl::PermissionDeniedError(absl::StrCat("this needs the ", ShortName(needed),
                                                    " role, and token ", token.name(), " has the ",
                                                    ShortName(token.role()), " role"));
  }
  if (token.role() == v1::ROLE_USER && config_->FindTeam(token.team()) == nullptr) {
    return absl::PermissionDeniedError(absl::StrCat("team ", token.team(), " no longer exists"));
  }
  return Caller{token.name(), token.role(), token.team()};
}

absl::Status Access::Admit(const Caller& caller) {
  const absl::MutexLock lock(mutex_);
  const double rate = config_->file.limits().requests_per_second();
  Bucket& bucket = buckets_[caller.name];
  const absl::Time now = absl::Now();
  const double rest = absl::ToDoubleSeconds(now - std::exchange(bucket.time, now));
  bucket.spent = std::max(0.0, bucket.spent - std::max(0.0, rest) * rate);
  if (bucket.spent + 1 > rate * kBurstSeconds) {
    return absl::ResourceExhaustedError(
        absl::StrCat("too many requests: the limit is ", rate, " a second for each token"));
  }
  ++bucket.spent;
  return absl::OkStatus();
}

absl::StatusOr<v1::Token> Access::CreateToken(const v1::Token& request) {
  const std::shared_ptr<const Config> now = config();
  if (now->open()) {
    return absl::FailedPreconditionError(
        "this controller checks no tokens; list teams in its --config file first");
  }
  if (!IsPlainName(request.name())) return BadField("token.name", kPlainNameRule);
  if (request.role() == v1::ROLE_UNSPECIFIED || !v1::Role_IsValid(request.role())) {
    return BadField("token.role", "must be user, operator or worker");
  }
  if ((request.role() == v1::ROLE_USER || !request.team().empty()) &&
      now->FindTeam(request.team()) == nullptr) {
    return BadField("token.team", "must be a team of the controller's configuration");
  }
  return AddToken(request, NewSecret());
}

absl::StatusOr<v1::Token> Access::AddToken(v1::Token token, const std::string& secret) {
  token.clear_secret();
  token.mutable_create_time()->set_seconds(absl::ToUnixSeconds(absl::Now()));
  const std::string hash = Sha256().Add(secret).Hex();
  const absl::MutexLock lock(mutex_);
  for (const auto& [other_hash, other] : tokens_) {
    if (other.name() == token.name()) {
      return absl::AlreadyExistsError(absl::StrCat("a token is already called ", token.name()));
    }
  }
  ABSL_RETURN_IF_ERROR(
      store_.Write({.puts = {{Store::Table::kTokens, {hash, token.SerializeAsString()}}}}));
  tokens_[hash] = token;
  token.set_secret(secret);
  return token;
}

absl::Status Access::RevokeToken(const std::string& name) {
  const absl::MutexLock lock(mutex_);
  const auto found =
      std::ranges::find_if(tokens_, [&](const auto& entry) { return entry.second.name() == name; });
  if (found == tokens_.end()) return absl::NotFoundError(absl::StrCat("no token is called ", name));
  ABSL_RETURN_IF_ERROR(store_.Write({.erasures = {{Store::Table::kTokens, found->first}}}));
  tokens_.erase(found);
  return absl::OkStatus();
}

std::vector<v1::Token> Access::ListTokens() const {
  const absl::MutexLock lock(mutex_);
  std::vector<v1::Token> tokens;
  tokens.reserve(tokens_.size());
  for (const auto& [hash, token] : tokens_) tokens.push_back(token);
  std::ranges::sort(tokens, {}, &v1::Token::name);
  return tokens;
}

}  // namespace temper
