// The configuration file, and who may call what.
#ifndef TEMPER_SERVER_ACCESS_H_
#define TEMPER_SERVER_ACCESS_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/store.h"
#include "temper/v1/controller.pb.h"
#include "temper/v1/job_service.pb.h"

namespace temper {

// The one team of a controller that has none configured.
inline constexpr std::string_view kDefaultTeam = "default";

// One reading of the configuration file, with its defaults filled in.
struct Config {
  v1::ControllerConfig file;
  std::map<std::string, std::string> hub_tokens;  // by team

  // Without teams there are no tokens, and every caller may do everything.
  bool open() const { return file.teams().empty(); }
  const v1::ControllerConfig::TeamConfig* FindTeam(std::string_view name) const;
};

// An empty path gives the defaults.
absl::StatusOr<Config> ReadConfig(const fs::path& path);

struct Caller {
  std::string name;
  v1::Role role = v1::ROLE_UNSPECIFIED;
  std::string team;

  bool MaySee(const v1::Job& job) const { return role == v1::ROLE_OPERATOR || job.team() == team; }
};

// Thread-safe.
class Access {
 public:
  // With teams and no operator's token, makes one and writes it to `state_dir`/operator.token.
  static absl::StatusOr<std::unique_ptr<Access>> Open(const fs::path& config_path,
                                                      const fs::path& state_dir, Store& store);

  std::shared_ptr<const Config> config() const;
  // Reads the file again. A bad one is logged once, and changes nothing.
  void Reload();

  // `header` is the call's "authorization" metadata. An operator may do what a user may.
  absl::StatusOr<Caller> Authenticate(std::string_view header, v1::Role needed) const;
  // Counts a request against the caller's rate limit.
  absl::Status Admit(const Caller& caller);

  absl::StatusOr<v1::Token> CreateToken(const v1::Token& request);
  absl::Status RevokeToken(const std::string& name);
  std::vector<v1::Token> ListTokens() const;

 private:
  struct Bucket {
    double spent = 0;
    absl::Time time = absl::InfinitePast();
  };

  Access(fs::path config_path, Store& store)
      : config_path_(std::move(config_path)), store_(store) {}
  absl::StatusOr<v1::Token> AddToken(v1::Token token, const std::string& secret);

  const fs::path config_path_;
  Store& store_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Config> config_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_reload_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, v1::Token> tokens_ ABSL_GUARDED_BY(mutex_);  // by the secret's SHA-256
  std::map<std::string, Bucket> buckets_ ABSL_GUARDED_BY(mutex_);    // by the token's name
};

}  // namespace temper

#endif  // TEMPER_SERVER_ACCESS_H_
