// The adjoint of path.h, which visits the stages in reverse. See "The path" in docs/kernels.md.
#pragma once

#include "kernels/path.h"
#include "kernels/potential_adjoint.h"

namespace otflow::OTFLOW_TARGET {

template <class T, bool MayTrace> struct PathAdjointJob {
  using V = Vector<T>;
  static constexpr bool accumulates_gradient = true;

  PackedWeights<T> weights;
  LaunchPlan plan;
  GradientBuffer<T> gradients;
  TimeGrid<T> times;
  SolveAdjointArgs<T> args;
  ActivationCache<const T> cache;
  const T *node_point_bars;   // (row_count, node_count, d + 1), or null
  const T *node_context_bars; // (row_count, node_count, c)

  struct Scratch : AdjointScratch<T> {
    Tile<T> end_bar;   // of the position at the end of the current step
    Tile<T> start_bar; // of the position at its start, accumulated over its stages
    T *kinetic_bar, *dphi_dt_bar;
    T *logdet; // the stages' terms, accumulated separately from the much larger log N(z)

    OTFLOW_HOST_DEVICE Scratch(const PathAdjointJob &job, int worker, Arena &arena)
        : AdjointScratch<T>(job.weights, job.plan, job.gradients.get_worker_data(worker), arena),
          end_bar(arena.allocate_tile<T>(job.plan.rows_per_tile, job.weights.sizes.point_width)),
          start_bar(arena.allocate_tile<T>(job.plan.rows_per_tile, job.weights.sizes.point_width)),
          kinetic_bar(arena.allocate_array<T>(job.plan.rows_per_tile)),
          dphi_dt_bar(arena.allocate_array<T>(job.plan.rows_per_tile)),
          logdet(arena.allocate_array<T>(job.plan.rows_per_tile)) {}
  };

  OTFLOW_DEVICE void run(ThreadGroup &group, const Scratch &scratch) const {
    AdjointEvaluator<T> evaluator{{group, weights, scratch.network, 0}, scratch.bars};
    const int end_evaluation = times.count_stages();
    for (RowRange range; group.claim_tile(range);) {
      evaluator.begin_tile(range.row_count);
      load_inputs(evaluator, scratch, range.first_row);
      // Only the nodes depend on the evaluation at t1.
      for (int evaluation = end_evaluation - !node_point_bars;
           evaluation >= 0 && !group.is_cancelled(); --evaluation) {
        evaluator.flush_queue_if_full();
        load_point(evaluator, scratch, range.first_row, evaluation);
        const ActivationCache<const T> tile_cache =
            cache.slice(range.first_row, evaluation, scratch.is_active);
        evaluator.evaluate_network(tile_cache);
        if (evaluation < end_evaluation)
          set_stage_cotangents(evaluator, scratch, range.first_row, evaluation);
        else
          zero_tile(group, evaluator.get_gradient_bar(), evaluator.row_count,
                    weights.sizes.point_width);
        if (node_point_bars && evaluation % stage_count == 0)
          add_node_cotangents(evaluator, scratch, range.first_row, evaluation / stage_count);
        evaluator.template backpropagate<MayTrace>(scratch.jacobian, tile_cache);
        if (MayTrace && args.logdet && scratch.jacobian.capacity)
          accumulate_logdet(evaluator, scratch, evaluation);
        accumulate_start_bar(evaluator, scratch, range.first_row, evaluation);
      }
      store_outputs(evaluator, scratch, range.first_row);
    }
    evaluator.flush_queue();
  }

private:
  OTFLOW_INLINE Index get_position_index(Index row, int evaluation) const {
    return (row * (times.count_stages() + 1) + evaluation) * weights.sizes.feature_count;
  }

  // A row is inactive if its input is not finite or all its cotangents are zero. The path of the
  // latter may have overflowed, and 0 * inf would make the gradient of every weight NaN.
  OTFLOW_INLINE bool is_row_active(Index row) const {
    const SolveOutputs<const T> &bars = args.cotangents;
    const Index d = weights.sizes.feature_count, stages_per_row = times.count_stages();
    return are_all_finite(args.positions + get_position_index(row, 0), 1) &&
           (has_nonzero(bars.logdet, row, 1) || has_nonzero(bars.z, row, d) ||
            has_nonzero(bars.transport, row, 1) || has_nonzero(bars.hjb, row, 1) ||
            has_nonzero(bars.positions, row, (stages_per_row + 1) * d) ||
            has_nonzero(bars.gradients, row, stages_per_row * (d + 1)) ||
            has_nonzero(bars.laplacians, row, stages_per_row));
  }

  // Returns array[index], or 0 if `array` is null or `mask` is false.
  OTFLOW_INLINE static T load_masked(const T *array, bool mask, Index index) {
    return array && mask ? array[index] : T(0);
  }

  // Sets `is_active`, the context, and the cotangent of the end point.
  OTFLOW_DEVICE void load_inputs(const AdjointEvaluator<T> &evaluator, const Scratch &scratch,
                                 Index first_row) const {
    const int d = weights.sizes.feature_count, context_width = weights.sizes.context_width;
    const SolveOutputs<const T> &bars = args.cotangents;
    bool *is_active = scratch.is_active;
    for_each_row_once(evaluator.group, evaluator.row_count, [&](int r) {
      is_active[r] = is_row_active(first_row + r);
      scratch.logdet[r] = 0;
    });
    evaluator.load_context([&](int r, int c) {
      return load_masked(args.context, is_active[r], (first_row + r) * context_width + c);
    });
    fill_tile(evaluator.group, scratch.end_bar, evaluator.row_count, d + 1, [&](int r, int c) {
      if (c == d || !is_active[r])
        return T(0);
      const Index row = first_row + r,
                  end_index = get_position_index(row, times.count_stages()) + c;
      const bool has_base_term =
          times.add_base_log_prob && weights.sizes.is_moving(args.context, row, c);
      return load_masked(bars.z, true, row * d + c) + load_masked(bars.positions, true, end_index) -
             load_masked(bars.logdet, has_base_term, row) *
                 load_masked(args.positions, has_base_term, end_index);
    });
    evaluator.group.template for_each_vector<T>(
        evaluator.row_count, d + 1,
        [start_bar = scratch.start_bar, end_bar = scratch.end_bar](int r, int c) {
          start_bar(r, c) = end_bar(r, c);
        });
  }

  OTFLOW_DEVICE void load_point(const AdjointEvaluator<T> &evaluator, const Scratch &scratch,
                                Index first_row, int evaluation) const {
    const int d = weights.sizes.feature_count;
    const T *positions = args.positions + get_position_index(first_row, evaluation);
    const Index stride = get_position_index(1, 0);
    const Tile<T> point = evaluator.get_point();
    const T time = times.get_time(evaluation);
    zero_tile(evaluator.group, point, evaluator.row_count, d + 1);
    evaluator.group.for_each_row(
        evaluator.row_count, [=, is_active = scratch.is_active](int r, ColumnLoop columns) {
          if (is_active[r])
            columns.for_each(d, [=](int c) { point[r][c] = positions[r * stride + c]; });
          columns.for_each(1, [=](int) { point[r][d] = time; });
        });
  }

  // Sets the cotangents of a stage's gradient and Laplacian.
  OTFLOW_DEVICE void set_stage_cotangents(const AdjointEvaluator<T> &evaluator,
                                          const Scratch &scratch, Index first_row,
                                          int evaluation) const {
    const SolveOutputs<const T> &bars = args.cotangents;
    const int stage = evaluation % stage_count, point_width = weights.sizes.point_width;
    const Index stages_per_row = times.count_stages();
    const bool is_last_stage = stage == stage_count - 1, has_costs = bars.transport || bars.hjb;
    const T weight = times.get_weight(evaluation);
    const T stage_step = is_last_stage ? T(0) : T(times.step_size * get_stage_offset(stage + 1));
    const bool *is_active = scratch.is_active;
    T *kinetic_bar = scratch.kinetic_bar, *dphi_dt_bar = scratch.dphi_dt_bar;

    if (has_costs) {
      evaluator.compute_input_gradient();
      compute_cost_terms(evaluator, [=, abs_weight = max(weight, -weight),
                                     transport_bar = bars.transport,
                                     hjb_bar = bars.hjb](int r, T kinetic, T dphi_dt) {
        dphi_dt_bar[r] = abs_weight * load_masked(hjb_bar, is_active[r], first_row + r) *
                         T((dphi_dt > kinetic) - (dphi_dt < kinetic));
        kinetic_bar[r] =
            abs_weight * load_masked(transport_bar, is_active[r], first_row + r) - dphi_dt_bar[r];
      });
    }
    const Tile<T> gradient_bar = evaluator.get_gradient_bar(), gradient = scratch.network.gradient;
    const Tile<T> end_bar = scratch.end_bar, next_point_bar = scratch.bars.point_bar;
    evaluator.group.template for_each_vector<T>(
        evaluator.row_count, point_width,
        [=, spatial_mask = weights.spatial_mask, time_mask = weights.time_mask](int r, int c) {
          V spatial =
                end_bar(r, c) * -weight - (is_last_stage ? V{} : next_point_bar(r, c) * stage_step),
            temporal{};
          if (has_costs) {
            spatial += gradient(r, c) * kinetic_bar[r];
            temporal = time_mask(0, c) * dphi_dt_bar[r];
          }
          gradient_bar(r, c) = spatial * spatial_mask(0, c) + temporal;
        });
    if (bars.gradients)
      add_active_rows(evaluator, scratch, gradient_bar,
                      bars.gradients + (first_row * stages_per_row + evaluation) * point_width,
                      stages_per_row * point_width, point_width);
    if (scratch.jacobian.capacity)
      for_each_row_once(evaluator.group, evaluator.row_count, [&](int r) {
        scratch.bars.laplacian_bar[r] =
            load_masked(bars.laplacians, is_active[r],
                        (first_row + r) * stages_per_row + evaluation) -
            weight * load_masked(bars.logdet, is_active[r], first_row + r);
      });
  }

  // Adds `source`, whose row stride is `stride`, to the active rows of `tile`.
  OTFLOW_INLINE static void add_active_rows(const AdjointEvaluator<T> &evaluator,
                                            const Scratch &scratch, Tile<T> tile, const T *source,
                                            Index stride, int column_count) {
    evaluator.group.for_each_row(
        evaluator.row_count, [=, is_active = scratch.is_active](int r, ColumnLoop columns) {
          if (is_active[r])
            columns.for_each(column_count, [=](int c) { tile[r][c] += source[r * stride + c]; });
        });
  }

  // Adds the cotangents of the nodes in the two adjacent steps to those of the position and the
  // gradient at `knot`.
  OTFLOW_DEVICE void add_node_cotangents(const AdjointEvaluator<T> &evaluator,
                                         const Scratch &scratch, Index first_row, int knot) const {
    const int d = weights.sizes.feature_count;
    const Tile<T> gradient_bar = evaluator.get_gradient_bar(), start_bar = scratch.start_bar;
    const T step_size = T(times.step_size);
    evaluator.group.for_each_row(evaluator.row_count, [&](int r, ColumnLoop columns) {
      if (!scratch.is_active[r])
        return;
      OTFLOW_UNROLL for (int endpoint = 0; endpoint < 2; ++endpoint) {
        const int step = knot - endpoint;
        if (step < 0 || step == times.steps)
          continue;
        times.for_each_node(first_row + r, step, [&](int node, T, HermiteWeights<T> hermite) {
          const T *node_bar =
              node_point_bars + ((first_row + r) * times.node_count + node) * (d + 1);
          const T position_weight = hermite.position[endpoint],
                  velocity_weight = hermite.velocity[endpoint] * step_size;
          columns.for_each(d, [=](int c) {
            start_bar[r][c] += position_weight * node_bar[c];
            gradient_bar[r][c] -= velocity_weight * node_bar[c];
          });
        });
      }
    });
  }

  OTFLOW_DEVICE void accumulate_logdet(const AdjointEvaluator<T> &evaluator, const Scratch &scratch,
                                       int evaluation) const {
    evaluator.compute_laplacian(scratch.jacobian, compute_quadratic_trace(weights));
    for_each_row_once(
        evaluator.group, evaluator.row_count,
        [weight = times.get_weight(evaluation), logdet = scratch.logdet,
         laplacian = scratch.jacobian.laplacian](int r) { logdet[r] -= weight * laplacian[r]; });
  }

  // Adds the cotangent of a stage's point to `start_bar`: the point is the step's start plus an
  // offset. At a knot, `start_bar` becomes the `end_bar` of the preceding step.
  OTFLOW_DEVICE void accumulate_start_bar(const AdjointEvaluator<T> &evaluator,
                                          const Scratch &scratch, Index first_row,
                                          int evaluation) const {
    const Tile<T> point_bar = scratch.bars.point_bar, start_bar = scratch.start_bar,
                  end_bar = scratch.end_bar;
    if (args.cotangents.positions && evaluation < times.count_stages())
      add_active_rows(evaluator, scratch, point_bar,
                      args.cotangents.positions + get_position_index(first_row, evaluation),
                      get_position_index(1, 0), weights.sizes.feature_count);
    evaluator.group.template for_each_vector<T>(
        evaluator.row_count, weights.sizes.point_width,
        [=, spatial_mask = weights.spatial_mask, is_knot = evaluation % stage_count == 0](int r,
                                                                                          int c) {
          start_bar(r, c) += point_bar(r, c) * spatial_mask(0, c);
          if (is_knot)
            end_bar(r, c) = start_bar(r, c);
        });
  }

  OTFLOW_DEVICE void store_outputs(const AdjointEvaluator<T> &evaluator, const Scratch &scratch,
                                   Index first_row) const {
    const int d = weights.sizes.feature_count, context_width = weights.sizes.context_width;
    store_tile(evaluator.group, args.x_gradient + first_row * d, d, scratch.start_bar,
               evaluator.row_count, d);
    if (args.logdet)
      for_each_row_once(evaluator.group, evaluator.row_count,
                        [logdet = args.logdet + first_row, stage_sum = scratch.logdet](int r) {
                          logdet[r] += stage_sum[r];
                        });
    evaluator.end_tile();
    for (int node = 0; context_width && node_point_bars && node < times.node_count; ++node)
      add_active_rows(evaluator, scratch, scratch.bars.context_bar,
                      node_context_bars + (first_row * times.node_count + node) * context_width,
                      Index(times.node_count) * context_width, context_width);
    store_tile(evaluator.group, offset_pointer(args.context_gradient, first_row * context_width),
               context_width, scratch.bars.context_bar, evaluator.row_count, context_width);
  }
};

} // namespace otflow::OTFLOW_TARGET
