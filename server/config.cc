#include "server/config.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "common/text.h"
#include "common/yaml_message.h"

namespace temper {
namespace {

// Far beyond any use, and safe in sums of ranks and of time.
constexpr double kLargest = 1e6;

absl::Status CheckRange(std::string_view field, double value) {
  if (value >= 0 && value <= kLargest) return absl::OkStatus();
  return BadField(field, "must be from 0 to 1000000");
}

absl::Status CompleteFolders(const fs::path& base, std::string_view field, auto& folders) {
  for (std::string& folder : folders) {
    if (folder.empty()) return BadField(field, "has an empty name");
    folder = (base / folder / "").lexically_normal().parent_path().string();
  }
  return absl::OkStatus();
}

absl::Status CompleteWebhooks(const fs::path& base, Config::Team& team, Config& config) {
  for (v1::ControllerConfig::Webhook& hook : *team.mutable_webhooks()) {
    const std::string& url = hook.url();
    if (!(url.starts_with("http://") || url.starts_with("https://")) ||
        !std::ranges::all_of(url, absl::ascii_isgraph)) {
      return BadField("teams.webhooks.url", "must be an http:// or https:// address");
    }
    if (std::ranges::count(team.webhooks(), url, &v1::ControllerConfig::Webhook::url) > 1) {
      return BadField("teams.webhooks.url", "is given twice");
    }
    if (hook.secret_file().empty()) {
      return BadField("teams.webhooks.secret_file", "is required: it holds the key that signs");
    }
    hook.set_secret_file((base / hook.secret_file()).string());
    if (!hook.ca_file().empty()) hook.set_ca_file((base / hook.ca_file()).string());
    ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(hook.secret_file()));
    const std::string_view secret = absl::StripAsciiWhitespace(text);
    if (secret.empty()) return BadField("teams.webhooks.secret_file", "names an empty file");
    config.webhook_secrets[hook.secret_file()] = secret;
  }
  return absl::OkStatus();
}

absl::Status CompleteTeam(const fs::path& base, Config::Team& team, Config& config) {
  if (!IsPlainName(team.name())) return BadField("teams.name", kPlainNameRule);
  if (config.FindTeam(team.name()) != &team) return BadField("teams.name", "is given twice");
  if (!team.has_share()) team.set_share(1);
  if (team.share() <= 0) return BadField("teams.share", "must be more than 0");
  if (team.quota() < 0) return BadField("teams.quota", "must be 0 or more");
  ABSL_RETURN_IF_ERROR(CheckRange("teams.guaranteed", team.guaranteed()));
  if (team.has_quota() && team.guaranteed() > team.quota()) {
    return BadField("teams.guaranteed", "is more than the team's quota");
  }
  ABSL_RETURN_IF_ERROR(CheckRange("teams.max_hours", team.max_hours()));
  ABSL_RETURN_IF_ERROR(CheckRange("teams.keep_days", team.keep_days()));
  if (team.folders().empty()) return BadField("teams.folders", "must name at least one folder");
  ABSL_RETURN_IF_ERROR(CompleteFolders(base, "teams.folders", *team.mutable_folders()));
  ABSL_RETURN_IF_ERROR(
      CompleteFolders(base, "teams.read_only_folders", *team.mutable_read_only_folders()));
  for (const std::string& folder : team.read_only_folders()) {
    if (std::ranges::count(team.folders(), folder) == 0) continue;
    return BadField("teams.read_only_folders", absl::StrCat("has ", folder, ", as `folders` does"));
  }
  if (!team.hub_token_file().empty()) {
    ABSL_ASSIGN_OR_RETURN(const std::string token, ReadFile(base / team.hub_token_file()));
    config.hub_tokens[team.name()] = ToValidUtf8(absl::StripAsciiWhitespace(token));
  }
  ABSL_ASSIGN_OR_RETURN(config.destinations[team.name()], ReadDestinations(base, team));
  return CompleteWebhooks(base, team, config);
}

// A renewal replaces two files, and between the two they do not fit.
absl::Status ReadTls(const fs::path& base, Config& config) {
  v1::ControllerConfig::Tls& tls = *config.file.mutable_tls();
  if (tls.certificate().empty() || tls.key().empty()) {
    return BadField("tls", "needs both certificate and key");
  }
  tls.set_certificate((base / tls.certificate()).string());
  tls.set_key((base / tls.key()).string());
  ABSL_ASSIGN_OR_RETURN(config.certificate, ReadFile(tls.certificate()));
  ABSL_ASSIGN_OR_RETURN(config.key, ReadFile(tls.key()));

  auto parse = [](const std::string& pem, auto read) {
    const std::unique_ptr<BIO, decltype(&BIO_free)> source(
        BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
    // Without this, OpenSSL would ask the terminal for an encrypted key's password.
    return read(source.get(), nullptr, [](char*, int, int, void*) { return -1; }, nullptr);
  };
  X509* certificate = parse(config.certificate, PEM_read_bio_X509);
  EVP_PKEY* key = parse(config.key, PEM_read_bio_PrivateKey);
  const absl::Cleanup release = [&] {
    X509_free(certificate);
    EVP_PKEY_free(key);
    ERR_clear_error();
  };
  if (certificate == nullptr) return BadField("tls.certificate", "is no PEM certificate");
  if (key == nullptr) return BadField("tls.key", "is no PEM key, or has a password");
  if (X509_check_private_key(certificate, key) != 1) {
    return BadField("tls.key", "does not fit the certificate");
  }
  std::tm expiry = {};
  ASN1_TIME_to_tm(X509_get0_notAfter(certificate), &expiry);
  config.certificate_expiry = absl::FromTM(expiry, absl::UTCTimeZone());
  return absl::OkStatus();
}

absl::Status Complete(const fs::path& base, Config& config) {
  v1::ControllerConfig& file = config.file;
  if (file.version() > 1) return BadField("version", "is newer than this controller");
  v1::ControllerConfig::Limits& limits = *file.mutable_limits();
  if (!limits.has_max_active_jobs()) limits.set_max_active_jobs(10'000);
  if (!limits.has_requests_per_second()) limits.set_requests_per_second(200);
  if (!limits.has_max_upload_gib()) limits.set_max_upload_gib(2);
  if (!limits.has_keep_audit_days()) limits.set_keep_audit_days(400);
  if (limits.max_active_jobs() < 0) return BadField("limits.max_active_jobs", "must be 0 or more");
  if (limits.requests_per_second() < 1) {
    return BadField("limits.requests_per_second", "must be 1 or more");
  }
  ABSL_RETURN_IF_ERROR(CheckRange("limits.max_upload_gib", limits.max_upload_gib()));
  ABSL_RETURN_IF_ERROR(CheckRange("limits.keep_audit_days", limits.keep_audit_days()));
  if (file.has_tls()) {
    ABSL_RETURN_IF_ERROR(ReadTls(base, config));
  }
  for (auto& team : *file.mutable_teams()) {
    ABSL_RETURN_IF_ERROR(At("team \"" + team.name() + "\"", CompleteTeam(base, team, config)));
  }
  if (config.open()) config.destinations.emplace(kDefaultTeam, DestinationsFromEnvironment());
  return absl::OkStatus();
}

}  // namespace

const Config::Team* Config::FindTeam(std::string_view name) const {
  for (const auto& team : file.teams()) {
    if (team.name() == name) return &team;
  }
  return nullptr;
}

const Destinations& Config::DestinationsOf(const std::string& team) const {
  static const Destinations kNone;
  const auto found = destinations.find(team);
  return found == destinations.end() ? kNone : found->second;
}

std::vector<std::string> ReadableFolders(const Config::Team& team) {
  std::vector<std::string> folders(team.folders().begin(), team.folders().end());
  folders.insert(folders.end(), team.read_only_folders().begin(), team.read_only_folders().end());
  return folders;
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

}  // namespace temper
