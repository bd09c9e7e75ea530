// The controller's file. See docs/cluster.md.
#ifndef TEMPER_SERVER_CONFIG_H_
#define TEMPER_SERVER_CONFIG_H_

#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/system.h"
#include "server/destinations.h"
#include "temper/v1/controller.pb.h"

namespace temper {

// The one team of a controller that has none configured.
inline constexpr std::string_view kDefaultTeam = "default";

// One reading of the file and of those that it names, with its defaults filled in.
struct Config {
  using Team = v1::ControllerConfig::TeamConfig;

  v1::ControllerConfig file;
  std::map<std::string, std::string> hub_tokens;       // by team
  std::map<std::string, std::string> webhook_secrets;  // by `secret_file`
  std::map<std::string, Destinations> destinations;    // by team
  // As PEM. The key fits the certificate.
  std::string certificate;
  std::string key;
  absl::Time certificate_expiry;

  // Without teams there are no tokens, and every caller may do everything.
  bool open() const { return file.teams().empty(); }
  const Team* FindTeam(std::string_view name) const;
  // None for a team that has been removed.
  const Destinations& DestinationsOf(const std::string& team) const;
};

// Those that the team may write, and then those that it may only read.
std::vector<std::string> ReadableFolders(const Config::Team& team);

// An empty path gives the defaults.
absl::StatusOr<Config> ReadConfig(const fs::path& path);

}  // namespace temper

#endif  // TEMPER_SERVER_CONFIG_H_
