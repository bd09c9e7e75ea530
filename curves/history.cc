#include "curves/history.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_format.h"
#include "common/text.h"

namespace temper {
namespace {

struct KnownMetric {
  std::string_view name;
  // Empty: it has no chart.
  std::string_view title;
  std::string_view line;
  std::optional<double> y_from;
};

constexpr std::array<KnownMetric, 11> kKnownMetrics = {{
    {"loss", "Loss", "training"},
    {"eval_loss", "Evaluation loss", "evaluation"},
    {"tokens_per_second", "Throughput", "real tokens a second", 0},
    {"grad_norm", "Gradient norm", "before clipping", 0},
    {"learning_rate", "Learning rate", "as scheduled", 0},
    {"mfu", "MFU", "of the peak FLOP/s", 0},
    {"epoch"},
    {"fill"},
    {"seconds"},
    {"supervised_tokens"},
    {"tokens"},
}};

// Those that an objective or a model adds, such as aux_loss.
void AddOtherNames(const History& history, std::set<std::string_view>& names) {
  for (const auto& [name, curve] : history.curves) {
    if (std::ranges::count(kKnownMetrics, name, &KnownMetric::name) == 0) names.insert(name);
  }
}

nlohmann::json ToJson(const Chart::Line& line) {
  nlohmann::json json = {{"name", line.name}, {"merged", line.curve->values_per_point()}};
  for (const auto& [key, member] :
       {std::pair("x", &Curve::Point::x), std::pair("y", &Curve::Point::y),
        std::pair("low", &Curve::Point::low), std::pair("high", &Curve::Point::high)}) {
    nlohmann::json& column = json[key] = nlohmann::json::array();
    for (const Curve::Point& point : line.curve->points()) column.push_back(point.*member);
  }
  return json;
}

}  // namespace

void History::Add(const Step& step) {
  for (const auto& [name, value] : step.metrics) {
    curves[name].Add(static_cast<double>(step.number), value);
  }
  last_step = step.number;
  const double step_seconds = step.Find("seconds").value_or(0);
  tokens += step.Find("tokens").value_or(0);
  seconds += step_seconds;
  seconds_at_peak += step.Find("mfu").value_or(0) * step_seconds;
}

const Curve& History::Of(std::string_view metric) const {
  static const Curve kEmpty;
  const auto found = curves.find(metric);
  return found == curves.end() ? kEmpty : found->second;
}

std::vector<Figure> FiguresOf(const History& history) {
  std::vector<Figure> figures;
  auto add = [&](std::string_view key, std::string_view label, std::optional<double> value,
                 std::string (*format)(double)) {
    if (value) figures.push_back({std::string(key), std::string(label), *value, format(*value)});
  };
  const auto loss = [](double value) { return absl::StrFormat("%.4f", value); };
  const auto count = [](double value) { return FormatCount(std::llround(value)); };
  const auto percent = [](double share) { return absl::StrFormat("%.1f%%", 100 * share); };

  add("step", "Steps", history.last_step, count);
  add("loss", "Last loss", history.Of("loss").last(), loss);
  add("eval_loss", "Evaluation loss", history.Of("eval_loss").last(), loss);
  add("best_eval_loss", "Best evaluation loss", history.Of("eval_loss").Lowest(), loss);
  if (history.seconds > 0) {
    add("tokens", "Tokens", history.tokens, count);
    add("seconds", "Time in steps", history.seconds, FormatSeconds);
    add("tokens_per_second", "Tokens a second", history.tokens / history.seconds, count);
    add("fill", "Fill", history.Of("fill").Mean(), percent);
    if (history.Of("mfu").last()) {
      add("mfu", "MFU", history.seconds_at_peak / history.seconds, percent);
    }
  }
  std::set<std::string_view> others;
  AddOtherNames(history, others);
  for (const std::string_view name : others) {
    add(name, name, history.Of(name).last(), [](double x) { return absl::StrFormat("%.4g", x); });
  }
  return figures;
}

std::vector<Chart> ChartsOf(const std::vector<std::pair<std::string, const History*>>& runs) {
  std::vector<KnownMetric> metrics(kKnownMetrics.begin(), kKnownMetrics.end());
  std::set<std::string_view> others;
  for (const auto& [name, history] : runs) AddOtherNames(*history, others);
  for (const std::string_view name : others) metrics.push_back({name, name, name});

  std::vector<Chart> charts;
  for (const KnownMetric& metric : metrics) {
    if (metric.title.empty()) continue;
    Chart chart{.title = std::string(metric.title), .x_name = "step", .y_from = metric.y_from};
    for (const auto& [name, history] : runs) {
      chart.lines.push_back(
          {name.empty() ? std::string(metric.line) : name, &history->Of(metric.name)});
    }
    charts.push_back(std::move(chart));
  }
  return charts;
}

std::vector<Chart> ChartsOf(const History& history) {
  std::vector<Chart> charts = ChartsOf({{"", &history}});
  // One run's two losses share a chart.
  charts[0].lines.push_back(charts[1].lines[0]);
  charts.erase(charts.begin() + 1);
  for (Chart& chart : charts) chart.banded = true;
  return charts;
}

std::string ToJson(const std::vector<Chart>& charts) {
  nlohmann::json all = nlohmann::json::array();
  for (const Chart& chart : charts) {
    nlohmann::json json = {
        {"title", chart.title}, {"x_name", chart.x_name}, {"banded", chart.banded}};
    if (chart.y_from) json["y_from"] = *chart.y_from;
    if (chart.y_to) json["y_to"] = *chart.y_to;
    for (size_t i = 0; i < chart.lines.size(); ++i) {
      if (chart.lines[i].curve->points().empty()) continue;
      json["lines"].push_back(ToJson(chart.lines[i]));
      json["lines"].back()["colour"] = i;
    }
    if (json.contains("lines")) all.push_back(std::move(json));
  }
  return all.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace temper
