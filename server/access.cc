#include "server/access.h"

#include "absl/log/absl_log.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/job.h"
#include "common/text.h"
#include "server/restore.h"
#include "server/sha256.h"
#include "server/times.h"

namespace temper {
namespace {

// A caller that has been quiet may spend this many seconds' requests at once.
constexpr double kBurstSeconds = 2;
constexpr std::string_view kScheme = "Bearer ";
// The last second that JSON can spell.
constexpr int64_t kEndOfTime = 253'402'300'799;

std::string NewSecret() { return "temper_" + RandomHex(24); }

bool HasExpired(const v1::Token& token) {
  return token.has_expire_time() && FromTimestamp(token.expire_time()) <= absl::Now();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Access>> Access::Open(const fs::path& config_path,
                                                     const fs::path& state_dir, Store& store) {
  ABSL_ASSIGN_OR_RETURN(Config config, ReadConfig(config_path));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Store::Row> rows, store.ReadAll(Store::Table::kTokens));
  std::unique_ptr<Access> access(new Access(config_path, state_dir, store));
  bool needs_operator = !config.open();
  {
    const absl::MutexLock lock(access->mutex_);
    access->config_ = std::make_shared<const Config>(std::move(config));
    for (const Store::Row& row : rows) {
      v1::Token& token = access->tokens_[row.key];
      if (!token.ParseFromString(row.data)) return absl::DataLossError("a stored token is corrupt");
      needs_operator &= token.role() != v1::ROLE_OPERATOR || token.suspended() || HasExpired(token);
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

bool Access::Reload() {
  if (config_path_.empty()) return false;
  absl::StatusOr<Config> config = ReadConfig(config_path_);
  const absl::MutexLock lock(mutex_);
  // A file that is half written must not open the cluster to everyone.
  if (config.ok() && config->open() != config_->open()) {
    config = absl::FailedPreconditionError("going between teams and none needs a restart");
  }
  if (config.ok() && config->file.has_tls() != config_->file.has_tls()) {
    config = absl::FailedPreconditionError("going between TLS and none needs a restart");
  }
  if (!config.ok() && config.status() != last_reload_) {
    ABSL_LOG(ERROR) << "keeping the old configuration: " << config.status().message();
  }
  last_reload_ = config.status();
  if (!config.ok()) return false;
  const bool changed = config->file.SerializeAsString() != config_->file.SerializeAsString() ||
                       config->certificate != config_->certificate;
  ABSL_LOG_IF(INFO, changed) << "reloaded " << config_path_.string();
  config_ = std::make_shared<const Config>(*std::move(config));
  return changed;
}

bool Access::HasBadConfig() const {
  const absl::MutexLock lock(mutex_);
  return !last_reload_.ok();
}

const v1::Token* Access::FindBearer(std::string_view header) const {
  if (!absl::StartsWithIgnoreCase(header, kScheme)) return nullptr;
  const auto found = tokens_.find(Sha256().Add(header.substr(kScheme.size())).Hex());
  return found == tokens_.end() ? nullptr : &found->second;
}

Caller Access::Identify(std::string_view header) const {
  const absl::MutexLock lock(mutex_);
  const v1::Token* token = FindBearer(header);
  return token == nullptr ? Caller() : Caller{token->name(), token->role(), token->team()};
}

absl::StatusOr<Caller> Access::Authenticate(std::string_view header, v1::Role needed) const {
  const absl::MutexLock lock(mutex_);
  if (config_->open()) return Caller{"local", v1::ROLE_OPERATOR, std::string(kDefaultTeam)};
  if (!absl::StartsWithIgnoreCase(header, kScheme)) {
    return absl::UnauthenticatedError("this controller needs a bearer token; set TEMPER_TOKEN");
  }
  const v1::Token* found = FindBearer(header);
  if (found == nullptr) return absl::UnauthenticatedError("the token is unknown or revoked");
  const v1::Token& token = *found;
  if (HasExpired(token)) {
    return absl::UnauthenticatedError(absl::StrCat(
        "token ", token.name(), " expired on ",
        absl::FormatTime("%F %T UTC", FromTimestamp(token.expire_time()), absl::UTCTimeZone())));
  }
  if (token.suspended()) {
    // A worker that is refused gives up, and this one only has to wait.
    return absl::Status(
        needed == v1::ROLE_WORKER ? absl::StatusCode::kUnavailable
                                  : absl::StatusCode::kUnauthenticated,
        absl::StrCat("token ", token.name(), " is suspended, since the database was restored; ",
                     "an operator can run `temper token confirm ", token.name(), "`"));
  }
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
  if (const auto& end = request.expire_time(); HasExpired(request) || end.seconds() > kEndOfTime ||
                                               end.nanos() < 0 || end.nanos() > 999'999'999) {
    return BadField("token.expire_time", "must be in the future, and before the year 10000");
  }
  return AddToken(request, NewSecret());
}

absl::StatusOr<v1::Token> Access::AddToken(v1::Token token, const std::string& secret) {
  token.clear_secret();
  token.clear_suspended();
  token.mutable_create_time()->set_seconds(absl::ToUnixSeconds(absl::Now()));
  const std::string hash = Sha256().Add(secret).Hex();
  const absl::MutexLock lock(mutex_);
  if (FindNamed(token.name()).ok()) {
    return absl::AlreadyExistsError(absl::StrCat("a token is already called ", token.name()));
  }
  ABSL_RETURN_IF_ERROR(
      store_.Write({Store::Put(Store::Table::kTokens, hash, token.SerializeAsString())}));
  tokens_[hash] = token;
  token.set_secret(secret);
  return token;
}

absl::StatusOr<Access::Tokens::iterator> Access::FindNamed(const std::string& name) {
  const auto found =
      std::ranges::find_if(tokens_, [&](const auto& entry) { return entry.second.name() == name; });
  if (found == tokens_.end()) return absl::NotFoundError(absl::StrCat("no token is called ", name));
  return found;
}

absl::StatusOr<v1::Token> Access::ConfirmToken(const std::string& name) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const auto found, FindNamed(name));
  v1::Token token = found->second;
  token.clear_suspended();
  ABSL_RETURN_IF_ERROR(
      store_.Write({Store::Put(Store::Table::kTokens, found->first, token.SerializeAsString())}));
  return found->second = token;
}

absl::Status Access::RevokeToken(const std::string& name) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const auto found, FindNamed(name));
  ABSL_RETURN_IF_ERROR(NoteRevoked(state_dir_, found->first));
  // If the database cannot take this, the next start erases the token by the list.
  store_.Write({Store::Erase(Store::Table::kTokens, found->first)}).IgnoreError();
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
