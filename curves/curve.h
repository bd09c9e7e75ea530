#ifndef TEMPER_CURVES_CURVE_H_
#define TEMPER_CURVES_CURVE_H_

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

namespace temper {

// A line of bounded size: as it grows, each point becomes the mean of more neighbouring values.
class Curve {
 public:
  static constexpr size_t kMaxPoints = 512;

  struct Point {
    double x = 0;
    double y = 0;
    // A mean would hide a spike.
    double low = std::numeric_limits<double>::infinity();
    double high = -std::numeric_limits<double>::infinity();
    // How many values it is the mean of.
    int64_t values = 0;
  };

  // `x` must not fall. An absent or infinite `y` is left out.
  void Add(double x, std::optional<double> y);
  const std::vector<Point>& points() const { return points_; }
  int64_t values_per_point() const { return values_per_point_; }

  // Each is absent until a value is added.
  std::optional<double> Mean() const;
  std::optional<double> Lowest() const;
  std::optional<double> last() const { return last_; }

 private:
  Point Whole() const;

  std::vector<Point> points_;
  int64_t values_per_point_ = 1;
  std::optional<double> last_;
};

}  // namespace temper

#endif  // TEMPER_CURVES_CURVE_H_
