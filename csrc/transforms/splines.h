// Monotone quadratic splines, one for each column. The reference is `SplineCoefficients`.
#pragma once

#include "api.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace otflow::transforms {

// Propagates a NaN in `x`.
inline double clamp(double x, double low, double high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

// The value of a scalar map and its derivative.
struct MappedValue {
  double value, slope;
};

// The gradient with respect to the spline's height and slope at one knot.
struct KnotGradient {
  double height = 0, slope = 0;

  void operator+=(const KnotGradient &other) {
    height += other.height;
    slope += other.slope;
  }
};

// The tensors of `MonotoneSplines`, for k >= 2 knots.
struct SplineParameters {
  Index knot_count;
  Index anchor_index;                       // each spline maps this knot to itself
  std::vector<double> knots;                // (columns, k)
  std::vector<double> raw_log_slopes;       // (columns, k)
  std::vector<double> smoothing;            // (k, k)
  std::vector<double> learning_rate_scales; // (columns)
};

class Splines : private SplineParameters {
public:
  explicit Splines(SplineParameters parameters)
      : SplineParameters(std::move(parameters)), slopes_(knots.size()), heights_(knots.size()) {
    for (Index column = 0, first = 0; column < get_column_count(); ++column, first += knot_count) {
      for (Index i = 0; i < knot_count; ++i)
        for (Index j = 0; j < knot_count; ++j)
          slopes_[first + j] += raw_log_slopes[first + i] * smoothing[i * knot_count + j];
      for (Index i = first; i < first + knot_count; ++i)
        slopes_[i] = std::exp(slopes_[i] * learning_rate_scales[column]);
      for (Index i = first; i < first + knot_count - 1; ++i)
        heights_[i + 1] = heights_[i] + (slopes_[i] + slopes_[i + 1]) / 2 * get_width(i);
      const double shift = knots[first + anchor_index] - heights_[first + anchor_index];
      for (Index i = first; i < first + knot_count; ++i)
        heights_[i] += shift;
    }
  }

  Index get_column_count() const { return std::ssize(knots) / knot_count; }
  Index get_knot_count() const { return knot_count; }

  // Returns the index, among the knots of all columns, of the left knot of the segment of `x`.
  Index find_segment(Index column, double x) const { return search_edges(knots, column, x); }
  // Like `find_segment`, for the point at which the spline has the value `y`.
  Index find_inverse_segment(Index column, double y) const {
    return search_edges(heights_, column, y);
  }

  MappedValue evaluate(Index segment, double x) const {
    const auto [distance, fraction, run, slope] = locate_in_segment(segment, x);
    return {heights_[segment] + run * (slopes_[segment] + slope) / 2 + (distance - run) * slope,
            slope};
  }

  MappedValue invert(Index segment, double y) const {
    const double left = slopes_[segment], right = slopes_[segment + 1];
    const double distance = y - heights_[segment];
    const double segment_rise = get_width(segment) * (left + right) / 2;
    const double fraction = clamp(distance / segment_rise, 0, 1), rise = fraction * segment_rise;
    const double inverse_slope =
        1 / std::sqrt(left * left + fraction * (right * right - left * left));
    return {knots[segment] +
                (2 * rise / (left * inverse_slope + 1) + (distance - rise)) * inverse_slope,
            inverse_slope};
  }

  // The adjoint of `evaluate`: adds to `gradients`, which has an entry for each knot of each
  // column, and returns the gradient of `x`.
  double accumulate_adjoint(KnotGradient *gradients, Index segment, double x,
                            double value_cotangent, double log_slope_cotangent) const {
    const auto [distance, fraction, run, slope] = locate_in_segment(segment, x);
    const double slope_cotangent = log_slope_cotangent / slope;
    const double total = slope_cotangent + value_cotangent * (distance - run / 2);
    gradients[segment].height += value_cotangent;
    gradients[segment].slope += total * (1 - fraction) + value_cotangent * run / 2;
    gradients[segment + 1].slope += total * fraction;
    const double width = get_width(segment), increase = slopes_[segment + 1] - slopes_[segment];
    const bool is_inside = distance >= 0 && distance <= width;
    return value_cotangent * slope + (is_inside ? slope_cotangent * increase / width : 0);
  }

  // The adjoint of the constructor: sets `destination` to the gradient of `raw_log_slopes`.
  // Overwrites `gradients`.
  void compute_weight_gradient(double *destination, KnotGradient *gradients) const {
    const auto add_rise_gradient = [&](Index segment, double cotangent) {
      for (const Index knot : {segment, segment + 1})
        gradients[knot].slope += cotangent * get_width(segment) / 2;
    };
    for (Index column = 0, first = 0; column < get_column_count(); ++column, first += knot_count) {
      // A segment's rise moves the heights on the far side of it, as seen from the anchor.
      double sum = 0;
      for (Index i = first; i < first + anchor_index; ++i)
        add_rise_gradient(i, sum -= gradients[i].height);
      sum = 0;
      for (Index i = first + knot_count - 1; i > first + anchor_index; --i)
        add_rise_gradient(i - 1, sum += gradients[i].height);
      std::fill_n(destination + first, knot_count, 0);
      for (Index j = 0; j < knot_count; ++j) {
        const double cotangent =
            gradients[first + j].slope * slopes_[first + j] * learning_rate_scales[column];
        for (Index i = 0; i < knot_count; ++i)
          destination[first + i] += cotangent * smoothing[i * knot_count + j];
      }
    }
  }

private:
  struct Location {
    double distance; // from the left knot
    double fraction; // of the width, clamped to [0, 1]
    double run;      // `distance`, clamped to the segment
    double slope;
  };

  double get_width(Index segment) const { return knots[segment + 1] - knots[segment]; }

  Location locate_in_segment(Index segment, double x) const {
    const double distance = x - knots[segment], width = get_width(segment);
    const double fraction = clamp(distance / width, 0, 1), left = slopes_[segment];
    return {distance, fraction, fraction * width, left + fraction * (slopes_[segment + 1] - left)};
  }

  // A branch-free binary search. The result is a segment of `column` for any `edges` and `value`.
  Index search_edges(const std::vector<double> &edges, Index column, double value) const {
    Index segment = column * knot_count;
    for (Index count = knot_count - 1, half; (half = count >> 1); count -= half)
      segment += half & -Index(value >= edges[segment + half]);
    return segment;
  }

  std::vector<double> slopes_, heights_; // at the knots
};

} // namespace otflow::transforms
