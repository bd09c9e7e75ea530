// Prometheus metrics that are read from the program's state at each scrape, so that a series
// lasts exactly as long as the thing it measures.
#ifndef TEMPER_COMMON_METRICS_H_
#define TEMPER_COMMON_METRICS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/status.h"
#include "prometheus/metric_family.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace temper {

using Labels = std::map<std::string, std::string>;

// Not thread-safe.
class Histogram {
 public:
  explicit Histogram(const std::vector<double>& upper_bounds);
  void Observe(double value);
  const prometheus::ClientMetric::Histogram& data() const { return data_; }

 private:
  prometheus::ClientMetric::Histogram data_;
};

// The series of one scrape.
class Scrape {
 public:
  void Gauge(const std::string& name, const char* help, const Labels& labels, double value);
  void Counter(const std::string& name, const char* help, const Labels& labels, double value);
  void Distribution(const std::string& name, const char* help, const Labels& labels,
                    const Histogram& histogram);
  std::vector<prometheus::MetricFamily> Families() const;

 private:
  prometheus::ClientMetric& Add(const std::string& name, const char* help,
                                prometheus::MetricType type, const Labels& labels);

  std::map<std::string, prometheus::MetricFamily> families_;
};

// Serves /metrics, calling `collect` from threads of its own.
class MetricsServer {
 public:
  // Refuses an address that other hosts can reach unless `is_public`: scrapes need no token.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const std::string& address,
                                                              bool is_public,
                                                              std::function<void(Scrape&)> collect);
  ~MetricsServer();
  // With the port that it got.
  const std::string& address() const { return address_; }

 private:
  MetricsServer() = default;

  std::shared_ptr<prometheus::Collectable> collector_;
  std::unique_ptr<prometheus::Exposer> exposer_;
  std::string address_;
};

}  // namespace temper

#endif  // TEMPER_COMMON_METRICS_H_
