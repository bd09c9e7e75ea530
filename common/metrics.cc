#include "common/metrics.h"

#include <limits>

#include "common/system.h"
#include "prometheus/collectable.h"
#include "prometheus/exposer.h"

namespace temper {
namespace {

class Collector : public prometheus::Collectable {
 public:
  explicit Collector(std::function<void(Scrape&)> collect) : collect_(std::move(collect)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Scrape scrape;
    collect_(scrape);
    return scrape.Families();
  }

 private:
  std::function<void(Scrape&)> collect_;
};

}  // namespace

Histogram::Histogram(const std::vector<double>& upper_bounds) {
  for (const double bound : upper_bounds) data_.bucket.push_back({.upper_bound = bound});
  data_.bucket.push_back({.upper_bound = std::numeric_limits<double>::infinity()});
}

void Histogram::Observe(double value) {
  ++data_.sample_count;
  data_.sample_sum += value;
  for (auto& bucket : data_.bucket) {
    if (value <= bucket.upper_bound) ++bucket.cumulative_count;
  }
}

prometheus::ClientMetric& Scrape::Add(const std::string& name, const char* help,
                                      prometheus::MetricType type, const Labels& labels) {
  prometheus::MetricFamily& family =
      families_.try_emplace(name, prometheus::MetricFamily{name, help, type}).first->second;
  prometheus::ClientMetric& metric = family.metric.emplace_back();
  for (const auto& [label, value] : labels) metric.label.push_back({label, value});
  return metric;
}

void Scrape::Gauge(const std::string& name, const char* help, const Labels& labels, double value) {
  Add(name, help, prometheus::MetricType::Gauge, labels).gauge.value = value;
}

void Scrape::Counter(const std::string& name, const char* help, const Labels& labels,
                     double value) {
  Add(name, help, prometheus::MetricType::Counter, labels).counter.value = value;
}

void Scrape::Distribution(const std::string& name, const char* help, const Labels& labels,
                          const Histogram& histogram) {
  Add(name, help, prometheus::MetricType::Histogram, labels).histogram = histogram.data();
}

std::vector<prometheus::MetricFamily> Scrape::Families() const {
  std::vector<prometheus::MetricFamily> families;
  families.reserve(families_.size());
  for (const auto& [name, family] : families_) families.push_back(family);
  return families;
}

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(
    const std::string& address, bool is_public, std::function<void(Scrape&)> collect) {
  if (!is_public && !IsLocalAddress(address)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--metrics-listen ", address,
                     " is not loopback, and scrapes need no token; add --public-metrics"));
  }
  std::unique_ptr<MetricsServer> server(new MetricsServer);
  std::string host = address.substr(0, address.rfind(':'));
  const std::string port = address.substr(host.size());
  if (host == "localhost") host = "127.0.0.1";
  try {
    server->exposer_ = std::make_unique<prometheus::Exposer>(host + port);
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrCat("cannot serve metrics on ", address,
                                               "; it must be a free HOST:PORT of this host"));
  }
  server->collector_ = std::make_shared<Collector>(std::move(collect));
  server->exposer_->RegisterCollectable(server->collector_);
  server->address_ = absl::StrCat(host, ":", server->exposer_->GetListeningPorts().at(0));
  return server;
}

MetricsServer::~MetricsServer() = default;

}  // namespace temper
