// Tiled jobs for the gradient and Laplacian at independent points, such as quadrature nodes.
#pragma once

#include "kernels/potential_adjoint.h"

namespace otflow::OTFLOW_TARGET {

template <class T> struct DerivativesJob {
  static constexpr bool accumulates_gradient = false;

  PackedWeights<T> weights;
  LaunchPlan plan;
  DerivativesArgs<T> args;
  ActivationCache<T> cache;
  // These two are optional, and only for the tensor cores.
  T *squared_term_norms = nullptr;   // output (row_count)
  const bool *is_selected = nullptr; // for each row of `context`: whether to write its Laplacians

  struct Scratch {
    JacobianTiles<T> jacobian;
    NetworkTiles<T> network;

    OTFLOW_HOST_DEVICE Scratch(const DerivativesJob &job, int, Arena &arena)
        : jacobian(job.weights.sizes, job.plan, false, arena),
          network(job.weights, job.plan.rows_per_tile, job.cache.data ? job.plan.rows_per_tile : 0,
                  arena) {}
  };

  OTFLOW_DEVICE void run(ThreadGroup &group, const Scratch &scratch) const {
    const int point_width = weights.sizes.point_width, context_width = weights.sizes.context_width;
    const T quadratic_trace = compute_quadratic_trace(weights);
    for (RowRange range; group.claim_tile(range);) {
      const Evaluator<T> evaluator{group, weights, scratch.network, range.row_count};
      const Index first_row = range.first_row;
      if (has_tensor_cores && is_selected && !has_selected_row(range))
        continue;
      evaluator.load_points(args.points + first_row * point_width);
      evaluator.load_context(
          [=, context = args.context, points_per_context = args.points_per_context](int r, int c) {
            const T value = context[(first_row + r) / points_per_context * context_width + c];
            return value + value * 0;
          });
      evaluator.evaluate_network(cache.slice(first_row));
      if (args.gradient) {
        evaluator.compute_input_gradient();
        store_tile(group, args.gradient + first_row * point_width, point_width,
                   scratch.network.gradient, range.row_count, point_width);
      }
      evaluator.propagate_jacobian(scratch.jacobian, cache.slice(first_row));
      evaluator.compute_laplacian(scratch.jacobian, quadratic_trace);
      for_each_row_once(group, range.row_count, [&](int r) {
        if (!has_tensor_cores || !is_selected ||
            is_selected[(first_row + r) / args.points_per_context])
          args.laplacian[first_row + r] = scratch.jacobian.laplacian[r];
      });
      if (has_tensor_cores && squared_term_norms)
        store_term_norms(evaluator, scratch.jacobian, squared_term_norms + first_row);
    }
  }

private:
  OTFLOW_INLINE bool has_selected_row(RowRange range) const {
    const Index last = (range.first_row + range.row_count - 1) / args.points_per_context;
    bool is_found = false;
    for (Index i = range.first_row / args.points_per_context; i <= last; ++i)
      is_found |= is_selected[i];
    return is_found;
  }

  // Sums the squares of c_i S_i over the units of the residual layers.
  OTFLOW_INLINE void store_term_norms(const Evaluator<T> &evaluator,
                                      const JacobianTiles<T> &jacobian, T *destination) const {
    for (int layer = 1; layer < weights.sizes.layer_count; ++layer)
      evaluator.group.template reduce_rows<T>(
          evaluator.row_count, weights.sizes.hidden_width,
          [get_term = evaluator.make_term_reader(jacobian, layer)](int r, int c) {
            return get_term(r, c) * get_term(r, c);
          },
          [=, h = weights.sizes.residual_scale](int r, T sum) {
            destination[r] = (layer > 1 ? destination[r] : 0) + h * h * sum;
          });
  }
};

template <class T>
OTFLOW_INLINE bool are_inputs_finite(const Sizes<T> &sizes, const DerivativesAdjointArgs<T> &args,
                                     Index row) {
  return are_all_finite(args.points + row * sizes.point_width, sizes.point_width) &&
         (!sizes.context_width ||
          are_all_finite(args.context + row / args.points_per_context * sizes.context_width,
                         sizes.context_width));
}

// Copies the active rows in `range` of `array` to `tile`. Other rows, and a null `array`, give 0.
template <class T>
OTFLOW_INLINE void load_active_rows(ThreadGroup &group, Tile<T> tile, const T *array,
                                    RowRange range, int column_count, const bool *is_active) {
  fill_tile(group, tile, range.row_count, column_count, [=](int r, int c) {
    return array && is_active[r] ? array[(range.first_row + r) * column_count + c] : T(0);
  });
}

template <class T> struct DerivativesAdjointJob {
  static constexpr bool accumulates_gradient = true;

  PackedWeights<T> weights;
  LaunchPlan plan;
  GradientBuffer<T> gradients;
  DerivativesAdjointArgs<T> args;
  ActivationCache<const T> cache;

  struct Scratch : AdjointScratch<T> {
    OTFLOW_HOST_DEVICE Scratch(const DerivativesAdjointJob &job, int worker, Arena &arena)
        : AdjointScratch<T>(job.weights, job.plan, job.gradients.get_worker_data(worker), arena) {}
  };

  OTFLOW_DEVICE void run(ThreadGroup &group, const Scratch &scratch) const {
    const int point_width = weights.sizes.point_width, context_width = weights.sizes.context_width;
    AdjointEvaluator<T> evaluator{{group, weights, scratch.network, 0}, scratch.bars};
    bool *is_active = scratch.is_active;
    for (RowRange range; group.claim_tile(range);) {
      const Index first_row = range.first_row;
      evaluator.begin_tile(range.row_count);
      evaluator.flush_queue_if_full();
      for_each_row_once(group, range.row_count, [&](int r) {
        const Index row = first_row + r;
        is_active[r] = are_inputs_finite(weights.sizes, args, row) &&
                       (has_nonzero(args.laplacian_cotangent, row, 1) ||
                        has_nonzero(args.gradient_cotangent, row, point_width));
        scratch.bars.laplacian_bar[r] =
            is_active[r] && args.laplacian_cotangent ? args.laplacian_cotangent[row] : T(0);
      });
      load_active_rows(group, evaluator.get_point(), args.points, range, point_width, is_active);
      load_active_rows(group, evaluator.get_gradient_bar(), args.gradient_cotangent, range,
                       point_width, is_active);
      evaluator.load_context(
          [=, context = args.context, points_per_context = args.points_per_context](int r, int c) {
            return is_active[r] ? context[(first_row + r) / points_per_context * context_width + c]
                                : T(0);
          });
      const ActivationCache<const T> tile_cache = cache.slice(first_row, 0, is_active);
      evaluator.evaluate_network(tile_cache);
      evaluator.backpropagate(scratch.jacobian, tile_cache);
      if (args.laplacian) {
        evaluator.compute_laplacian(scratch.jacobian, compute_quadratic_trace(weights));
        store_column(group, args.laplacian + first_row, 1, scratch.jacobian.laplacian,
                     range.row_count);
      }
      evaluator.end_tile();
      store_tile(group, args.point_gradient + first_row * point_width, point_width,
                 scratch.bars.point_bar, range.row_count, point_width);
      store_tile(group, offset_pointer(args.context_gradient, first_row * context_width),
                 context_width, scratch.bars.context_bar, range.row_count, context_width);
    }
    evaluator.flush_queue();
  }
};

} // namespace otflow::OTFLOW_TARGET
