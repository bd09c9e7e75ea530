// Who may call what, under the configuration of the moment.
#ifndef TEMPER_SERVER_ACCESS_H_
#define TEMPER_SERVER_ACCESS_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/config.h"
#include "server/store.h"
#include "temper/v1/job_service.pb.h"

namespace temper {

struct Caller {
  std::string name;
  v1::Role role = v1::ROLE_UNSPECIFIED;
  std::string team;

  bool MaySee(const v1::Job& job) const { return role == v1::ROLE_OPERATOR || job.team() == team; }
  // The team that a report may cover when `asked` is asked for. Empty: all.
  absl::StatusOr<std::string> Narrow(const std::string& asked) const {
    if (role == v1::ROLE_OPERATOR) return asked;
    if (asked.empty() || asked == team) return team;
    return WithField(absl::PermissionDeniedError("only an operator sees other teams"), "team");
  }
};

// Thread-safe.
class Access {
 public:
  // With teams and no operator's token that works, makes one and writes it to
  // `state_dir`/operator.token.
  static absl::StatusOr<std::unique_ptr<Access>> Open(const fs::path& config_path,
                                                      const fs::path& state_dir, Store& store);

  std::shared_ptr<const Config> config() const;
  // Reads the file again, and returns whether it has changed. A bad one is logged once, and changes
  // nothing.
  bool Reload();
  bool HasBadConfig() const;

  // `header` is the call's "authorization" metadata. An operator may do what a user may.
  absl::StatusOr<Caller> Authenticate(std::string_view header, v1::Role needed) const;
  // Whose token it is, even if it is of no use. Without a name if it is nobody's.
  Caller Identify(std::string_view header) const;
  // Counts a request against the caller's rate limit.
  absl::Status Admit(const Caller& caller);

  absl::StatusOr<v1::Token> CreateToken(const v1::Token& request);
  absl::StatusOr<v1::Token> ConfirmToken(const std::string& name);
  absl::Status RevokeToken(const std::string& name);
  std::vector<v1::Token> ListTokens() const;

 private:
  struct Bucket {
    double spent = 0;
    absl::Time time = absl::InfinitePast();
  };
  using Tokens = std::map<std::string, v1::Token>;  // by the secret's SHA-256

  Access(fs::path config_path, fs::path state_dir, Store& store)
      : config_path_(std::move(config_path)), state_dir_(std::move(state_dir)), store_(store) {}
  absl::StatusOr<v1::Token> AddToken(v1::Token token, const std::string& secret);
  const v1::Token* FindBearer(std::string_view header) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Tokens::iterator> FindNamed(const std::string& name)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const fs::path config_path_;
  const fs::path state_dir_;
  Store& store_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Config> config_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_reload_ ABSL_GUARDED_BY(mutex_);
  Tokens tokens_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Bucket> buckets_ ABSL_GUARDED_BY(mutex_);  // by the token's name
};

}  // namespace temper

#endif  // TEMPER_SERVER_ACCESS_H_
