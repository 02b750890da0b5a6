// The tiled job that integrates rows with error control. See "Error control" in docs/kernels.md.
#pragma once

#include "kernels/adaptive_step.h"

namespace otflow::OTFLOW_TARGET {

template <class T> struct AdaptivePathJob {
  using V = Vector<T>;
  using Round = AdaptiveRound<T>;
  static constexpr bool accumulates_gradient = false;

  PackedWeights<T> weights;
  LaunchPlan plan;
  AdaptiveArgs<T> args;
  bool is_repeat = false; // solve only the rows whose `steps` are `split_row_code`
  ControlSettings settings{args.scheme, weights.sizes};
  Tableau<T> tableau{};

  struct Scratch : AdaptiveTiles<T> {
    OTFLOW_HOST_DEVICE Scratch(const AdaptivePathJob &job, int, Arena &arena)
        : AdaptiveTiles<T>(job.weights, job.plan, arena) {}
  };

  // Rows need different numbers of steps and passes. So that the GEMMs stay large, a finished row's
  // slot takes the next row, and the steps are suspended when half of the rows have left them.
  OTFLOW_DEVICE void run(ThreadGroup &group, const Scratch &scratch) const {
    Evaluator<T> evaluator{group, weights, scratch.network, 0};
    const Round round{
        {evaluator, scratch.panel, tableau, plan.rows_per_tile, args.context}, scratch, settings};
    RowControl<T> *controls = scratch.controls;
    for_each_row_once(group, round.slot_count,
                      [=](int slot) { controls[slot].status = RowStatus::vacant; });
    zero_tile(group, scratch.panel.knots[0], round.slot_count, weights.sizes.point_width);
    for (RowRange pending{}; fill_slots(round, pending);) {
      if (round.select_status(RowStatus::starting))
        begin_panel(round, scratch);
      for (int min_row_count = 0;
           round.select_status(RowStatus::stepping) && evaluator.row_count > min_row_count;) {
        min_row_count = max(min_row_count, evaluator.row_count / 2);
        attempt_step(round);
      }
      if (round.select_status(RowStatus::integrating)) {
        check_global_error(round, scratch);
        if (args.scheme.has_trace)
          integrate_laplacian(round);
        if (round.select_status(RowStatus::integrating))
          end_panel(round, scratch);
      }
      if (round.select_rows([=](int slot) { return controls[slot].is_finished(); }))
        store_outputs(round, scratch);
    }
  }

private:
  // The phases are not inlined, because nvcc's time grows steeply with the size of a function.

  // Moves rows from `pending`, and then from further tiles, to the vacant slots. Returns false if
  // every slot is still vacant.
  OTFLOW_NOINLINE bool fill_slots(const Round &round, RowRange &pending) const {
    int &row_count = round.evaluator.row_count;
    while (round.select_status(RowStatus::vacant) &&
           (pending.row_count > 0 || round.evaluator.group.claim_tile(pending))) {
      row_count = min(row_count, pending.row_count);
      round.for_each_slot([&](int r, int slot) {
        round.tiles.rows[slot] = pending.first_row + r;
        initialize_control(round.scratch.controls[slot], pending.first_row + r);
      });
      pending = {pending.first_row + row_count, pending.row_count - row_count};
    }
    return row_count < round.slot_count && !round.evaluator.group.is_cancelled();
  }

  OTFLOW_INLINE void initialize_control(RowControl<T> &control, Index row) const {
    const int d = weights.sizes.feature_count, context_width = weights.sizes.context_width;
    if (has_tensor_cores && is_repeat && args.steps[row] != split_row_code)
      return;
    T magnitude = 1;
    for (int c = 0; c < d; ++c)
      if (weights.sizes.is_moving(args.context, row, c))
        magnitude = max(magnitude, max(args.x[row * d + c], -args.x[row * d + c]));
    control.begin_row(magnitude, weights.sizes.count_moving(args.context, row));
    if (!are_all_finite(args.x + row * d, d) ||
        !are_all_finite(offset_pointer(args.context, row * context_width), context_width))
      control.status = RowStatus::invalid;
  }

  // Sets the first knot, and evaluates the gradient and the Laplacian there.
  OTFLOW_NOINLINE void begin_panel(const Round &round, const Scratch &scratch) const {
    const Evaluator<T> &evaluator = round.evaluator;
    const PanelTiles<T> &panel = scratch.panel;
    const int d = weights.sizes.feature_count;
    evaluator.group.for_each_row(evaluator.row_count, [&](int r, ColumnLoop columns) {
      const int slot = panel.slots[r];
      const T *start = scratch.controls[slot].tick ? panel.knots[panel.grids[slot].step_count][slot]
                                                   : args.x + round.get_row(slot) * d;
      columns.for_each(d, [=, knot = panel.knots[0][slot]](int c) { knot[c] = start[c]; });
    });
    round.for_each_vector(d + 1, [&](int, int slot, int c) {
      if (!scratch.controls[slot].tick)
        scratch.direction(slot, c) = V{};
    });
    round.for_each_slot([&](int, int slot) {
      PanelGrid<T> &grid = panel.grids[slot];
      grid.step_count = grid.node_count = 0;
      grid.ticks[0] = grid.ticks[1] = scratch.controls[slot].tick;
      grid.update_step_times(0, args.scheme.t0, args.scheme.t1);
      scratch.controls[slot].status = RowStatus::stepping;
    });
    round.load_context();
    round.evaluate_stage([](int) { return 0; }, 0, {});
    if (!args.scheme.has_trace)
      return;
    evaluator.propagate_jacobian(scratch.jacobian, {});
    update_differences(round, 0);
    estimate_laplacian(round, 0);
  }

  // Checks each row's estimated global error at the end of its panel. At t1 it also writes z.
  OTFLOW_NOINLINE void check_global_error(const Round &round, const Scratch &scratch) const {
    const int d = weights.sizes.feature_count;
    const PanelTiles<T> &panel = scratch.panel;
    round.measure_sum(d, &Measurements<T>::direction_projection, [&](int, int slot, int c) {
      return panel.knots[panel.grids[slot].step_count](slot, c) * scratch.controls[slot].unit *
             scratch.direction(slot, c);
    });
    round.for_each_slot([&](int, int slot) {
      RowControl<T> &control = scratch.controls[slot];
      const T *end = panel.knots[panel.grids[slot].step_count][slot];
      T *z = args.z + round.get_row(slot) * d;
      double squared_change = 0;
      for (int c = 0; control.tick == tick_count && c < d; ++c) {
        const double change = control.pass_count ? (double(end[c]) - z[c]) * control.unit : 0;
        squared_change += change * change;
        z[c] = end[c];
      }
      control.check_global_error(settings, ::sqrt(squared_change));
    });
  }

  // Records the panel in the schedule, and continues, repeats or ends each row's pass.
  OTFLOW_NOINLINE void end_panel(const Round &round, const Scratch &scratch) const {
    const int d = weights.sizes.feature_count;
    round.for_each_slot([&](int, int slot) {
      RowControl<T> &control = scratch.controls[slot];
      const PanelGrid<T> &grid = scratch.panel.grids[slot];
      if (control.panel_count < args.panel_capacity) {
        T *entry = get_schedule_entry(args.schedule, args.panel_capacity, d, round.get_row(slot),
                                      control.panel_count);
        entry[0] = T(grid.node_count);
        for (int knot = 0; knot <= max_panel_steps; ++knot)
          entry[schedule_ticks_offset + knot] = T(grid.ticks[min(knot, grid.step_count)]);
        for (int c = 0; c < d; ++c)
          entry[schedule_position_offset + c] = scratch.panel.knots[0][slot][c];
      }
      control.end_panel();
    });
  }

  // Writes the results of the round's rows, and vacates their slots.
  OTFLOW_NOINLINE void store_outputs(const Round &round, const Scratch &scratch) const {
    const int d = weights.sizes.feature_count;
    const AdaptiveScheme &scheme = args.scheme;
    const T quadratic_trace = compute_quadratic_trace(weights);
    round.load_mask();
    const Index entry_size = schedule_position_offset + d;
    round.evaluator.group.for_each_row(round.evaluator.row_count, [&](int r, ColumnLoop columns) {
      const int slot = scratch.panel.slots[r];
      const RowControl<T> &control = scratch.controls[slot];
      const Index row = round.get_row(slot);
      const bool is_converged = control.status == RowStatus::converged;
      const T nan = T(__builtin_nanf(""));
      columns.for_each(is_converged ? 0 : d, [&](int c) { args.z[row * d + c] = nan; });
      for (int panel = is_converged ? control.panel_count : 0; panel < args.panel_capacity; ++panel)
        columns.for_each(int(entry_size), [&](int c) {
          get_schedule_entry(args.schedule, args.panel_capacity, d, row, panel)[c] = 0;
        });
      columns.for_each(1, [&](int) {
        const double norm = control.norm / control.unit,
                     base_term = scheme.add_base_log_prob
                                     ? (norm * norm + control.moving_count * log_two_pi) / 2
                                     : 0,
                     quadratic_term = round.evaluator.get_quadratic_trace(r, quadratic_trace) *
                                      (scheme.t1 - scheme.t0);
        if (scheme.has_trace)
          args.logdet[row] = is_converged ? T(control.logdet - quadratic_term - base_term) : nan;
        args.steps[row] = is_converged                                      ? T(control.step_count)
                          : control.status == RowStatus::failed             ? failed_row_code
                          : control.status == RowStatus::imprecise          ? imprecise_row_code
                          : control.status == RowStatus::needs_split_traces ? split_row_code
                                                                            : 0;
      });
    });
    round.for_each_slot([&](int, int slot) { scratch.controls[slot].status = RowStatus::vacant; });
  }
};

} // namespace otflow::OTFLOW_TARGET
