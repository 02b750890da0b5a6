// The decisions of error control for each row. docs/accuracy.md explains the
// method. `_ops/reference_control.py` is the specification, and describes each constant.
#pragma once

#include "common/activation.h"
#include "common/row_batch.h"
#include "kernels/tableau.h"

#include <cmath>

namespace otflow::OTFLOW_TARGET {

template <class V> OTFLOW_INLINE V square(V a) { return a * a; }

// The factors of the error estimates. They fall as d grows: in many dimensions an estimate is
// a norm of many terms, which cannot all be small by chance.
struct SafetyFactors {
  static constexpr int max_feature_count = 20; // the factors are constant from here on
  double position = 0, laplacian = 0, quadrature = 0;

  SafetyFactors() = default;
  explicit SafetyFactors(int feature_count)
      : position(::sqrt(8.0 / min(feature_count, 8))), laplacian(::sqrt(position)),
        quadrature(12 * ::pow(double(max_feature_count) / feature_count, 0.4)) {}
};

struct ControlSettings : AdaptiveScheme {
  // By the number of coordinates that move. Only the counts that can occur are filled.
  SafetyFactors safety[SafetyFactors::max_feature_count + 1];

  ControlSettings(const AdaptiveScheme &scheme, const NetworkShape &shape)
      : AdaptiveScheme(scheme) {
    const int max_count = min(shape.feature_count, int(SafetyFactors::max_feature_count));
    for (int count = shape.is_masked ? 0 : max_count; count <= max_count; ++count)
      safety[count] = SafetyFactors(max(count, 1));
    tolerance = min(tolerance, has_trace ? ::sqrt(0.01 * tolerance) : 0.01);
  }
};

// What the vector code measures for `RowControl`. Positions and velocities are multiplied by
// `unit`, and exclude the held coordinates.
template <class T> struct Measurements {
  T laplacians[pair_stage_count + 1];        // at each stage, then at the probe
  T probe_projection, probe_squared_norm;    // of the change in velocity; the first on the offset
  T position_squared_error;                  // the weighted null rules of the velocity
  T squared_velocity_change, squared_offset; // between the last two stages; the offset over h
  T offset_projection;                       // the product of those two vectors
  T end_squared_norm;                        // of the position at the end of the attempt
  T direction_squared_norm, direction_projection; // the second is the position's, on the direction
  // For the last node: the squares of its term, and the sums of two terms that predict the next.
  T term, term_squared_norm, next_term, skipped_term;
};

// A slot without a row is `vacant`. The last five are final.
enum class RowStatus {
  vacant,
  starting,
  stepping,
  integrating,
  converged,
  failed,
  imprecise,
  needs_split_traces,
  invalid
};

// An error of the position, and the error of logdet that it has caused so far. Here and below,
// `Real` is double or `BatchValue`.
template <class Real> struct GlobalError {
  Real position, logdet;
};

// Computes the allowed errors at a point of norm `z_norm`. They are never below the relative error
// `rounding`.
template <class Real> struct ErrorLimits {
  const ControlSettings &settings;
  Real unit, z_norm, logdet;
  double rounding;

  OTFLOW_INLINE Real get_distance() const {
    return max(settings.tolerance / 10 * unit, rounding * z_norm);
  }
  OTFLOW_INLINE Real get_nats(bool includes_base = false) const {
    const Real radius = settings.add_base_log_prob || includes_base ? z_norm / unit : Real{};
    return max(settings.tolerance, rounding * (max(logdet, -logdet) + radius * radius));
  }
};

template <class T> struct RowControl : Measurements<T> {
  using Batch = RowBatch<RowControl>;
  static constexpr double epsilon = sizeof(T) == 4 ? 0x1p-23 : 0x1p-52,
                          relative_probe_length = sizeof(T) == 4 ? 0x1p-11 : 0x1p-26;
  static constexpr double first_step = 0.25, max_local_ratio = 0.45, max_global_ratio = 0.65;
  static constexpr double target_ratio_per_time = 1.3, min_target_ratio = 0.01;
  static constexpr double max_unverified_stiffness = 10;
  static constexpr double previous_term_weight = 0.4;
  // A rejection at least halves a short step, so rounding to ticks cannot repeat an attempt
  // forever.
  static_assert(16 * min_target_ratio <= max_local_ratio);
  static constexpr int min_node_count = 4, max_pass_count = 8;

  RowStatus status;
  T unit;           // 1 / max(1, |x|), which keeps the squares of far outliers finite
  int moving_count; // d, without the held coordinates
  int pass_count;
  double tolerance_scale, previous_pass_error;

  // The state of the current pass.
  int tick, end_tick; // the start and the end of the current attempt
  int step_count, panel_count;
  double next_step, last_step; // as fractions of the time interval
  double norm, logdet, total_stiffness, term_norm;
  GlobalError<double> truncation, rounding;
  double laplacian_squared_error, max_error_ratio;

  // For the vector code: the probe's offset is `probe_scale` times the error direction. After an
  // accepted step, the direction is the weighted sum of itself, the probe's change and a null rule.
  bool is_accepted;
  T probe_scale, direction_weight, change_weight, local_weight;

  // `magnitude` is max(1, |x|) over the `coordinate_count` coordinates that move.
  OTFLOW_INLINE void begin_row(T magnitude, int coordinate_count) {
    moving_count = coordinate_count;
    unit = 1 / magnitude;
    pass_count = 0;
    tolerance_scale = 1;
    begin_pass();
  }

  OTFLOW_INLINE void begin_pass() {
    static_cast<Measurements<T> &>(*this) = {};
    status = RowStatus::starting;
    tick = step_count = panel_count = 0;
    next_step = first_step * ::sqrt(::sqrt(tolerance_scale));
    last_step = norm = logdet = total_stiffness = term_norm = 0;
    truncation = rounding = {};
    laplacian_squared_error = max_error_ratio = 0;
    probe_scale = 0;
  }

  // Returns the tick at which the attempt ends. Dividing the remaining time equally avoids a short
  // last step, and makes the steps piecewise constant in the inputs, so that gradients are exact.
  OTFLOW_INLINE int begin_attempt() {
    const int remaining = tick_count - tick;
    end_tick =
        tick + ceil_div(remaining, int(::ceil(remaining / max(next_step * tick_count, 1.0))));
    return end_tick;
  }

  // The first step has no error to propagate, and a repeated attempt reuses its probe.
  OTFLOW_INLINE bool needs_probe() const {
    return status == RowStatus::stepping && step_count && is_accepted;
  }

  OTFLOW_INLINE void begin_probe() {
    const double direction_norm = ::sqrt(double(this->direction_squared_norm));
    probe_scale =
        direction_norm > 0 ? T(get_probe_length<double>(unit, norm) / (unit * direction_norm)) : 0;
  }

  // Accepts or rejects the attempt of each of `rows`, and proposes its next step.
  OTFLOW_INLINE static void end_attempts(const Batch &rows, const ControlSettings &settings,
                                         const Tableau<T> &tableau) {
    const StepEstimate estimate(rows, settings, tableau);
    const PropagatedError propagated(rows, settings, estimate);
    rows.for_each([&](RowControl &row, int lane) {
      row.is_accepted = get_lane(estimate.ratio, lane) <= max_local_ratio;
      row.next_step = get_lane(estimate.step, lane) *
                      min(get_lane(estimate.step_factor, lane), row.is_accepted ? 3 : 0.8);
      if (row.is_accepted)
        row.accept_step(settings, estimate, propagated, lane);
      else if (row.end_tick == row.tick + 1)
        row.status = RowStatus::failed;
    });
  }

  // Updates `max_error_ratio` after the last step of a panel. At t1, `pass_change` is the distance
  // from the result of the previous pass.
  OTFLOW_INLINE void check_global_error(const ControlSettings &settings, double pass_change) {
    // A far outlier's relative tolerance would let steps skip peaks that its logdet must include.
    const bool is_too_large = settings.has_trace && !settings.add_base_log_prob &&
                              get_rounding(step_count) * norm > settings.tolerance / 10 * unit;
    if (sizeof(T) == 4 && (is_too_large || compute_error_ratio(settings, rounding, 0) > 1)) {
      status = RowStatus::imprecise;
      return;
    }
    double ratio = compute_error_ratio(settings, truncation, ::sqrt(laplacian_squared_error));
    if (pass_count && tick == tick_count)
      ratio *= max(0.5, (pass_change - get_rounding(step_count) * norm) / previous_pass_error);
    if (!pass_count && total_stiffness > max_unverified_stiffness)
      ratio = max(ratio, 1.01);
    if (tick == tick_count || settings.has_trace)
      record_error_ratio(ratio);
  }

  // The steps were checked with S from the start of the panel. `squared_error` is the same estimate
  // with S from its end.
  OTFLOW_INLINE void check_laplacian_error(const ControlSettings &settings, double squared_error) {
    record_error_ratio(
        compute_error_ratio(settings, {}, get_safety(settings).laplacian * ::sqrt(squared_error)));
  }

  // Returns whether `node_count` nodes end the quadrature of the panel from `start_tick`.
  // `squared_norm` is that of the terms that predict the next, over the units.
  OTFLOW_INLINE bool check_quadrature(const ControlSettings &settings, int start_tick,
                                      int node_count, T squared_norm) {
    const double error = ::sqrt(squared_norm + square<double>(this->next_term) +
                                square(previous_term_weight) *
                                    (square<double>(this->skipped_term) +
                                     square<double>(this->term) + this->term_squared_norm));
    const double ratio = get_safety(settings).quadrature * error / get_limits(settings).get_nats() /
                         ::sqrt(max(0.25, double(tick - start_tick) / tick_count));
    if (node_count == max_panel_nodes)
      record_error_ratio(ratio);
    return ratio <= 1 || node_count == max_panel_nodes;
  }

  // Continues the pass, accepts it, or repeats it with a tighter local tolerance.
  OTFLOW_INLINE void end_panel() {
    ++panel_count;
    status = tick < tick_count ? RowStatus::starting : RowStatus::converged;
    if (tick < tick_count || !has_pass_failed())
      return;
    previous_pass_error = truncation.position;
    tolerance_scale *= ::fmax(0.3 / max_error_ratio, 1e-3);
    begin_pass();
    if (++pass_count == max_pass_count)
      status = RowStatus::failed;
  }

  OTFLOW_INLINE bool has_pass_failed() const { return max_error_ratio > 1; }

  OTFLOW_INLINE bool is_finished() const { return status >= RowStatus::converged; }

private:
  OTFLOW_INLINE static BatchValue add_in_quadrature(BatchValue a, BatchValue b) {
    return sqrt(a * a + b * b);
  }
  OTFLOW_INLINE static double get_rounding(int steps) { return epsilon * ::sqrt(8.0 * steps); }
  template <class Real> OTFLOW_INLINE static Real get_probe_length(Real row_unit, Real z_norm) {
    return relative_probe_length * (row_unit + z_norm);
  }
  OTFLOW_INLINE const SafetyFactors &get_safety(const ControlSettings &settings) const {
    return settings.safety[min(moving_count, int(SafetyFactors::max_feature_count))];
  }
  OTFLOW_INLINE ErrorLimits<double> get_limits(const ControlSettings &settings) const {
    return {settings, unit, norm, logdet, get_rounding(step_count)};
  }

  // Returns `error` over its limit. `laplacian_error` adds to that of logdet.
  OTFLOW_INLINE double compute_error_ratio(const ControlSettings &settings,
                                           GlobalError<double> error,
                                           double laplacian_error) const {
    const ErrorLimits<double> limits = get_limits(settings);
    const double ratio = error.position / limits.get_distance();
    if (!settings.has_trace)
      return ratio / max_global_ratio;
    // The slope of log N(z) along the error direction, or along a random one if that is larger.
    const double base_slope = settings.t1 > settings.t0
                                  ? max(norm / ::sqrt(double(max(moving_count, 1))),
                                        ::fabs(this->direction_projection) /
                                            ::sqrt(this->direction_squared_norm + 1e-300)) /
                                        unit
                                  : 0;
    const double nats_ratio = (laplacian_error + 0.75 * error.logdet) / limits.get_nats() +
                              error.position / unit * (base_slope / limits.get_nats(true));
    // The log-density does not return z.
    return max(nats_ratio, settings.add_base_log_prob ? ratio / 15 : ratio) / max_global_ratio;
  }

  OTFLOW_INLINE void record_error_ratio(double ratio) {
    max_error_ratio = ratio == ratio ? max(max_error_ratio, ratio) : 1e300;
  }

  // The local errors of the attempts of a batch, and what follows from them.
  struct StepEstimate {
    BatchValue unit, step, h, end_norm;
    BatchValue local_error, laplacian_error{}, logdet_change{};
    BatchValue stiffness;    // |h lambda|, for the Jacobian's gain between the last two stages
    BatchValue stage_rate{}; // the signed rate of growth between those stages, without a trace
    BatchValue ratio;        // of the error to the allowed error
    BatchValue step_factor;  // of the next attempt's length, before its upper limit

    OTFLOW_INLINE StepEstimate(const Batch &rows, const ControlSettings &settings,
                               const Tableau<T> &tableau) {
      const BatchValue start = rows.load(&RowControl::tick),
                       length = rows.load(&RowControl::end_tick) - start;
      unit = rows.load(&RowControl::unit);
      step = length / double(tick_count);
      h = step * (settings.t1 - settings.t0);
      end_norm = sqrt(rows.load(&RowControl::end_squared_norm));
      local_error = rows.load([&](const RowControl &row) {
        return row.get_safety(settings).position;
      }) * abs(h) * sqrt(rows.load(&RowControl::position_squared_error));
      const BatchValue squared_distance =
          h * h * rows.load(&RowControl::squared_offset) + square(64 * epsilon * (unit + end_norm));
      stiffness = abs(h) * sqrt(rows.load(&RowControl::squared_velocity_change) / squared_distance);
      const ErrorLimits<BatchValue> limits{settings, unit, end_norm, rows.load(&RowControl::logdet),
                                           get_rounding(1)};
      ratio = local_error / limits.get_distance();
      if (settings.has_trace) {
        combine_laplacians(rows, settings, tableau);
        ratio = add_in_quadrature(ratio, laplacian_error / limits.get_nats());
      } else {
        stage_rate = h * rows.load(&RowControl::offset_projection) / squared_distance;
      }
      const BatchValue remaining_steps = (double(tick_count) - start) / length - 0.5;
      ratio *= (1 + min(0.25 * stiffness * remaining_steps, 6.0)) /
               rows.load(&RowControl::tolerance_scale);
      // `max` maps a NaN `ratio`, from a step that overflowed, to its first argument.
      step_factor =
          max(0.2, sqrt(sqrt(max(target_ratio_per_time * step, min_target_ratio) / ratio)));
    }

    // Applies the method's weights and the null rules to the stages' Laplacians.
    OTFLOW_INLINE void combine_laplacians(const Batch &rows, const ControlSettings &settings,
                                          const Tableau<T> &tableau) {
      BatchValue integral{}, rules[null_rule_count]{}, total{};
      OTFLOW_UNROLL for (int j = 0; j < pair_stage_count; ++j) {
        const BatchValue laplacian =
            rows.load([=](const RowControl &row) { return row.laplacians[j]; });
        integral += laplacian * double(tableau.get_weight(j));
        OTFLOW_UNROLL for (int rule = 0; rule < null_rule_count; ++rule) rules[rule] +=
            laplacian * double(tableau.null_rules[rule][j]);
      }
      OTFLOW_UNROLL for (int rule = 0; rule < null_rule_count; ++rule) total +=
          square(rules[rule] * double(tableau.laplacian_rule_weights[rule]));
      laplacian_error = rows.load([&](const RowControl &row) {
        return row.get_safety(settings).laplacian;
      }) * abs(h) * sqrt(total);
      logdet_change = -h * integral;
    }
  };

  // The global errors and the weights of the error direction, for the attempts that are accepted.
  struct PropagatedError {
    GlobalError<BatchValue> truncation, rounding;
    BatchValue direction_weight, change_weight, local_weight;

    OTFLOW_INLINE PropagatedError(const Batch &rows, const ControlSettings &settings,
                                  const StepEstimate &estimate) {
      // The probe measures the growth from the middle of the last step to the middle of this one.
      const BatchValue step_weight =
          rows.load([](const RowControl &row) { return 1 + (row.end_tick == tick_count); });
      const BatchValue interval =
          (rows.load(&RowControl::last_step) + estimate.step * step_weight) / 2 *
          (settings.t1 - settings.t0);
      const BatchValue length = get_probe_length(estimate.unit, rows.load(&RowControl::norm));
      const BatchValue scale =
          rows.load(&RowControl::step_count) > 0 ? interval / length / length : BatchValue{};
      // The Jacobian times `interval`, applied to the unit direction: its projection and its norm.
      const BatchValue exponent = rows.load(&RowControl::probe_projection) * scale,
                       squared_gain = rows.load(&RowControl::probe_squared_norm) * scale * interval;
      // The growth between the last two stages replaces the probe's if it is larger.
      const BatchValue stage_exponent = interval * estimate.stage_rate,
                       max_exponent = stage_exponent > 0 ? max(exponent, stage_exponent) : exponent;
      // A negative exponent is halved, because the contraction may not apply to all of the error.
      const BatchValue log_growth = min(max(max_exponent, max_exponent / 2), 20.0),
                       parallel_growth = 1 + compute_expm1_minus_2x<double>(log_growth / -2),
                       growth =
                           parallel_growth * sqrt(1 + max(squared_gain - exponent * exponent, 0.0));
      const BatchValue laplacian_change = rows.load([](const RowControl &row) {
        return row.laplacians[pair_stage_count] - row.laplacians[0];
      }),
                       logdet_slope = abs(laplacian_change * scale * length);
      const auto advance_error = [=](GlobalError<BatchValue> error, BatchValue addend) {
        return GlobalError<BatchValue>{add_in_quadrature(error.position * growth, addend) + 1e-300,
                                       error.logdet +
                                           logdet_slope * error.position * (1 + growth) / 2};
      };
      const GlobalError<BatchValue> previous = load_error(rows, &RowControl::truncation);
      truncation = advance_error(previous, estimate.local_error);
      rounding = advance_error(load_error(rows, &RowControl::rounding),
                               0.3 * epsilon * (estimate.unit + estimate.end_norm));
      // A power iteration towards the direction that grows fastest. Without damping it would turn
      // to the direction that contracts fastest.
      const BatchValue damping = 1 / (1 + max(estimate.stiffness, sqrt(squared_gain)) / 2),
                       weight = previous.position * parallel_growth / truncation.position *
                                (estimate.unit / length);
      direction_weight = weight * rows.load(&RowControl::probe_scale) * (1 - damping * exponent);
      change_weight = weight * damping * interval;
      local_weight = min(0.2 * abs(estimate.h) * estimate.unit / truncation.position, 1e30);
    }

    OTFLOW_INLINE static GlobalError<BatchValue>
    load_error(const Batch &rows, GlobalError<double> RowControl::*error) {
      return {rows.load([=](const RowControl &row) { return (row.*error).position; }),
              rows.load([=](const RowControl &row) { return (row.*error).logdet; })};
    }
  };

  // Advances the row, whose values are in `lane` of `estimate` and `propagated`, to `end_tick`.
  OTFLOW_INLINE void accept_step(const ControlSettings &settings, const StepEstimate &estimate,
                                 const PropagatedError &propagated, int lane) {
    const auto get_value = [=](const BatchValue &value) { return get_lane(value, lane); };
    truncation = {get_value(propagated.truncation.position),
                  get_value(propagated.truncation.logdet)};
    rounding = {get_value(propagated.rounding.position), get_value(propagated.rounding.logdet)};
    direction_weight = T(get_value(propagated.direction_weight));
    change_weight = T(get_value(propagated.change_weight));
    local_weight = T(get_value(propagated.local_weight));
    logdet += get_value(estimate.logdet_change);
    this->laplacians[0] = this->laplacians[last_stage];
    laplacian_squared_error += square(get_value(estimate.laplacian_error));
    total_stiffness += get_value(estimate.stiffness);
    norm = get_value(estimate.end_norm), last_step = get_value(estimate.step), tick = end_tick;
    if (++step_count >= settings.max_steps && tick < tick_count)
      status = RowStatus::failed;
    else if (step_count % max_panel_steps == 0 || tick == tick_count)
      status = RowStatus::integrating;
  }
};

} // namespace otflow::OTFLOW_TARGET
