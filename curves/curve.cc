#include "curves/curve.h"

#include <algorithm>
#include <cmath>

namespace temper {
namespace {

Curve::Point Merge(const Curve::Point& a, const Curve::Point& b) {
  const int64_t values = a.values + b.values;
  const double share = static_cast<double>(b.values) / values;
  return {a.x + (b.x - a.x) * share, a.y + (b.y - a.y) * share, std::min(a.low, b.low),
          std::max(a.high, b.high), values};
}

}  // namespace

void Curve::Add(double x, std::optional<double> y) {
  if (!y || !std::isfinite(*y)) return;
  last_ = y;
  if (points_.size() == kMaxPoints && points_.back().values == values_per_point_) {
    for (size_t i = 0; i < kMaxPoints / 2; ++i) {
      points_[i] = Merge(points_[2 * i], points_[2 * i + 1]);
    }
    points_.resize(kMaxPoints / 2);
    values_per_point_ *= 2;
  }
  if (points_.empty() || points_.back().values == values_per_point_) points_.emplace_back();
  points_.back() = Merge(points_.back(), {x, *y, *y, *y, 1});
}

Curve::Point Curve::Whole() const {
  Point all;
  for (const Point& point : points_) all = Merge(all, point);
  return all;
}

std::optional<double> Curve::Mean() const {
  return points_.empty() ? std::nullopt : std::optional(Whole().y);
}

std::optional<double> Curve::Lowest() const {
  return points_.empty() ? std::nullopt : std::optional(Whole().low);
}

}  // namespace temper
