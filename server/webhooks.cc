#include "server/webhooks.h"

#include <curl/curl.h>
#include <openssl/hmac.h>

#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/strings/escaping.h"
#include "common/job.h"
#include "common/text.h"
#include "server/times.h"

namespace temper {
namespace {

using Webhook = v1::ControllerConfig::Webhook;

constexpr absl::Duration kPoll = absl::Milliseconds(100);
constexpr absl::Duration kFirstRetry = absl::Milliseconds(500);
constexpr absl::Duration kLongestRetry = absl::Minutes(1);
constexpr absl::Duration kKept = absl::Hours(72);
constexpr long kTimeoutSeconds = 10;  // NOLINT(google-runtime-int): libcurl's type

std::string Sign(std::string_view secret, std::string_view body) {
  std::string digest(32, '\0');
  HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
       reinterpret_cast<const unsigned char*>(body.data()), body.size(),
       reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return absl::BytesToHexString(digest);
}

// libcurl's own default lies in the environment that Temper was built in.
std::string Authorities(const Webhook& hook) {
  if (!hook.ca_file().empty()) return hook.ca_file();
  std::error_code ignored;
  constexpr const char* kRedHat = "/etc/pki/tls/certs/ca-bundle.crt";
  return fs::exists(kRedHat, ignored) ? kRedHat : "/etc/ssl/certs/ca-certificates.crt";
}

// Follows no redirect, since only the operator names an address.
absl::Status Post(const Webhook& hook, std::string_view secret, const std::string& body,
                  const std::stop_token& stop) {
  CURL* curl = curl_easy_init();
  curl_slist* headers = nullptr;
  const absl::Cleanup release = [&] {
    curl_easy_cleanup(curl);
    curl_slist_free_all(headers);
  };
  for (const std::string& header :
       {std::string("Content-Type: application/json"), std::string("Expect:"),
        "X-Temper-Signature: sha256=" + Sign(secret, body)}) {
    headers = curl_slist_append(headers, header.c_str());
  }
  const curl_write_callback discard = [](char*, size_t, size_t bytes, void*) { return bytes; };
  const curl_xferinfo_callback stopped = [](void* token, curl_off_t, curl_off_t, curl_off_t,
                                            curl_off_t) -> int {
    return static_cast<const std::stop_token*>(token)->stop_requested();
  };
  curl_easy_setopt(curl, CURLOPT_URL, hook.url().c_str());
  curl_easy_setopt(curl, CURLOPT_CAINFO, Authorities(hook).c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "Temper");
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.c_str());
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, kTimeoutSeconds);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, discard);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, stopped);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &stop);
  if (const CURLcode result = curl_easy_perform(curl); result != CURLE_OK) {
    return absl::UnavailableError(curl_easy_strerror(result));
  }
  long code = 0;  // NOLINT(google-runtime-int)
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
  return code / 100 == 2 ? absl::OkStatus() : absl::UnavailableError(absl::StrCat("HTTP ", code));
}

void Rest(absl::Duration time, const std::stop_token& stop) {
  for (; time > absl::ZeroDuration() && !stop.stop_requested(); time -= kPoll)
    absl::SleepFor(kPoll);
}

}  // namespace

void QueueWebhooks(const Config& config, const v1::Job& job, const v1::JobEvent& event,
                   Store::Batch& batch) {
  const Config::Team* team = config.FindTeam(job.team());
  if (team == nullptr || team->webhooks().empty()) return;
  v1::WebhookMessage message;
  message.set_id("event-" + RandomHex(12));
  *message.mutable_time() = event.time();
  message.set_job_id(job.id());
  message.set_name(job.spec().name());
  message.set_team(job.team());
  message.set_creator(job.creator());
  message.set_state(event.state());
  message.set_previous_state(event.previous_state());
  message.set_status(event.status());
  message.set_sequence(event.sequence());
  message.set_step(event.progress().step());
  if (job.has_failure()) *message.mutable_failure() = job.failure();
  message.set_model_dir(job.model_dir());
  message.set_adapter_dir(job.adapter_dir());
  for (const Webhook& hook : team->webhooks()) {
    if (!hook.states().empty() && std::ranges::count(hook.states(), event.state()) == 0) continue;
    batch.push_back({"INSERT INTO outbox (team, url, time, body) VALUES (?, ?, ?, ?)",
                     {job.team(), hook.url(), UnixSeconds(event.time()), Blob{ToJson(message)}}});
  }
}

Webhooks::Webhooks(Store& store, const Access& access) : store_(store), access_(access) {
  curl_global_init(CURL_GLOBAL_DEFAULT);
}

void Webhooks::Update() {
  const std::shared_ptr<const Config> config = access_.config();
  std::set<Receiver> receivers;
  for (const Config::Team& team : config->file.teams()) {
    for (const Webhook& hook : team.webhooks()) receivers.emplace(team.name(), hook.url());
  }
  std::erase_if(senders_, [&](const auto& sender) { return !receivers.contains(sender.first); });
  for (const Receiver& receiver : receivers) {
    senders_.try_emplace(receiver,
                         [this, receiver](const std::stop_token& stop) { Send(receiver, stop); });
  }
  if (absl::Now() < next_expiry_) return;
  next_expiry_ = absl::Now() + absl::Minutes(1);
  store_
      .Write({{"DELETE FROM outbox WHERE id IN "
               "(SELECT id FROM outbox ORDER BY id LIMIT 2000) AND time < ?",
               {UnixSeconds(absl::Now() - kKept)}}})
      .IgnoreError();
}

void Webhooks::Send(const Receiver& receiver, const std::stop_token& stop) const {
  const auto& [team_name, url] = receiver;
  // On a full disk a message cannot be erased, and must not be sent again and again.
  int64_t sent = 0;
  absl::Duration delay = kFirstRetry;
  while (!stop.stop_requested()) {
    int64_t id = 0;
    std::string body;
    store_
        .Read({"SELECT id, body FROM outbox WHERE team = ? AND url = ? AND id > ? ORDER BY id "
               "LIMIT 1",
               {team_name, url, sent}},
              [&](const Row& row) {
                id = row.Int(0);
                body = row.Bytes(1);
              })
        .IgnoreError();
    const std::shared_ptr<const Config> config = access_.config();
    const Config::Team* team = config->FindTeam(team_name);
    if (id == 0 || team == nullptr ||
        std::ranges::count(team->webhooks(), url, &Webhook::url) == 0) {
      Rest(kPoll, stop);
      continue;
    }
    const auto hook = std::ranges::find(team->webhooks(), url, &Webhook::url);
    const absl::Status status =
        Post(*hook, config->webhook_secrets.at(hook->secret_file()), body, stop);
    if (status.ok()) {
      sent = id;
      delay = kFirstRetry;
      store_
          .Write(
              {{"DELETE FROM outbox WHERE team = ? AND url = ? AND id <= ?", {team_name, url, id}}})
          .IgnoreError();
      continue;
    }
    // Not by its address, which may hold a secret.
    ABSL_LOG_IF(WARNING, delay == kFirstRetry)
        << "webhook " << hook - team->webhooks().begin() + 1 << " of team " << team_name
        << " has failed, and will be tried again: " << status.message();
    Rest(delay, stop);
    delay = std::min(2 * delay, kLongestRetry);
  }
}

void Webhooks::Collect(Scrape& scrape) const {
  const std::shared_ptr<const Config> config = access_.config();
  const double now = UnixSeconds(absl::Now());
  double oldest = now;
  for (const Config::Team& team : config->file.teams()) {
    for (const Webhook& hook : team.webhooks()) {
      store_
          .Read({"SELECT time FROM outbox WHERE team = ? AND url = ? ORDER BY id LIMIT 1",
                 {team.name(), hook.url()}},
                [&](const Row& row) { oldest = std::min(oldest, row.Real(0)); })
          .IgnoreError();
    }
  }
  scrape.Gauge("temper_webhook_delay_seconds", "The age of the oldest message that waits.", {},
               now - oldest);
}

}  // namespace temper
