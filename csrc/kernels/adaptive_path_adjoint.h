// The adjoint of adaptive_path.h. It visits the panels of the schedule in reverse, and repeats each
// one's steps before it backpropagates through them. See "Error control" in docs/kernels.md.
#pragma once

#include "kernels/panel.h"
#include "kernels/potential_adjoint.h"

namespace otflow::OTFLOW_TARGET {

template <class T> struct AdaptivePathAdjointJob {
  using V = Vector<T>;
  using Round = PanelRound<T, AdjointEvaluator<T>>;
  static constexpr bool accumulates_gradient = true;

  PackedWeights<T> weights;
  LaunchPlan plan;
  GradientBuffer<T> gradients;
  AdaptiveAdjointArgs<T> args;
  bool has_cache; // whether a panel's activations are kept between its two sweeps
  Tableau<T> tableau{};

  struct Scratch : AdjointScratch<T> {
    T *logdet_bar;
    Tile<T> moments; // the cotangent of S at the current node
    TileArray<T> knot_bars, gradient_bars;
    TileArray<T> node_weights; // for each node: its Lagrange polynomial at each stage
    TileArray<T> node_norms;   // S at each node
    PanelTiles<T> panel;
    ActivationCache<T> cache;

    OTFLOW_HOST_DEVICE Scratch(const AdaptivePathAdjointJob &job, int worker, Arena &arena)
        : AdjointScratch<T>(job.weights, job.plan, job.gradients.get_worker_data(worker), arena),
          panel(job.weights.sizes, job.plan, arena) {
      const Sizes<T> &sizes = job.weights.sizes;
      const int row_count = job.plan.rows_per_tile, traced_rows = job.has_trace() ? row_count : 0;
      logdet_bar = arena.allocate_array<T>(row_count);
      moments = arena.allocate_tile<T>(traced_rows, sizes.get_factor_width());
      knot_bars = arena.allocate_tiles<T>(max_panel_steps + 1, row_count, sizes.point_width);
      gradient_bars =
          allocate_interleaved_tiles<T>(arena, max_panel_evaluations, row_count, sizes.point_width);
      node_weights = allocate_interleaved_tiles<T>(arena, max_panel_nodes + 1, traced_rows,
                                                   max_panel_evaluations);
      node_norms = allocate_interleaved_tiles<T>(arena, max_panel_nodes, traced_rows,
                                                 sizes.get_factor_width());
      const Index entry_size = sizes.cache_trace_offset; // the entries have no trace
      if (job.has_cache)
        cache = {.data = arena.allocate_array<T>(max_panel_evaluations * row_count * entry_size),
                 .row_stride = entry_size,
                 .evaluation_stride = row_count * entry_size};
    }
  };

  OTFLOW_HOST_DEVICE bool has_trace() const { return plan.directions_per_pass > 0; }

  OTFLOW_DEVICE void run(ThreadGroup &group, const Scratch &scratch) const {
    AdjointEvaluator<T> evaluator{{group, weights, scratch.network, 0}, scratch.bars};
    const PanelGrid<T> *grids = scratch.panel.grids;
    for (RowRange range; group.claim_tile(range);) {
      const Round round{evaluator, scratch.panel, tableau, range.row_count, args.context};
      // Step -1 stands for the evaluation at the first knot.
      const auto select_step = [&](int step) {
        return round.select_rows([=](int slot) { return grids[slot].step_count > max(step, 0); });
      };
      load_cotangents(round, scratch, range.first_row);
      for (int panel = count_panels(scratch, range) - 1; panel >= 0; --panel) {
        load_panel(round, scratch, panel);
        int step_count = -1;
        for (; select_step(step_count); ++step_count)
          repeat_step(round, scratch, step_count);
        if (!select_step(0))
          continue;
        initialize_cotangents(round, scratch);
        for (int node = 0; has_trace() && round.select_rows([=](int slot) {
               return grids[slot].node_count > node;
             });
             ++node)
          backpropagate_node(round, scratch, node);
        for (int step = step_count - 1; step >= -1 && select_step(step); --step)
          backpropagate_step(round, scratch, step);
      }
      store_tile(group, args.x_gradient + range.first_row * weights.sizes.feature_count,
                 weights.sizes.feature_count, scratch.knot_bars[0], range.row_count,
                 weights.sizes.feature_count);
    }
    evaluator.flush_queue();
  }

private:
  // Returns the panel count of the tile's longest active row. The capacity may be far larger.
  OTFLOW_INLINE int count_panels(const Scratch &scratch, RowRange range) const {
    int step_count = 0;
    for (int slot = 0; slot < range.row_count; ++slot)
      if (scratch.is_active[slot])
        step_count = max(step_count, int(args.steps[range.first_row + slot]));
    return ceil_div(step_count, int(max_panel_steps));
  }

  // The phases are not inlined, because nvcc's time grows steeply with the size of a function.

  // Between panels, `knot_bars[0]` is the cotangent of the end of the preceding panel.
  OTFLOW_NOINLINE void load_cotangents(const Round &round, const Scratch &scratch,
                                       Index first_row) const {
    ThreadGroup &group = round.evaluator.group;
    const int d = weights.sizes.feature_count, context_width = weights.sizes.context_width;
    for_each_row_once(group, round.slot_count, [&](int slot) {
      const Index row = scratch.panel.rows[slot] = first_row + slot;
      const T steps = args.steps[row];
      scratch.is_active[slot] =
          steps > 0 && steps <= T(args.panel_capacity) * max_panel_steps &&
          (has_nonzero(args.z_cotangent, row, d) || has_nonzero(args.logdet_cotangent, row, 1));
      scratch.logdet_bar[slot] = args.logdet_cotangent ? args.logdet_cotangent[row] : 0;
      for (int c = 0; c < context_width; ++c)
        args.context_gradient[row * context_width + c] = 0;
    });
    fill_tile(group, scratch.knot_bars[0], round.slot_count, d + 1, [&](int slot, int c) {
      return c < d && args.z_cotangent && scratch.is_active[slot]
                 ? args.z_cotangent[round.get_row(slot) * d + c]
                 : T(0);
    });
  }

  // Reads each slot's entry of the schedule. A slot that has no such panel gets no steps.
  OTFLOW_NOINLINE void load_panel(const Round &round, const Scratch &scratch, int panel) const {
    const int d = weights.sizes.feature_count;
    for_each_row_once(round.evaluator.group, round.slot_count, [&](int slot) {
      const T *entry =
          get_schedule_entry(args.schedule, args.panel_capacity, d, round.get_row(slot), panel);
      // The schedule is the caller's tensor, so no value in it may cause an invalid index.
      const auto read_integer = [=](int index, int limit) {
        return entry[index] > 0 && entry[index] <= T(limit) ? int(entry[index]) : 0;
      };
      PanelGrid<T> &grid = scratch.panel.grids[slot];
      grid.step_count = 0;
      grid.ticks[0] = read_integer(schedule_ticks_offset, tick_count);
      for (int step = 0; scratch.is_active[slot] && step < max_panel_steps; ++step) {
        grid.ticks[step + 1] = read_integer(schedule_ticks_offset + step + 1, tick_count);
        if (grid.ticks[step + 1] <= grid.ticks[step])
          break;
        grid.update_step_times(grid.step_count++, args.scheme.t0, args.scheme.t1);
      }
      grid.node_count = grid.step_count ? read_integer(0, max_panel_nodes) : 0;
      for (int c = 0; grid.step_count && c < pad_to_vector<T>(d + 1); ++c)
        scratch.panel.knots[0][slot][c] = c < d ? entry[schedule_position_offset + c] : 0;
    });
  }

  OTFLOW_NOINLINE void repeat_step(const Round &round, const Scratch &scratch, int step) const {
    const int first_stage = step < 0 ? 0 : 1, end_stage = step < 0 ? 1 : pair_stage_count;
    step = max(step, 0);
    round.load_context();
    for (int stage = first_stage; stage < end_stage; ++stage) {
      const int evaluation = last_stage * step + stage;
      round.evaluator.flush_queue_if_full();
      round.evaluate_stage([=](int) { return step; }, stage, scratch.cache.slice(0, evaluation));
      for (int layer = 1; has_trace() && stage != 1 && layer < weights.sizes.layer_count; ++layer)
        round.for_each_vector(weights.sizes.hidden_width,
                              [get_factor = round.make_factor_reader(layer),
                               factors = scratch.panel.factors[evaluation].slice(
                                   0, weights.sizes.get_factor_offset(layer))](
                                  int r, int slot, int c) { factors(slot, c) = get_factor(r, c); });
    }
  }

  // Moves the cotangent of the panel's end to its last knot, and zeroes the others.
  OTFLOW_NOINLINE void initialize_cotangents(const Round &round, const Scratch &scratch) const {
    round.load_mask();
    round.for_each_vector(weights.sizes.point_width, [&](int r, int slot, int c) {
      const PanelGrid<T> &grid = scratch.panel.grids[slot];
      V end_bar = scratch.knot_bars[0](slot, c);
      if (args.scheme.add_base_log_prob && grid.get_end_tick() == tick_count)
        end_bar += scratch.panel.knots[grid.step_count](slot, c) * scratch.network.mask(r, c) *
                   -scratch.logdet_bar[slot];
      for (int knot = 0; knot <= grid.step_count; ++knot)
        scratch.knot_bars[knot](slot, c) = knot == grid.step_count ? end_bar : V{};
      for (int evaluation = 0; evaluation <= last_stage * grid.step_count; ++evaluation)
        scratch.gradient_bars[evaluation](slot, c) = V{};
    });
    if (has_trace())
      round.set_stage_weights();
  }

  // The adjoint of `PanelRound::set_points`.
  template <class Locate, class GetWeight>
  OTFLOW_INLINE void scatter_point_bars(const Round &round, const Scratch &scratch, Locate locate,
                                        int stage_end, GetWeight get_weight) const {
    round.for_each_vector(
        weights.sizes.point_width,
        [=, point_bar = scratch.bars.point_bar, spatial_mask = weights.spatial_mask,
         knot_bars = scratch.knot_bars, gradient_bars = scratch.gradient_bars,
         grids = scratch.panel.grids](int r, int slot, int c) {
          const auto [step, fraction] = locate(slot);
          const V bar = point_bar(r, c) * spatial_mask(0, c),
                  scaled_bar = bar * -grids[slot].step_sizes[step];
          knot_bars[step](slot, c) += bar;
          for (int j = 0; j < stage_end; ++j)
            gradient_bars[last_stage * step + j](slot, c) += scaled_bar * get_weight(fraction, j);
        });
  }

  OTFLOW_INLINE void begin_round(const Round &round) const {
    round.evaluator.begin_tile(round.evaluator.row_count);
    round.load_context();
  }

  OTFLOW_INLINE void end_round(const Round &round, const Scratch &scratch) const {
    const int width = weights.sizes.context_width;
    if (!width)
      return;
    round.evaluator.end_tile();
    round.evaluator.group.for_each_row(round.evaluator.row_count, [&](int r, ColumnLoop columns) {
      T *gradient = args.context_gradient + round.get_row(scratch.panel.slots[r]) * width;
      columns.for_each(width, [&](int c) { gradient[c] += scratch.bars.context_bar[r][c]; });
    });
  }

  // Computes S at `node`, and backpropagates its cotangent, which is the integral of the factors
  // times the node's Lagrange polynomial.
  OTFLOW_NOINLINE void backpropagate_node(const Round &round, const Scratch &scratch,
                                          int node) const {
    AdjointEvaluator<T> &evaluator = round.evaluator;
    const PanelTiles<T> &panel = scratch.panel;
    const Tile<T> moment_weights = scratch.node_weights[max_panel_nodes];
    begin_round(round);
    evaluator.flush_queue_if_full();
    round.evaluate_node(node);
    round.for_each_vector(max_panel_evaluations - 1, [&](int, int slot, int c) {
      if (c >= last_stage * panel.grids[slot].step_count)
        return;
      V product = V{} + T(1);
      for (int i = 0; i < panel.grids[slot].node_count; ++i)
        if (i != node)
          product = product * ((panel.stage_fractions(slot, c) - tableau.nodes[i]) *
                               panel.node_reciprocals[i]);
      scratch.node_weights[node](slot, c) = product;
      moment_weights(slot, c) = product * panel.stage_weights(slot, c) * -scratch.logdet_bar[slot];
    });
    round.template compute_moments<1>({scratch.moments}, {moment_weights});
    evaluator.backpropagate_jacobian(scratch.jacobian, {}, [&](int layer) {
      return [moments = scratch.moments.slice(0, weights.sizes.get_factor_offset(layer)),
              slots = panel.slots](int r, int c) { return moments(slots[r], c) * T(2); };
    });
    evaluator.backpropagate_slopes();
    for (int layer = 1; layer < weights.sizes.layer_count; ++layer)
      round.for_each_vector(
          weights.sizes.hidden_width,
          [source = scratch.jacobian.squared_norms[layer - 1],
           destination = scratch.node_norms[node].slice(0, weights.sizes.get_factor_offset(layer))](
              int r, int slot, int c) { destination(slot, c) = source(r, c); });
    scatter_point_bars(
        round, scratch, [&](int slot) { return round.locate_node(slot, node); }, pair_stage_count,
        [&](T fraction, int j) { return round.get_interpolation_weight(fraction, j); });
    end_round(round, scratch);
  }

  // Sets `laplacian_bar`, and S to its interpolant, at `evaluation`.
  OTFLOW_NOINLINE void set_trace_cotangents(const Round &round, const Scratch &scratch,
                                            int evaluation) const {
    const PanelGrid<T> *grids = scratch.panel.grids;
    round.for_each_slot([&](int r, int slot) {
      scratch.bars.laplacian_bar[r] =
          evaluation < last_stage * grids[slot].step_count
              ? -scratch.logdet_bar[slot] * scratch.panel.stage_weights[slot][evaluation]
              : 0;
    });
    for (int layer = 1; layer < weights.sizes.layer_count; ++layer)
      round.for_each_vector(
          weights.sizes.hidden_width,
          [=, offset = weights.sizes.get_factor_offset(layer), node_norms = scratch.node_norms,
           node_weights = scratch.node_weights,
           squared_norms = scratch.jacobian.squared_norms[layer - 1]](int r, int slot, int c) {
            const int node_count =
                evaluation < last_stage * grids[slot].step_count ? grids[slot].node_count : 0;
            V sum{};
            for (int node = 0; node < node_count; ++node)
              sum += node_norms[node](slot, offset + c) * node_weights[node][slot][evaluation];
            squared_norms(r, c) = sum;
          });
  }

  OTFLOW_NOINLINE void backpropagate_step(const Round &round, const Scratch &scratch,
                                          int step) const {
    AdjointEvaluator<T> &evaluator = round.evaluator;
    const int first_stage = step < 0 ? 0 : 1, end_stage = step < 0 ? 1 : pair_stage_count;
    step = max(step, 0);
    begin_round(round);
    for (int stage = end_stage - 1; stage >= first_stage; --stage) {
      const int evaluation = last_stage * step + stage;
      const bool is_traced = has_trace() && stage != 1;
      evaluator.flush_queue_if_full();
      round.set_stage_points([=](int) { return step; }, stage);
      const ActivationCache<T> cache = scratch.cache.slice(0, evaluation);
      evaluator.evaluate_network(ActivationCache<const T>{cache.data, cache.row_stride});
      round.for_each_vector(weights.sizes.point_width,
                            [destination = evaluator.get_gradient_bar(),
                             source = scratch.gradient_bars[evaluation]](int r, int slot, int c) {
                              destination(r, c) = source(slot, c);
                            });
      if (is_traced) {
        set_trace_cotangents(round, scratch, evaluation);
        evaluator.backpropagate_constant_terms();
      }
      evaluator.backpropagate_layers(scratch.jacobian, is_traced, false);
      // The point of the last stage is also the next knot.
      if (stage == last_stage)
        round.for_each_vector(weights.sizes.point_width,
                              [point_bar = scratch.bars.point_bar,
                               knot_bar = scratch.knot_bars[step + 1]](int r, int slot, int c) {
                                point_bar(r, c) += knot_bar(slot, c);
                              });
      scatter_point_bars(
          round, scratch, [=](int) { return StepPoint<T>{step, 0}; }, stage,
          [coupling = tableau.coupling[stage]](T, int j) { return coupling[j]; });
    }
    end_round(round, scratch);
  }
};

} // namespace otflow::OTFLOW_TARGET
