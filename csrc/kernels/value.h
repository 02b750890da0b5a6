// Tiled jobs for the potential's value and gradient, without a trace. The network has no context.
// See "The value" in docs/kernels.md.
#pragma once

#include "kernels/derivatives.h"

namespace otflow::OTFLOW_TARGET {

// Runs the network and computes its gradient, and writes u_M to `final_state`.
template <class T>
OTFLOW_INLINE void evaluate_with_final_state(const Evaluator<T> &evaluator, Tile<T> final_state) {
  const Sizes<T> &sizes = evaluator.weights.sizes;
  evaluator.run_network([=, u = evaluator.get_state(sizes.get_residual_count() - 1),
                         h = sizes.residual_scale](int r, int c, Vector<T> value) {
    final_state(r, c) = value * h + u(r, c);
  });
  evaluator.compute_input_gradient();
}

template <class T> struct ValueTiles {
  NetworkTiles<T> network;
  Tile<T> final_state;
  T *values;

  OTFLOW_HOST_DEVICE ValueTiles(const PackedWeights<T> &weights, const LaunchPlan &plan,
                                Arena &arena)
      : network(weights, plan.rows_per_tile, 0, arena),
        final_state(arena.allocate_tile<T>(plan.rows_per_tile, weights.sizes.hidden_width)),
        values(arena.allocate_array<T>(plan.rows_per_tile)) {}

  // Sets `values` and `network.gradient` at `evaluator.get_point()`.
  OTFLOW_DEVICE void compute_values(const Evaluator<T> &evaluator) const {
    const PackedWeights<T> &weights = evaluator.weights;
    const Sizes<T> &sizes = weights.sizes;
    evaluate_with_final_state(evaluator, final_state);
    const auto add_products = [&](Tile<T> left, Tile<T> right, int column_count, T factor,
                                  bool is_first) {
      evaluator.group.template reduce_rows<T>(
          evaluator.row_count, column_count, [=](int r, int c) { return left(r, c) * right(r, c); },
          [=, values = values](int r, T sum) {
            values[r] = (is_first ? T(0) : values[r]) + factor * sum;
          });
    };
    const Tile<T> point = evaluator.get_point(),
                  linear_units = evaluator.get_delta(0).slice(0, sizes.linear_unit_offset);
    add_products(weights.output, final_state, sizes.hidden_width, 1, true);
    add_products(weights.linear, point, sizes.point_width, 1, false);
    add_products(linear_units, sizes.is_factored ? linear_units : point, sizes.quadratic_rank,
                 T(0.5), false);
  }
};

template <class T> struct ValueJob {
  static constexpr bool accumulates_gradient = false;

  PackedWeights<T> weights;
  LaunchPlan plan;
  ValueArgs<T> args;

  struct Scratch : ValueTiles<T> {
    OTFLOW_HOST_DEVICE Scratch(const ValueJob &job, int, Arena &arena)
        : ValueTiles<T>(job.weights, job.plan, arena) {}
  };

  OTFLOW_DEVICE void run(ThreadGroup &group, const Scratch &scratch) const {
    const int point_width = weights.sizes.point_width;
    for (RowRange range; group.claim_tile(range);) {
      const Evaluator<T> evaluator{group, weights, scratch.network, range.row_count};
      evaluator.load_points(args.points + range.first_row * point_width);
      scratch.compute_values(evaluator);
      store_column(group, args.value + range.first_row, 1, scratch.values, range.row_count);
      store_tile(group, args.gradient + range.first_row * point_width, point_width,
                 scratch.network.gradient, range.row_count, point_width);
    }
  }
};

template <class T> struct ValueAdjointJob {
  static constexpr bool accumulates_gradient = true;

  PackedWeights<T> weights;
  LaunchPlan plan;
  GradientBuffer<T> gradients;
  ValueAdjointArgs<T> args;

  struct Scratch : AdjointScratch<T> {
    Tile<T> final_state, product;
    T *value_bar; // mu

    OTFLOW_HOST_DEVICE Scratch(const ValueAdjointJob &job, int worker, Arena &arena)
        : AdjointScratch<T>(job.weights, job.plan, job.gradients.get_worker_data(worker), arena),
          final_state(
              arena.allocate_tile<T>(job.plan.rows_per_tile, job.weights.sizes.hidden_width)),
          product(
              arena.allocate_tile<T>(job.plan.rows_per_tile, job.weights.sizes.input_layer_width)),
          value_bar(arena.allocate_array<T>(job.plan.rows_per_tile)) {}
  };

  OTFLOW_DEVICE void run(ThreadGroup &group, const Scratch &scratch) const {
    const int point_width = weights.sizes.point_width;
    AdjointEvaluator<T> evaluator{{group, weights, scratch.network, 0}, scratch.bars};
    bool *is_active = scratch.is_active;
    const Tile<T> point_bar = scratch.bars.point_bar;
    for (RowRange range; group.claim_tile(range);) {
      evaluator.begin_tile(range.row_count);
      evaluator.flush_queue_if_full();
      for_each_row_once(group, range.row_count, [&](int r) {
        const Index row = range.first_row + r;
        is_active[r] = are_all_finite(args.points + row * point_width, point_width) &&
                       (has_nonzero(args.value_cotangent, row, 1) ||
                        has_nonzero(args.gradient_cotangent, row, point_width));
        scratch.value_bar[r] =
            is_active[r] && args.value_cotangent ? args.value_cotangent[row] : T(0);
      });
      load_active_rows(group, evaluator.get_point(), args.points, range, point_width, is_active);
      evaluate_with_final_state<T>(evaluator, scratch.final_state);
      if (args.value_cotangent)
        backpropagate_value(evaluator, scratch);
      if (args.gradient_cotangent) {
        load_active_rows(group, evaluator.get_gradient_bar(), args.gradient_cotangent, range,
                         point_width, is_active);
        evaluator.backpropagate_layers(scratch.jacobian, false, false);
      } else {
        zero_tile(group, point_bar, range.row_count, point_width);
      }
      group.for_each_vector<T>(range.row_count, point_width,
                               [=, gradient = scratch.network.gradient, mu = scratch.value_bar](
                                   int r, int c) { point_bar(r, c) += gradient(r, c) * mu[r]; });
      store_tile(group, args.point_gradient + range.first_row * point_width, point_width, point_bar,
                 range.row_count, point_width);
    }
    evaluator.flush_queue();
  }

private:
  // The forward pass has computed g_i, the derivative of Phi in a_i, so this needs no sweep.
  OTFLOW_DEVICE void backpropagate_value(const Evaluator<T> &evaluator,
                                         const Scratch &scratch) const {
    const Sizes<T> &sizes = weights.sizes;
    const GradientSums<T> &sums = scratch.bars.sums;
    ThreadGroup &group = evaluator.group;
    const int m = sizes.hidden_width, row_count = evaluator.row_count;
    const Tile<T> product = scratch.product, point = evaluator.get_point();
    const auto scale_rows = [&](Tile<T> destination, Tile<T> source, int column_count, T factor) {
      group.for_each_vector<T>(row_count, column_count, [=, mu = scratch.value_bar](int r, int c) {
        destination(r, c) = source(r, c) * (mu[r] * factor);
      });
    };
    const auto add_scaled_rows = [&](Tile<T> sum, Tile<T> source, int column_count) {
      scale_rows(product, source, column_count, 1);
      add_outer_products(group, sum, weights.ones, product, 1, column_count, row_count);
    };
    add_scaled_rows(sums.output, scratch.final_state, m);
    add_scaled_rows(sums.linear, point, sizes.point_width);
    for (int i = 0; i < sizes.get_residual_count(); ++i) {
      add_scaled_rows(sums.residual_biases[i], evaluator.get_delta(i + 1), m);
      add_outer_products(group, sums.residual_weights[i], product, evaluator.get_state(i), m, m,
                         row_count);
    }
    add_scaled_rows(sums.input_bias, evaluator.get_delta(0), m);
    scale_rows(product.slice(0, sizes.linear_unit_offset),
               sizes.is_factored ? evaluator.get_delta(0).slice(0, sizes.linear_unit_offset)
                                 : point,
               sizes.quadratic_rank, sizes.is_factored ? T(1) : T(0.5));
    add_outer_products(group, sums.input_layer, product, point, sizes.input_layer_width,
                       sizes.point_width, row_count);
  }
};

} // namespace otflow::OTFLOW_TARGET
