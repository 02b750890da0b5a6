// The fixed map from one column's units to unbounded values. The reference is `Standardizer`.
#pragma once

#include "transforms/splines.h"

namespace otflow::transforms {

// Accumulates a sum of logarithms as a product, which needs one logarithm for many factors.
class LogSum {
public:
  explicit LogSum(double initial = 0) : sum_(initial) {}

  void add(double term) { sum_ += term; }

  void add_log(double factor) {
    if (const double product = product_ * factor; product > 1e-150 && product < 1e150) [[likely]]
      product_ = product;
    else
      sum_ += std::log(factor);
  }

  double get_sum() const { return sum_ + std::log(product_); }

private:
  double sum_, product_ = 1;
};

struct Standardizer {
  double shift, scale;
  bool is_bounded;
  double low, high; // the bounds, after the shift and scale
  double low_threshold, high_threshold;

  // The derivatives are with respect to (x - shift) / scale.
  struct Result {
    double value, slope, log_slope_derivative;
  };

  bool is_out_of_bounds(double x) const {
    return is_bounded && (rescale(x) <= low || rescale(x) >= high);
  }

  Result evaluate(double x) const {
    Result result{rescale(x), 1, 0};
    auto &[u, slope, log_slope_derivative] = result;
    if (is_bounded && (low - u > -max_exponent || u - high > -max_exponent)) {
      const double low_ratio = 1 / compute_gap(low - u), high_ratio = 1 / compute_gap(u - high);
      u += std::log(high_ratio / low_ratio);
      slope = low_ratio + high_ratio - 1;
      // Each ratio r has the derivative ±r (r - 1), and their difference has `slope` as a factor.
      log_slope_derivative = high_ratio - low_ratio;
    }
    if (u < low_threshold || u > high_threshold) [[unlikely]] {
      const auto [threshold, sign] = find_tail(u);
      const double compression = 1 + sign * (u - threshold);
      u = threshold + sign * std::log(compression);
      slope /= compression;
      log_slope_derivative -= sign * slope;
    }
    return result;
  }

  // Returns `u` in the column's units, and adds the log-slope less `get_inverse_log_slope_offset`.
  double invert(LogSum &logdet, double u) const {
    if (u < low_threshold || u > high_threshold) [[unlikely]] {
      const auto [threshold, sign] = find_tail(u);
      const double excess = sign * (u - threshold);
      u = threshold + sign * (std::exp(excess) - 1);
      logdet.add(excess);
    }
    if (is_bounded) {
      const double low_excess = compute_softplus(low - u), high_excess = compute_softplus(u - high);
      logdet.add(-low_excess - high_excess);
      u = u + low_excess - high_excess;
    }
    return u * scale + shift;
  }

  double get_inverse_log_slope_offset() const {
    return std::log(scale) + (is_bounded ? std::log(compute_gap(low - high)) : 0);
  }

private:
  static constexpr double max_exponent = 40; // 1 ± exp(-40) rounds to 1

  struct Tail {
    double threshold, sign;
  };

  double rescale(double x) const { return (x - shift) / scale; }

  Tail find_tail(double u) const {
    return u > high_threshold ? Tail{high_threshold, 1} : Tail{low_threshold, -1};
  }

  static double compute_gap(double x) { return x < -max_exponent ? 1 : 1 - std::exp(x); }

  static double compute_softplus(double x) {
    const double magnitude = std::abs(x);
    return (x > 0 ? x : 0) + (magnitude > max_exponent ? 0 : std::log(1 + std::exp(-magnitude)));
  }
};

} // namespace otflow::transforms
