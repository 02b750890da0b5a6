// The Runge-Kutta steps of adaptive_path.h, and the measurements that error_control.h needs.
#pragma once

#include "kernels/adaptive_laplacian.h"

namespace otflow::OTFLOW_TARGET {

template <class T> OTFLOW_NOINLINE void evaluate_gradient(const Evaluator<T> &evaluator) {
  evaluator.run_network();
  evaluator.compute_input_gradient();
}

// Returns a function of (slot, c) that gives the point (x, t) at which the attempt starts.
template <class T> OTFLOW_INLINE auto make_start_reader(const AdaptiveRound<T> &round) {
  return [grids = round.tiles.grids, knots = round.tiles.knots,
          time_mask = round.evaluator.weights.time_mask](int slot, int c) {
    const int step = grids[slot].step_count;
    return knots[step](slot, c) + time_mask(0, c) * grids[slot].times[step];
  };
}

// Evaluates the velocity at an offset from the last knot along the error direction. The results
// hold for every attempt from that knot.
template <class T> OTFLOW_NOINLINE void evaluate_probe(const AdaptiveRound<T> &round) {
  const Evaluator<T> &evaluator = round.evaluator;
  const int width = evaluator.weights.sizes.point_width;
  const Tile<T> direction = round.scratch.direction, change = round.scratch.probe_change;
  RowControl<T> *controls = round.scratch.controls;
  const PanelGrid<T> *grids = round.tiles.grids;
  round.for_each_slot([=](int, int slot) { controls[slot].begin_probe(); });
  round.load_context();
  round.for_each_vector(width, [=, point = evaluator.get_point(),
                                get_start = make_start_reader(round)](int r, int slot, int c) {
    point(r, c) = get_start(slot, c) + direction(slot, c) * controls[slot].probe_scale;
  });
  evaluate_gradient(evaluator);
  round.measure_sum(width, &Measurements<T>::probe_squared_norm,
                    [=, gradients = round.tiles.gradients, gradient = evaluator.tiles.gradient,
                     spatial_mask = evaluator.weights.spatial_mask](int r, int slot, int c) {
                      change(slot, c) = gradients[last_stage * grids[slot].step_count](slot, c) -
                                        gradient(r, c) * spatial_mask(0, c);
                      return square(change(slot, c) * controls[slot].unit);
                    });
  round.measure_sum(width, &Measurements<T>::probe_projection, [=](int, int slot, int c) {
    const T unit = controls[slot].unit;
    return change(slot, c) * unit * (direction(slot, c) * (controls[slot].probe_scale * unit));
  });
  if (round.settings.has_trace)
    estimate_laplacian(round, pair_stage_count);
}

// Copies the start of each row's attempt from its panel.
template <class T> OTFLOW_INLINE void load_step(const AdaptiveRound<T> &round) {
  const AdaptiveTiles<T> &scratch = round.scratch;
  const PanelGrid<T> *grids = round.tiles.grids;
  round.for_each_slot([=, step_sizes = scratch.step_sizes](int r, int slot) {
    step_sizes[r] = grids[slot].step_sizes[grids[slot].step_count];
  });
  round.for_each_vector(
      round.evaluator.weights.sizes.point_width,
      [=, start = scratch.step_start, get_start = make_start_reader(round),
       first_stage = scratch.stages[0], gradients = round.tiles.gradients](int r, int slot, int c) {
        start(r, c) = get_start(slot, c);
        first_stage(r, c) = gradients[last_stage * grids[slot].step_count](slot, c);
      });
}

// Sets the evaluator's points to `Stage`, and saves the gradient of the preceding stage. It
// computes the same points as `PanelRound::set_stage_points`, without a lookup for each row.
template <int Stage, class T> OTFLOW_INLINE void advance_to_stage(const AdaptiveRound<T> &round) {
  using V = Vector<T>;
  const Evaluator<T> &evaluator = round.evaluator;
  T coupling[Stage]; // a copy, which the stores to tiles cannot alias
  OTFLOW_UNROLL for (int j = 0; j < Stage; ++j) coupling[j] = round.tableau.coupling[Stage][j];
  evaluator.group.template for_each_vector<T>(
      evaluator.row_count, evaluator.weights.sizes.point_width,
      [coupling, offset = round.tableau.offsets[Stage], point = evaluator.get_point(),
       gradient = evaluator.tiles.gradient, start = round.scratch.step_start,
       stages = round.scratch.stages, step_sizes = round.scratch.step_sizes,
       spatial_mask = evaluator.weights.spatial_mask,
       time_mask = evaluator.weights.time_mask](int r, int c) {
        const V previous = Stage > 1 ? gradient(r, c) * spatial_mask(0, c) : stages[0](r, c);
        V sum = time_mask(0, c) * -offset;
        OTFLOW_UNROLL for (int j = 0; j < Stage; ++j) sum +=
            (j + 1 < Stage ? stages[j](r, c) : previous) * coupling[j];
        point(r, c) = start(r, c) - sum * step_sizes[r];
        stages[Stage - 1](r, c) = previous;
      });
}

// Evaluates the stages from `Stage` on. The evaluator keeps the last one's point and gradient.
template <int Stage, class T> OTFLOW_INLINE void evaluate_stages(const AdaptiveRound<T> &round) {
  advance_to_stage<Stage>(round);
  evaluate_gradient(round.evaluator);
  if (round.settings.has_trace && Stage > 1)
    estimate_laplacian(round, Stage);
  if constexpr (Stage < last_stage)
    evaluate_stages<Stage + 1>(round);
}

// Stores the attempt in the panel, and measures its local error, its stiffness and its end point.
// Leaves the null rule for the error direction in `stages[0]`.
template <class T> OTFLOW_NOINLINE void measure_attempt(const AdaptiveRound<T> &round) {
  using V = Vector<T>;
  const Evaluator<T> &evaluator = round.evaluator;
  const int width = evaluator.weights.sizes.point_width;
  const Tableau<T> &tableau = round.tableau;
  const RowControl<T> *controls = round.scratch.controls;
  const PanelGrid<T> *grids = round.tiles.grids;
  const TileArray<T> stages = round.scratch.stages;
  const Tile<T> spatial_mask = evaluator.weights.spatial_mask;
  // The differences between the last two stages, which overwrite stages that have been read.
  const Tile<T> offset = stages[1], change = stages[2];
  round.measure_sum(
      width, &Measurements<T>::position_squared_error,
      [=, &tableau, gradients = round.tiles.gradients, gradient = evaluator.tiles.gradient,
       has_trace = round.settings.has_trace](int r, int slot, int c) {
        const T unit = controls[slot].unit;
        V values[pair_stage_count], sum{};
        OTFLOW_UNROLL for (int j = 0; j < last_stage; ++j) values[j] = stages[j](r, c);
        values[last_stage] = gradient(r, c) * spatial_mask(0, c);
        // Only the quadrature's nodes need the stages inside a step.
        OTFLOW_UNROLL for (int j = 1; j < pair_stage_count; ++j) {
          if (has_trace || j == last_stage)
            gradients[last_stage * grids[slot].step_count + j](slot, c) = values[j];
        }
        const auto combine_stages = [&](const T *stage_weights) {
          V combination{};
          OTFLOW_UNROLL for (int j = 0; j < pair_stage_count; ++j) combination +=
              values[j] * stage_weights[j];
          return combination;
        };
        OTFLOW_UNROLL for (int rule = 0; rule < null_rule_count; ++rule) {
          const V error = combine_stages(tableau.null_rules[rule]);
          if (rule == direction_rule)
            stages[0](r, c) = error;
          sum += square(error * (tableau.position_rule_weights[rule] * unit));
        }
        offset(r, c) = (combine_stages(tableau.coupling[last_stage]) -
                        combine_stages(tableau.coupling[last_stage - 1])) *
                       unit;
        change(r, c) = (values[last_stage] - values[last_stage - 1]) * unit;
        return sum;
      });
  round.measure_sum(width, &Measurements<T>::squared_offset,
                    [=](int r, int, int c) { return square(offset(r, c)); });
  round.measure_sum(width, &Measurements<T>::squared_velocity_change,
                    [=](int r, int, int c) { return square(change(r, c)); });
  if (!round.settings.has_trace)
    round.measure_sum(width, &Measurements<T>::offset_projection,
                      [=](int r, int, int c) { return offset(r, c) * change(r, c); });
  round.measure_sum(width, &Measurements<T>::end_squared_norm,
                    [=, knots = round.tiles.knots, point = evaluator.get_point(),
                     mask = evaluator.tiles.mask](int r, int slot, int c) {
                      const V end = point(r, c), moving_end = end * mask(r, c);
                      knots[grids[slot].step_count + 1](slot, c) = end * spatial_mask(0, c);
                      return square(moving_end * controls[slot].unit);
                    });
}

// Accepts or rejects each row's attempt, and updates the error direction of the accepted rows.
template <class T> OTFLOW_NOINLINE void end_attempt(const AdaptiveRound<T> &round) {
  RowControl<T> *controls = round.scratch.controls;
  round.for_each_batch([&](const RowBatch<RowControl<T>> &rows) {
    RowControl<T>::end_attempts(rows, round.settings, round.tableau);
  });
  round.reduce_rows(
      round.evaluator.weights.sizes.point_width,
      [=, direction = round.scratch.direction, change = round.scratch.probe_change,
       local_error = round.scratch.stages[0]](int r, int slot, int c) {
        const RowControl<T> &control = controls[slot];
        if (control.is_accepted)
          direction(slot, c) =
              local_error(r, c) * control.local_weight +
              (control.step_count > 1 ? direction(slot, c) * control.direction_weight +
                                            change(slot, c) * control.change_weight
                                      : Vector<T>{});
        return square(direction(slot, c));
      },
      [=, grids = round.tiles.grids](int slot, T sum) {
        controls[slot].direction_squared_norm = sum;
        grids[slot].step_count += controls[slot].is_accepted;
      });
}

// Takes one step of each row that is stepping, or rejects it and shortens the next attempt. The
// round must consist of those rows.
template <class T> OTFLOW_NOINLINE void attempt_step(const AdaptiveRound<T> &round) {
  const ControlSettings &settings = round.settings;
  RowControl<T> *controls = round.scratch.controls;
  PanelGrid<T> *grids = round.tiles.grids;
  round.for_each_slot([&](int, int slot) {
    PanelGrid<T> &grid = grids[slot];
    grid.ticks[grid.step_count + 1] = controls[slot].begin_attempt();
    grid.update_step_times(grid.step_count, settings.t0, settings.t1);
  });
  if (round.select_rows([=](int slot) { return controls[slot].needs_probe(); }))
    evaluate_probe(round);
  if (!round.select_status(RowStatus::stepping))
    return;
  round.load_context();
  load_step(round);
  evaluate_stages<1>(round);
  measure_attempt(round);
  end_attempt(round);
}

} // namespace otflow::OTFLOW_TARGET
