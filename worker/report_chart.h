// Charts as inline SVG, which needs no script and no other file.
#ifndef TEMPER_WORKER_REPORT_CHART_H_
#define TEMPER_WORKER_REPORT_CHART_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace temper {

// A line of bounded size: as it grows, each point becomes the mean of more neighbouring values.
class Curve {
 public:
  static constexpr size_t kMaxPoints = 512;

  struct Point {
    double x = 0;
    double y = 0;
    // How many values it is the mean of.
    int64_t values = 0;
  };

  // `x` must not fall. An absent or infinite `y` is left out.
  void Add(double x, std::optional<double> y);
  const std::vector<Point>& points() const { return points_; }
  int64_t values_per_point() const { return values_per_point_; }
  std::optional<double> Mean() const;

 private:
  std::vector<Point> points_;
  int64_t values_per_point_ = 1;
};

struct Chart {
  struct Line {
    std::string_view name;
    const Curve* curve;
  };

  std::string_view title;
  std::string_view x_name;
  std::vector<Line> lines;
  // The y axis covers at least this much.
  std::optional<double> y_from;
  std::optional<double> y_to;
};

// A <figure>, or "" if no line has a point. Lines take the page's colours `c0`, `c1` and so on.
std::string Draw(const Chart& chart);

// Makes any text safe inside an element or a quoted attribute.
std::string EscapeHtml(std::string_view text);

}  // namespace temper

#endif  // TEMPER_WORKER_REPORT_CHART_H_
