// A panel is up to `max_panel_steps` consecutive steps of one row, over which the squared norms S_i
// are one polynomial in t. This file has what the solve with error control and its adjoint share.
// See "Error control" in docs/kernels.md.
//
// Each row of a tile has its own steps, so the rows are processed in rounds. A `slot` holds a row
// of the batch, and `r` counts the rows that take part in the current round.
#pragma once

#include "kernels/potential.h"
#include "kernels/tableau.h"
#include "kernels/time_grid.h"

namespace otflow::OTFLOW_TARGET {

// The steps and the nodes of one row in one panel.
template <class T> struct PanelGrid {
  int step_count, node_count;
  int ticks[max_panel_steps + 1]; // the knots, from 0 at t0 to `tick_count` at t1
  // Derived from `ticks` by `update_step_times`:
  T times[max_panel_steps], step_sizes[max_panel_steps];

  OTFLOW_INLINE void update_step_times(int step, double t0, double t1) {
    times[step] = T(t0 + (t1 - t0) * ticks[step] / tick_count);
    step_sizes[step] = T((t1 - t0) * (ticks[step + 1] - ticks[step]) / tick_count);
  }
  OTFLOW_INLINE int get_end_tick() const { return ticks[step_count]; }
};

// A point within a step: a stage, or a quadrature node.
template <class T> struct StepPoint {
  int step;
  T fraction; // of the step
};

// Allocates `tile_count` tiles such that a slot's rows in all of them are adjacent. A loop over the
// tiles then reads consecutive cache lines.
template <class T>
OTFLOW_HOST_DEVICE TileArray<T> allocate_interleaved_tiles(Arena &arena, int tile_count,
                                                           int row_count, int column_count) {
  const int width = pad_to_vector<T>(column_count);
  return {arena.allocate_tile<T>(row_count, tile_count * width), width};
}

template <class T> struct PanelTiles {
  int *round_size, *slots;
  bool *is_selected;
  Index *rows; // the row of the batch in each slot
  PanelGrid<T> *grids;
  T *node_reciprocals;    // 1 / (nodes[k] - nodes[i]) for the current node k, or 0 if i = k
  TileArray<T> knots;     // the position at each knot
  TileArray<T> gradients; // grad Phi at each evaluation
  // With a trace. Column e of the first two belongs to evaluation e, as a stage of step e / 7.
  Tile<T> stage_fractions, stage_weights;
  TileArray<T> factors; // [c_1, ..., c_M] at each evaluation

  OTFLOW_HOST_DEVICE PanelTiles(const Sizes<T> &sizes, const LaunchPlan &plan, Arena &arena) {
    const int row_count = plan.rows_per_tile,
              traced_rows = plan.directions_per_pass ? row_count : 0;
    round_size = arena.allocate_array<int>(1);
    slots = arena.allocate_array<int>(row_count);
    is_selected = arena.allocate_array<bool>(row_count);
    rows = arena.allocate_array<Index>(row_count);
    grids = arena.allocate_array<PanelGrid<T>>(row_count);
    node_reciprocals = arena.allocate_array<T>(max_panel_nodes);
    knots = arena.allocate_tiles<T>(max_panel_steps + 1, row_count, sizes.point_width);
    gradients =
        allocate_interleaved_tiles<T>(arena, max_panel_evaluations, row_count, sizes.point_width);
    stage_fractions = arena.allocate_tile<T>(traced_rows, max_panel_evaluations);
    stage_weights = arena.allocate_tile<T>(traced_rows, max_panel_evaluations);
    factors = allocate_interleaved_tiles<T>(arena, max_panel_evaluations, traced_rows,
                                            sizes.get_factor_width());
  }
};

// The operations on the panels of the current round. `Engine` is `Evaluator` or `AdjointEvaluator`.
template <class T, class Engine> struct PanelRound {
  using V = Vector<T>;

  Engine &evaluator;
  const PanelTiles<T> &tiles;
  const Tableau<T> &tableau;
  int slot_count;
  const T *context; // of the whole batch

  OTFLOW_INLINE Index get_row(int slot) const { return tiles.rows[slot]; }
  OTFLOW_INLINE PanelGrid<T> &get_grid(int r) const { return tiles.grids[tiles.slots[r]]; }

  // Starts a round of the slots that satisfy `predicate`. Returns false if there are none.
  template <class Predicate> OTFLOW_INLINE bool select_rows(Predicate predicate) const {
    ThreadGroup &group = evaluator.group;
    for_each_row_once(group, slot_count,
                      [&](int slot) { tiles.is_selected[slot] = predicate(slot); });
    for_each_row_once(group, 1, [&](int) {
      int count = 0;
      for (int slot = 0; slot < slot_count; ++slot) {
        tiles.slots[count] = slot;
        count += tiles.is_selected[slot];
      }
      *tiles.round_size = count;
    });
    evaluator.row_count = *tiles.round_size;
    return evaluator.row_count && !group.is_cancelled();
  }

  OTFLOW_INLINE void load_context() const {
    evaluator.load_context([&, width = evaluator.weights.sizes.context_width](int r, int c) {
      return context[get_row(tiles.slots[r]) * width + c];
    });
  }

  // For a round that needs the mask, but does not evaluate the network.
  OTFLOW_INLINE void load_mask() const {
    const Sizes<T> &sizes = evaluator.weights.sizes;
    if (sizes.is_masked)
      fill_mask(evaluator.group, sizes, evaluator.tiles.mask, evaluator.row_count,
                [&](int r) { return context + get_row(tiles.slots[r]) * sizes.context_width; });
  }

  // Calls body(r, slot) once for each row of the round.
  template <class Body> OTFLOW_INLINE void for_each_slot(Body body) const {
    for_each_row_once(evaluator.group, evaluator.row_count,
                      [&](int r) { body(r, tiles.slots[r]); });
  }

  // Calls body(r, slot, c) for each vector of `column_count` columns of each row of the round.
  template <class Body> OTFLOW_INLINE void for_each_vector(int column_count, Body body) const {
    evaluator.group.template for_each_vector<T>(
        evaluator.row_count, column_count,
        [=, slots = tiles.slots](int r, int c) { body(r, slots[r], c); });
  }

  // Calls store(slot, sum over c of term(r, slot, c)) for each row of the round.
  template <class Term, class Store>
  OTFLOW_INLINE void reduce_rows(int column_count, Term term, Store store) const {
    evaluator.group.template reduce_rows<T>(
        evaluator.row_count, column_count,
        [=, slots = tiles.slots](int r, int c) { return term(r, slots[r], c); },
        [=, slots = tiles.slots](int r, T sum) { store(slots[r], sum); });
  }

  // Sets the evaluator's points to `locate(slot)`, where stage j < `stage_end` has the weight
  // get_weight(fraction, j).
  template <class Locate, class GetWeight>
  OTFLOW_INLINE void set_points(Locate locate, int stage_end, GetWeight get_weight) const {
    for_each_vector(evaluator.weights.sizes.point_width,
                    [=, point = evaluator.get_point(), grids = tiles.grids, knots = tiles.knots,
                     gradients = tiles.gradients, spatial_mask = evaluator.weights.spatial_mask,
                     time_mask = evaluator.weights.time_mask](int r, int slot, int c) {
                      const auto [step, fraction] = locate(slot);
                      const T h = grids[slot].step_sizes[step];
                      V sum{};
                      for (int j = 0; j < stage_end; ++j)
                        sum += gradients[last_stage * step + j](slot, c) * get_weight(fraction, j);
                      point(r, c) = (knots[step](slot, c) - sum * h) * spatial_mask(0, c) +
                                    time_mask(0, c) * (grids[slot].times[step] + fraction * h);
                    });
  }

  // Sets the evaluator's points to `stage` of step get_step(slot).
  template <class GetStep> OTFLOW_INLINE void set_stage_points(GetStep get_step, int stage) const {
    set_points([=, offset = tableau.offsets[stage]](
                   int slot) { return StepPoint<T>{get_step(slot), offset}; },
               stage, [coupling = tableau.coupling[stage]](T, int j) { return coupling[j]; });
  }

  // Evaluates `stage` of step get_step(slot), and stores its gradient and, after the last stage,
  // the next knot.
  template <class GetStep>
  OTFLOW_INLINE void evaluate_stage(GetStep get_step, int stage, ActivationCache<T> cache) const {
    set_stage_points(get_step, stage);
    evaluator.evaluate_network(cache);
    evaluator.compute_input_gradient();
    for_each_vector(evaluator.weights.sizes.point_width,
                    [=, point = evaluator.get_point(), gradient = evaluator.tiles.gradient,
                     knots = tiles.knots, gradients = tiles.gradients,
                     spatial_mask = evaluator.weights.spatial_mask](int r, int slot, int c) {
                      const int step = get_step(slot);
                      gradients[last_stage * step + stage](slot, c) =
                          gradient(r, c) * spatial_mask(0, c);
                      if (stage == last_stage)
                        knots[step + 1](slot, c) = point(r, c) * spatial_mask(0, c);
                    });
  }

  // Returns a function of (r, c) that gives c_layer at the evaluator's points.
  OTFLOW_INLINE auto make_factor_reader(int layer) const {
    return [slopes = evaluator.tiles.slopes[layer], z = evaluator.get_state_gradient(layer),
            h = evaluator.weights.sizes.get_layer_scale(layer)](int r, int c) {
      return compute_curvature<T>(slopes(r, c)) * z(r, c) * h;
    };
  }

  OTFLOW_INLINE StepPoint<T> locate_node(int slot, int node) const {
    const PanelGrid<T> &grid = tiles.grids[slot];
    const T offset = tableau.nodes[node] * T(grid.get_end_tick() - grid.ticks[0]);
    int step = 0;
    while (step + 1 < grid.step_count && T(grid.ticks[step + 1] - grid.ticks[0]) <= offset)
      ++step;
    return {step, (offset - T(grid.ticks[step] - grid.ticks[0])) /
                      T(grid.ticks[step + 1] - grid.ticks[step])};
  }

  // Returns the weight of stage `j` in the point at `fraction` of a step.
  OTFLOW_INLINE T get_interpolation_weight(T fraction, int j) const {
    const HermiteWeights<T> hermite(fraction);
    const T parabola = fraction * (1 - fraction);
    return hermite.position[1] * tableau.get_weight(j) +
           parabola * parabola * tableau.quartic_weights[j] +
           (j == 0            ? hermite.velocity[0]
            : j == last_stage ? hermite.velocity[1]
                              : T(0));
  }

  // Sets the evaluator's points to `node`, computes their slopes, and sets `node_reciprocals`.
  OTFLOW_INLINE void evaluate_node(int node) const {
    set_points([&](int slot) { return locate_node(slot, node); }, pair_stage_count,
               [&](T fraction, int j) { return get_interpolation_weight(fraction, j); });
    evaluator.run_hidden_layers();
    for_each_row_once(evaluator.group, max_panel_nodes, [&](int i) {
      tiles.node_reciprocals[i] = i == node ? 0 : 1 / (tableau.nodes[node] - tableau.nodes[i]);
    });
  }

  // Sets `stage_fractions` to each stage's fraction of the panel, and `stage_weights` to its signed
  // Runge-Kutta weight. Both are zero after the last step.
  OTFLOW_INLINE void set_stage_weights() const {
    evaluator.group.for_each_row(evaluator.row_count, [&](int r, ColumnLoop columns) {
      const PanelGrid<T> &grid = get_grid(r);
      T *fractions = tiles.stage_fractions[tiles.slots[r]],
        *weights = tiles.stage_weights[tiles.slots[r]];
      const T scale = 1 / T(grid.get_end_tick() - grid.ticks[0]);
      columns.for_each(max_panel_steps, [&](int step) {
        const bool is_used = step < grid.step_count;
        const T start = is_used ? T(grid.ticks[step] - grid.ticks[0]) * scale : 0,
                length = is_used ? T(grid.ticks[step + 1] - grid.ticks[step]) * scale : 0,
                h = is_used ? grid.step_sizes[step] : 0;
        OTFLOW_UNROLL for (int j = 0; j < last_stage; ++j) {
          fractions[last_stage * step + j] = start + length * tableau.offsets[j];
          weights[last_stage * step + j] = h * tableau.get_weight(j);
        }
      });
    });
  }

  // Sets moments[i], for i < `Count`, to the sum of weights[i] times `factors` over the stages. All
  // are indexed by slot. Stage 1 has no weight.
  template <int Count>
  OTFLOW_INLINE void compute_moments(TileArray<T> moments, TileArray<T> weights) const {
    for_each_vector(evaluator.weights.sizes.get_factor_width(),
                    [=, grids = tiles.grids, factors = tiles.factors](int, int slot, int c) {
                      V sums[Count]{};
                      for (int e = 0; e < last_stage * grids[slot].step_count; e += last_stage) {
                        OTFLOW_UNROLL for (int i = 0; i < Count; ++i) {
                          V step_sum = factors[e](slot, c) * weights[i][slot][e];
                          OTFLOW_UNROLL for (int j = 2; j < last_stage; ++j) step_sum +=
                              factors[e + j](slot, c) * weights[i][slot][e + j];
                          sums[i] += step_sum;
                        }
                      }
                      OTFLOW_UNROLL for (int i = 0; i < Count; ++i) moments[i](slot, c) = sums[i];
                    });
  }
};

// Returns the entry of `row` and `panel` in a schedule; api.h describes it.
template <class U>
OTFLOW_INLINE U *get_schedule_entry(U *schedule, int panel_capacity, int feature_count, Index row,
                                    int panel) {
  return schedule + (row * panel_capacity + panel) * (schedule_position_offset + feature_count);
}

} // namespace otflow::OTFLOW_TARGET
