// The tiled job that integrates rows from t0 to t1 with RK4.
#pragma once

#include "kernels/potential.h"
#include "kernels/time_grid.h"

namespace otflow::OTFLOW_TARGET {

// Calls store(r, |grad_x Phi|^2 / 2, d Phi / dt) once for each row.
template <class T, class Store>
OTFLOW_INLINE void compute_cost_terms(const Evaluator<T> &evaluator, Store store) {
  const Tile<T> gradient = evaluator.tiles.gradient, spatial_mask = evaluator.weights.spatial_mask;
  const int d = evaluator.weights.sizes.feature_count;
  evaluator.group.template reduce_rows<T>(
      evaluator.row_count, d,
      [=](int r, int c) { return gradient(r, c) * spatial_mask(0, c) * gradient(r, c); },
      [=](int r, T squared_norm) { store(r, squared_norm / 2, gradient[r][d]); });
}

// Without `MayTrace` it cannot evaluate Laplacians at the stages, and needs fewer registers.
template <class T, bool MayTrace> struct PathJob {
  using V = Vector<T>;
  static constexpr bool accumulates_gradient = false;

  PackedWeights<T> weights;
  LaunchPlan plan;
  TimeGrid<T> times;
  SolveArgs<T> args;
  ActivationCache<T> cache;

  struct Scratch {
    T *logdet, *transport, *hjb;
    Tile<T> position;           // at the start of the current step
    Tile<T> kahan_compensation; // the rounding error of `position`
    Tile<T> gradient_sum;       // the weighted sum over the current step's stages so far
    Tile<T> previous_position, previous_gradient; // at the previous knot
    JacobianTiles<T> jacobian;
    NetworkTiles<T> network;

    OTFLOW_HOST_DEVICE Scratch(const PathJob &job, int, Arena &arena)
        : logdet(arena.allocate_array<T>(job.plan.rows_per_tile)),
          transport(arena.allocate_array<T>(job.plan.rows_per_tile)),
          hjb(arena.allocate_array<T>(job.plan.rows_per_tile)),
          position(job.allocate_points(arena)), kahan_compensation(job.allocate_points(arena)),
          gradient_sum(job.allocate_points(arena)), previous_position(job.allocate_points(arena)),
          previous_gradient(job.allocate_points(arena)),
          jacobian(job.weights.sizes, job.plan, false, arena),
          network(job.weights, job.plan.rows_per_tile, job.cache.data ? job.plan.rows_per_tile : 0,
                  arena) {}
  };

  OTFLOW_HOST_DEVICE Tile<T> allocate_points(Arena &arena) const {
    return arena.allocate_tile<T>(plan.rows_per_tile, weights.sizes.point_width);
  }

  OTFLOW_DEVICE void run(ThreadGroup &group, const Scratch &scratch) const {
    const int end_evaluation = times.count_stages();
    const T quadratic_trace = compute_quadratic_trace(weights);
    for (RowRange range; group.claim_tile(range);) {
      const Evaluator<T> evaluator{group, weights, scratch.network, range.row_count};
      load_inputs(evaluator, scratch, range.first_row);
      for (int evaluation = 0; evaluation < times.count_evaluations() && !group.is_cancelled();
           ++evaluation) {
        const ActivationCache<T> tile_cache = cache.slice(range.first_row, evaluation);
        evaluator.evaluate_network(tile_cache);
        evaluator.compute_input_gradient();
        if (times.trace_mode == TraceMode::nodes && evaluation % stage_count == 0)
          interpolate_nodes(evaluator, scratch, range.first_row, evaluation / stage_count);
        if (evaluation == end_evaluation)
          break;
        if (MayTrace && times.trace_mode == TraceMode::stages) {
          evaluator.propagate_jacobian(scratch.jacobian, tile_cache);
          evaluator.compute_laplacian(scratch.jacobian, quadratic_trace);
        }
        accumulate_stage(evaluator, scratch, range.first_row, evaluation);
        advance_stage(evaluator, scratch, evaluation);
        store_position(evaluator, range.first_row, evaluation + 1);
      }
      store_outputs(evaluator, scratch, range.first_row);
    }
  }

private:
  OTFLOW_DEVICE void load_inputs(const Evaluator<T> &evaluator, const Scratch &scratch,
                                 Index first_row) const {
    const int d = weights.sizes.feature_count, context_width = weights.sizes.context_width;
    const T *x = args.x + first_row * d,
            *y = offset_pointer(args.context, first_row * context_width);
    // The accumulators start at NaN in a row with a non-finite input, and at 0 in other rows.
    T *nan_mask = scratch.logdet;
    for_each_row_once(evaluator.group, evaluator.row_count, [=, &scratch](int r) {
      const bool is_finite =
          are_all_finite(x + Index(r) * d, d) &&
          are_all_finite(offset_pointer(y, Index(r) * context_width), context_width);
      nan_mask[r] = scratch.transport[r] = scratch.hjb[r] =
          is_finite ? T(0) : T(__builtin_nanf(""));
    });
    fill_tile(evaluator.group, scratch.position, evaluator.row_count, d,
              [=](int r, int c) { return x[Index(r) * d + c] + nan_mask[r]; });
    // If d is a multiple of `lane_count`, the t column is in a vector that `fill_tile` skips.
    zero_tile(evaluator.group, scratch.position.slice(0, pad_to_vector<T>(d)), evaluator.row_count,
              weights.sizes.point_width - pad_to_vector<T>(d));
    evaluator.load_context([=](int r, int c) { return y[Index(r) * context_width + c]; });
    evaluator.group.template for_each_vector<T>(
        evaluator.row_count, weights.sizes.point_width,
        [point = evaluator.get_point(), z = scratch.position, time_mask = weights.time_mask,
         time = times.get_time(0)](int r, int c) {
          point(r, c) = time_mask(0, c) * time + z(r, c);
        });
    store_position(evaluator, first_row, 0);
  }

  OTFLOW_INLINE void store_position(const Evaluator<T> &evaluator, Index first_row,
                                    int evaluation) const {
    const Index d = weights.sizes.feature_count, position_count = times.count_stages() + 1;
    store_tile(
        evaluator.group,
        offset_pointer(args.outputs.positions, (first_row * position_count + evaluation) * d),
        position_count * d, evaluator.get_point(), evaluator.row_count, int(d));
  }

  // Writes the `node_points` of the step that ends at `knot`, whose gradient was just computed.
  OTFLOW_DEVICE void interpolate_nodes(const Evaluator<T> &evaluator, const Scratch &scratch,
                                       Index first_row, int knot) const {
    const int d = weights.sizes.feature_count, point_width = weights.sizes.point_width;
    const Tile<T> z0 = scratch.previous_position, g0 = scratch.previous_gradient;
    const Tile<T> z1 = scratch.position, g1 = scratch.network.gradient;
    const T step_size = T(times.step_size);
    if (knot > 0)
      evaluator.group.for_each_row(evaluator.row_count, [&](int r, ColumnLoop columns) {
        times.for_each_node(
            first_row + r, knot - 1, [&](int node, T fraction, HermiteWeights<T> hermite) {
              T *point =
                  args.node_points + ((first_row + r) * times.node_count + node) * point_width;
              columns.for_each(d, [=](int c) {
                point[c] =
                    z0[r][c] +
                    (hermite.position[1] * (z1[r][c] - z0[r][c]) -
                     step_size * (hermite.velocity[0] * g0[r][c] + hermite.velocity[1] * g1[r][c]));
              });
              columns.for_each(1, [&](int) { point[d] = times.get_node_time(fraction); });
            });
      });
    evaluator.group.template for_each_vector<T>(evaluator.row_count, point_width,
                                                [=](int r, int c) {
                                                  z0(r, c) = z1(r, c);
                                                  g0(r, c) = g1(r, c);
                                                });
  }

  // Adds the stage's terms to the costs and to logdet, and stores its gradient and Laplacian.
  OTFLOW_DEVICE void accumulate_stage(const Evaluator<T> &evaluator, const Scratch &scratch,
                                      Index first_row, int evaluation) const {
    const T weight = times.get_weight(evaluation);
    const Index point_width = weights.sizes.point_width, stages_per_row = times.count_stages();
    const Index index = first_row * stages_per_row + evaluation;
    if (args.outputs.transport)
      compute_cost_terms(evaluator,
                         [abs_weight = max(weight, -weight), transport = scratch.transport,
                          hjb = scratch.hjb](int r, T kinetic, T dphi_dt) {
                           transport[r] += abs_weight * kinetic;
                           hjb[r] += abs_weight * max(dphi_dt - kinetic, kinetic - dphi_dt);
                         });
    store_tile(evaluator.group, offset_pointer(args.outputs.gradients, index * point_width),
               stages_per_row * point_width, scratch.network.gradient, evaluator.row_count,
               int(point_width));
    if (times.trace_mode == TraceMode::stages) {
      T *laplacian = scratch.jacobian.laplacian, *logdet = scratch.logdet;
      for_each_row_once(evaluator.group, evaluator.row_count,
                        [=](int r) { logdet[r] -= weight * laplacian[r]; });
      store_column(evaluator.group, offset_pointer(args.outputs.laplacians, index), stages_per_row,
                   laplacian, evaluator.row_count);
    }
  }

  // Sets the point of evaluation `evaluation + 1`, and updates `position` after a step's last
  // stage.
  OTFLOW_DEVICE void advance_stage(const Evaluator<T> &evaluator, const Scratch &scratch,
                                   int evaluation) const {
    const int stage = evaluation % stage_count;
    const bool is_last_stage = stage == stage_count - 1;
    const T weight = T(get_stage_weight(stage)), time = times.get_time(evaluation + 1);
    const T stage_step = T(-times.step_size * (is_last_stage ? 1 : get_stage_offset(stage + 1)));
    const Tile<T> z = scratch.position, compensation = scratch.kahan_compensation;
    const Tile<T> gradient_sum = scratch.gradient_sum, point = evaluator.get_point();
    const Tile<T> gradient = scratch.network.gradient, spatial_mask = weights.spatial_mask,
                  time_mask = weights.time_mask;
    evaluator.group.template for_each_vector<T>(
        evaluator.row_count, weights.sizes.point_width, [=](int r, int c) {
          const V sum = gradient(r, c) * weight + (stage ? gradient_sum(r, c) : V{});
          const V displacement =
              (is_last_stage ? sum : gradient(r, c)) * (spatial_mask(0, c) * stage_step) +
              (evaluation < stage_count ? V{} : compensation(r, c));
          const V next_z = z(r, c) + displacement;
          gradient_sum(r, c) = sum;
          if (is_last_stage) {
            // Kahan summation keeps the rounding error from growing with the number of steps.
            compensation(r, c) = displacement - (next_z - z(r, c));
            z(r, c) = next_z;
          }
          point(r, c) = time_mask(0, c) * time + next_z;
        });
  }

  OTFLOW_DEVICE void store_outputs(const Evaluator<T> &evaluator, const Scratch &scratch,
                                   Index first_row) const {
    const int d = weights.sizes.feature_count;
    const SolveOutputs<T> &outputs = args.outputs;
    const Tile<T> z = scratch.position;
    if (times.add_base_log_prob)
      evaluator.group.template reduce_rows<T>(
          evaluator.row_count, d,
          [=, mask = scratch.network.mask](int r, int c) { return z(r, c) * mask(r, c) * z(r, c); },
          [=, this, logdet = scratch.logdet](int r, T squared_norm) {
            const int moving_count = weights.sizes.count_moving(args.context, first_row + r);
            logdet[r] -= (squared_norm + T(moving_count * log_two_pi)) / 2;
          });
    store_tile(evaluator.group, offset_pointer(outputs.z, first_row * d), d, z, evaluator.row_count,
               d);
    store_column(evaluator.group, offset_pointer(outputs.logdet, first_row), 1, scratch.logdet,
                 evaluator.row_count);
    store_column(evaluator.group, offset_pointer(outputs.transport, first_row), 1,
                 scratch.transport, evaluator.row_count);
    store_column(evaluator.group, offset_pointer(outputs.hjb, first_row), 1, scratch.hjb,
                 evaluator.row_count);
  }
};

} // namespace otflow::OTFLOW_TARGET
