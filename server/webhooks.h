// Tells teams' receivers of their jobs' changes of state. See docs/webhooks.md.
#ifndef TEMPER_SERVER_WEBHOOKS_H_
#define TEMPER_SERVER_WEBHOOKS_H_

#include <map>
#include <string>
#include <thread>

#include "common/metrics.h"
#include "server/access.h"

namespace temper {

// Adds a message for each of the team's receivers to the batch that stores `event`.
void QueueWebhooks(const Config& config, const v1::Job& job, const v1::JobEvent& event,
                   Store::Batch& batch);

// Sends what is queued. Each receiver has a thread of its own, so a dead one holds up nothing else.
// Not thread-safe, but for Collect.
class Webhooks {
 public:
  Webhooks(Store& store, const Access& access);

  // Starts and stops senders to match the configuration, and drops messages that are too old.
  void Update();
  void Collect(Scrape& scrape) const;

 private:
  using Receiver = std::pair<std::string, std::string>;  // team and URL

  void Send(const Receiver& receiver, const std::stop_token& stop) const;

  Store& store_;
  const Access& access_;
  absl::Time next_expiry_;
  std::map<Receiver, std::jthread> senders_;
};

}  // namespace temper

#endif  // TEMPER_SERVER_WEBHOOKS_H_
