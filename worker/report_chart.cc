#include "worker/report_chart.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/text.h"

namespace temper {
namespace {

// The picture, and the plot's edges in it.
constexpr int kWidth = 520, kHeight = 260;
constexpr int kLeft = 58, kRight = 500, kTop = 10, kBottom = 218;
constexpr int kMostIntervals = 5;
constexpr size_t kMostDots = 30;

Curve::Point Merge(const Curve::Point& a, const Curve::Point& b) {
  const int64_t values = a.values + b.values;
  const double share = static_cast<double>(b.values) / values;
  return {std::lerp(a.x, b.x, share), std::lerp(a.y, b.y, share), values};
}

struct Range {
  double low = std::numeric_limits<double>::infinity();
  double high = -std::numeric_limits<double>::infinity();

  void Cover(std::optional<double> value) {
    low = std::min(low, value.value_or(low));
    high = std::max(high, value.value_or(high));
  }
};

// Ticks at multiples of 1, 2 or 5 times a power of ten, which cover a range.
class Axis {
 public:
  Axis(Range range, double least_step) {
    const double size = std::max(std::abs(range.low), std::abs(range.high));
    const double span = size == 0 ? 1 : std::max(range.high - range.low, size / 1000);
    const double rough = std::max(span / kMostIntervals, least_step);
    const double power = std::pow(10.0, std::floor(std::log10(rough)));
    step_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    first_ = std::floor(range.low / step_);
    intervals_ = std::max(1, static_cast<int>(std::ceil(range.high / step_) - first_));
  }

  int intervals() const { return intervals_; }
  double Tick(int index) const { return (first_ + index) * step_; }
  double Place(double value, double from, double to) const {
    return std::lerp(from, to, (value / step_ - first_) / intervals_);
  }

 private:
  double step_;
  double first_;
  int intervals_;
};

std::string TickLabel(double value) {
  const bool is_count = value >= 1000 && value < 1e7 && value == std::round(value);
  return is_count ? FormatCount(std::llround(value)) : absl::StrFormat("%g", value);
}

std::string DrawAxes(const Axis& x, const Axis& y, std::string_view x_name) {
  std::string svg;
  for (int i = 0; i <= y.intervals(); ++i) {
    const double at = y.Place(y.Tick(i), kBottom, kTop);
    absl::StrAppendFormat(&svg,
                          R"(<path class="grid" d="M%d %.1fH%d"/>)"
                          R"(<text x="%d" y="%.1f" text-anchor="end">%s</text>)",
                          kLeft, at, kRight, kLeft - 6, at + 4, TickLabel(y.Tick(i)));
  }
  constexpr char kCentred[] = R"(<text x="%.1f" y="%d" text-anchor="middle">%s</text>)";
  for (int i = 0; i <= x.intervals(); ++i) {
    absl::StrAppendFormat(&svg, kCentred, x.Place(x.Tick(i), kLeft, kRight), kBottom + 17,
                          TickLabel(x.Tick(i)));
  }
  absl::StrAppendFormat(&svg, kCentred, (kLeft + kRight) / 2, kHeight - 6, EscapeHtml(x_name));
  return svg;
}

std::string DrawCurve(const Curve& curve, const Axis& x, const Axis& y) {
  std::string corners;
  std::string dots;
  for (const Curve::Point& point : curve.points()) {
    const double across = x.Place(point.x, kLeft, kRight);
    const double down = y.Place(point.y, kBottom, kTop);
    absl::StrAppendFormat(&corners, "%.1f,%.1f ", across, down);
    if (curve.points().size() > kMostDots) continue;
    absl::StrAppendFormat(&dots,
                          R"(<circle cx="%.1f" cy="%.1f" r="3"><title>%g: %g</title></circle>)",
                          across, down, point.x, point.y);
  }
  return absl::StrCat(R"(<polyline points=")", corners, R"("/>)", dots);
}

}  // namespace

void Curve::Add(double x, std::optional<double> y) {
  if (!y || !std::isfinite(*y)) return;
  if (points_.size() == kMaxPoints && points_.back().values == values_per_point_) {
    for (size_t i = 0; i < kMaxPoints / 2; ++i) {
      points_[i] = Merge(points_[2 * i], points_[2 * i + 1]);
    }
    points_.resize(kMaxPoints / 2);
    values_per_point_ *= 2;
  }
  if (points_.empty() || points_.back().values == values_per_point_) points_.emplace_back();
  points_.back() = Merge(points_.back(), {x, *y, 1});
}

std::optional<double> Curve::Mean() const {
  if (points_.empty()) return std::nullopt;
  Point all;
  for (const Point& point : points_) all = Merge(all, point);
  return all.y;
}

std::string Draw(const Chart& chart) {
  Range across;
  Range up;
  for (const Chart::Line& line : chart.lines) {
    for (const Curve::Point& point : line.curve->points()) {
      across.Cover(point.x);
      up.Cover(point.y);
    }
  }
  if (across.low > across.high) return "";
  up.Cover(chart.y_from);
  up.Cover(chart.y_to);
  const Axis x(across, 1);
  const Axis y(up, 1e-12);

  std::string svg = DrawAxes(x, y, chart.x_name);
  std::string legend;
  for (size_t i = 0; i < chart.lines.size(); ++i) {
    const auto& [name, curve] = chart.lines[i];
    if (curve->points().empty()) continue;
    absl::StrAppendFormat(&svg, R"(<g class="c%d" aria-label="%s">%s</g>)", i, EscapeHtml(name),
                          DrawCurve(*curve, x, y));
    const int64_t merged = curve->values_per_point();
    absl::StrAppendFormat(&legend, R"(<span class="c%d">%s%s</span> )", i, EscapeHtml(name),
                          merged > 1 ? absl::StrCat(", means of ", merged) : "");
  }
  const std::string title = EscapeHtml(chart.title);
  return absl::StrFormat(R"(<figure><figcaption><h2>%s</h2>%s</figcaption>)"
                         R"(<svg viewBox="0 0 %d %d" role="img" aria-label="%s">%s</svg></figure>)",
                         title, legend, kWidth, kHeight, title, svg);
}

std::string EscapeHtml(std::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace temper
