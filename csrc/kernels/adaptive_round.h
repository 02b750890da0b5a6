// The state of the solve with error control, which adaptive_path.h and its phases share.
#pragma once

#include "kernels/error_control.h"
#include "kernels/panel.h"

namespace otflow::OTFLOW_TARGET {

// One pass over a panel's factors computes the moments of this many terms of the quadrature.
constexpr int moment_group_size = 4;

template <class T> struct AdaptiveTiles {
  RowControl<T> *controls;
  JacobianTiles<T> jacobian;
  NetworkTiles<T> network;
  Tile<T> direction, probe_change; // the direction of the global error; the velocity's change
  // The current attempt, indexed by `r`: its start (x, t), and grad Phi at all stages but the last.
  Tile<T> step_start;
  TileArray<T> stages;
  T *step_sizes;
  TileArray<T> moments, moment_weights; // a group of moments, and each one's weights of the stages
  TileArray<T> differences; // the divided differences of S, which start with S at node 0
  PanelTiles<T> panel;

  OTFLOW_HOST_DEVICE AdaptiveTiles(const PackedWeights<T> &weights, const LaunchPlan &plan,
                                   Arena &arena)
      : controls(arena.allocate_array<RowControl<T>>(plan.rows_per_tile)),
        jacobian(weights.sizes, plan, false, arena), network(weights, plan.rows_per_tile, 0, arena),
        direction(allocate_points(weights, plan, arena)),
        probe_change(allocate_points(weights, plan, arena)),
        step_start(allocate_points(weights, plan, arena)),
        stages(arena.allocate_tiles<T>(last_stage, plan.rows_per_tile, weights.sizes.point_width)),
        step_sizes(arena.allocate_array<T>(plan.rows_per_tile)),
        moments(allocate_factors(moment_group_size, weights, plan, arena)),
        moment_weights(allocate_interleaved_tiles<T>(
            arena, moment_group_size, plan.directions_per_pass ? plan.rows_per_tile : 0,
            max_panel_evaluations)),
        differences(allocate_factors(max_panel_nodes, weights, plan, arena)),
        panel(weights.sizes, plan, arena) {}

private:
  OTFLOW_HOST_DEVICE static Tile<T> allocate_points(const PackedWeights<T> &weights,
                                                    const LaunchPlan &plan, Arena &arena) {
    return arena.allocate_tile<T>(plan.rows_per_tile, weights.sizes.point_width);
  }

  OTFLOW_HOST_DEVICE static TileArray<T> allocate_factors(int tile_count,
                                                          const PackedWeights<T> &weights,
                                                          const LaunchPlan &plan, Arena &arena) {
    return allocate_interleaved_tiles<T>(arena, tile_count,
                                         plan.directions_per_pass ? plan.rows_per_tile : 0,
                                         weights.sizes.get_factor_width());
  }
};

template <class T> struct AdaptiveRound : PanelRound<T, Evaluator<T>> {
  const AdaptiveTiles<T> &scratch;
  const ControlSettings &settings;

  // Starts a round of the rows that have `status`. Returns false if there are none.
  OTFLOW_INLINE bool select_status(RowStatus status) const {
    return this->select_rows(
        [=, controls = scratch.controls](int slot) { return controls[slot].status == status; });
  }

  // Sets the member `field` of each row's measurements to the sum of term(r, slot, c).
  template <class Term>
  OTFLOW_INLINE void measure_sum(int column_count, T Measurements<T>::*field, Term term) const {
    this->reduce_rows(column_count, term, [=, controls = scratch.controls](int slot, T sum) {
      controls[slot].*field = sum;
    });
  }

  // Calls body(batch) for each `RowBatch` of the round's controls.
  template <class Body> OTFLOW_INLINE void for_each_batch(Body body) const {
    const int row_count = this->evaluator.row_count, batch_size = rows_per_batch;
    for_each_row_once(this->evaluator.group, ceil_div(row_count, batch_size), [&](int batch) {
      const int first = batch * batch_size;
      body(RowBatch<RowControl<T>>(scratch.controls, this->tiles.slots + first,
                                   min(batch_size, row_count - first)));
    });
  }
};

} // namespace otflow::OTFLOW_TARGET
