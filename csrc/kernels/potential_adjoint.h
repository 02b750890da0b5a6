// The adjoint of potential.h. See "The adjoint" in docs/kernels.md. The suffix `_bar` marks a
// cotangent.
//
// kernels/fma/jacobian_adjoint.h and kernels/mma/jacobian_adjoint.h each define
// `backpropagate_squared_norms`, which `backpropagate_jacobian` describes.
#pragma once

#include "kernels/gradient_sums.h"
#include "kernels/potential.h"

#ifdef OTFLOW_TENSOR_CORES
#include "kernels/mma/jacobian_adjoint.h"
#else
#include "kernels/fma/jacobian_adjoint.h"
#endif

namespace otflow::OTFLOW_TARGET {

template <class T> struct CotangentTiles {
  GradientSums<T> sums;
  int queue_capacity;
  T *laplacian_bar; // lambda
  Tile<T> point_bar, state_bar;
  TileArray<T> slope_bars; // r_i: the part of the cotangent of sigma'(a_i) that comes from J_i
  Tile<T> input_addend_bar, context_bar;
  // These hold `queue_capacity` rows, like the retained tiles of `NetworkTiles`.
  Tile<T> gradient_bar;             // v
  Tile<T> input_layer_bar;          // of [a_0, A s]
  TileArray<T> preactivation_bars;  // of a_i, at index i - 1
  TileArray<T> state_gradient_bars; // of z_(i+1)

  OTFLOW_HOST_DEVICE CotangentTiles(const Sizes<T> &sizes, const LaunchPlan &plan, T *sums_memory,
                                    Arena &arena)
      : sums(sizes, sums_memory), queue_capacity(plan.queue_capacity) {
    laplacian_bar = arena.allocate_array<T>(plan.rows_per_tile);
    point_bar = arena.allocate_tile<T>(plan.rows_per_tile, sizes.point_width);
    state_bar = arena.allocate_tile<T>(plan.rows_per_tile, sizes.hidden_width);
    slope_bars = arena.allocate_tiles<T>(sizes.layer_count, plan.rows_per_tile, sizes.hidden_width);
    input_addend_bar = arena.allocate_tile<T>(sizes.context_width ? plan.rows_per_tile : 0,
                                              sizes.input_layer_width);
    context_bar = arena.allocate_tile<T>(plan.rows_per_tile, sizes.context_width);
    gradient_bar = arena.allocate_tile<T>(queue_capacity, sizes.point_width);
    input_layer_bar = arena.allocate_tile<T>(queue_capacity, sizes.input_layer_width);
    preactivation_bars =
        arena.allocate_tiles<T>(sizes.get_residual_count(), queue_capacity, sizes.hidden_width);
    state_gradient_bars =
        arena.allocate_tiles<T>(sizes.layer_count, queue_capacity, sizes.hidden_width);
  }
};

// Like `AdjointEvaluator::backpropagate_constant_terms`, but each row has its own directions.
template <class T>
OTFLOW_NOINLINE void backpropagate_masked_terms(ThreadGroup &group, const PackedWeights<T> &weights,
                                                const NetworkTiles<T> &tiles,
                                                const CotangentTiles<T> &bars, int row_count) {
  const int d = weights.sizes.feature_count, m = weights.sizes.hidden_width;
  const T *lambda = bars.laplacian_bar;
  const Tile<T> mask = tiles.mask, norm_bar = bars.state_bar; // twice the cotangent of S_0
  group.for_each_vector<T>(
      row_count, m, [=, slopes = tiles.slopes[0], z = tiles.state_gradients[0]](int r, int c) {
        norm_bar(r, c) = compute_curvature<T>(slopes(r, c)) * z(r, c) * (2 * lambda[r]);
      });
  group.for_each_vector<T>(
      d, m, [=, sums = bars.sums.directions, directions = weights.directions](int k, int c) {
        Vector<T> sum{};
        for (int r = 0; r < row_count; ++r)
          sum += norm_bar(r, c) * mask[r][k];
        sums(k, c) += sum * directions(k, c);
      });
  group.for_each_vector<T>(1, d, [=, trace_bar = bars.sums.quadratic_trace](int, int c) {
    Vector<T> sum{};
    for (int r = 0; r < row_count; ++r)
      sum += mask(r, c) * lambda[r];
    trace_bar(0, c) += sum;
  });
}

// The weight gradient is a sum of outer products over rows. Adding a few rows at a time would be
// bound by memory traffic on the sums, so evaluations append their operands to a queue, which
// `flush_queue` adds with one GEMM for each term.
template <class T> struct AdjointEvaluator : Evaluator<T> {
  using V = Vector<T>;
  using Base = Evaluator<T>;
  using Base::get_state_gradient, Base::tiles, Base::row_count, Base::queue_offset, Base::group,
      Base::weights;

  const CotangentTiles<T> &bars;

  OTFLOW_INLINE Tile<T> get_gradient_bar() const { return bars.gradient_bar.slice(queue_offset); }

  OTFLOW_INLINE void begin_tile(int tile_row_count) {
    row_count = tile_row_count;
    if (weights.sizes.context_width)
      zero_tile(group, bars.input_addend_bar, row_count, weights.sizes.input_layer_width);
  }

  // Must be called before `get_point()` is written.
  OTFLOW_INLINE void flush_queue_if_full() {
    if (queue_offset + row_count > bars.queue_capacity)
      flush_queue();
  }

  // Computes `point_bar` from `get_gradient_bar()` and, with a trace, `laplacian_bar`, and appends
  // the evaluation to the queue. `evaluate_network` must have been called.
  template <bool MayTrace = true>
  OTFLOW_DEVICE void backpropagate(const JacobianTiles<T> &jacobian,
                                   ActivationCache<const T> cache) {
    const bool has_trace = MayTrace && jacobian.capacity;
    if (has_trace) {
      backpropagate_jacobian(
          jacobian, cache, [evaluator = Base(*this), lambda = bars.laplacian_bar](int layer) {
            return [lambda, slopes = evaluator.tiles.slopes[layer],
                    z = evaluator.get_state_gradient(layer),
                    h = evaluator.weights.sizes.residual_scale](int r, int c) {
              return compute_curvature<T>(slopes(r, c)) * z(r, c) * (2 * h * lambda[r]);
            };
          });
      backpropagate_constant_terms();
    }
    backpropagate_layers(jacobian, has_trace, has_trace);
  }

  // Sweep 1: computes each S_i and backpropagates its cotangent to `slope_bars` and the weights.
  // make_reader(i) returns a function of (r, c) that gives twice that cotangent.
  template <class MakeReader>
  OTFLOW_DEVICE void backpropagate_jacobian(const JacobianTiles<T> &jacobian,
                                            ActivationCache<const T> cache,
                                            MakeReader make_reader) const {
    for (int layer = 0; layer < weights.sizes.layer_count; ++layer)
      zero_tile(group, bars.slope_bars[layer], row_count, weights.sizes.hidden_width);
    backpropagate_squared_norms(group, weights, tiles, row_count, jacobian, cache, bars.sums,
                                bars.slope_bars, make_reader);
  }

  // Backpropagates `laplacian_bar` to S_0 and the trace of Q, which are constant along a path.
  OTFLOW_DEVICE void backpropagate_constant_terms() const {
    if (weights.sizes.is_masked)
      return backpropagate_masked_terms(group, weights, tiles, bars, row_count);
    const int m = weights.sizes.hidden_width, point_count = row_count;
    const T *lambda = bars.laplacian_bar;
    // Twice the cotangent of S_0. It borrows row 0 of `state_bar`.
    const Tile<T> norm_bar = bars.state_bar;
    group.template for_each_vector<T>(1, m,
                                      [=, slopes = tiles.slopes[0], z = get_state_gradient(0),
                                       trace_bar = bars.sums.quadratic_trace](int, int c) {
                                        V sum{};
                                        for (int r = 0; r < point_count; ++r)
                                          sum += compute_curvature<T>(slopes(r, c)) * z(r, c) *
                                                 (2 * lambda[r]);
                                        norm_bar(0, c) = sum;
                                        if (c == 0) {
                                          T total = 0;
                                          for (int r = 0; r < point_count; ++r)
                                            total += lambda[r];
                                          trace_bar.data[0] += total;
                                        }
                                      });
    group.template for_each_vector<T>(
        weights.sizes.direction_count, m,
        [=, sums = bars.sums.directions, directions = weights.directions](int k, int c) {
          sums(k, c) += norm_bar(0, c) * directions(k, c);
        });
  }

  // Sweeps 2 and 3: computes `point_bar` from `get_gradient_bar()`, from `laplacian_bar` times S_i
  // if `has_trace`, and from `slope_bars` if `has_slope_bars`. Appends the evaluation to the queue.
  OTFLOW_DEVICE void backpropagate_layers(const JacobianTiles<T> &jacobian, bool has_trace,
                                          bool has_slope_bars) {
    backpropagate_gradient(jacobian, has_trace, has_slope_bars);
    backpropagate_network(weights.sizes.get_residual_count());
    queue_offset += row_count;
  }

  // Computes `point_bar` from `slope_bars` alone, after `run_hidden_layers`. Most terms of the
  // queue would be zero, so the others are added to the sums at once.
  OTFLOW_DEVICE void backpropagate_slopes() const {
    const Sizes<T> &sizes = weights.sizes;
    const int m = sizes.hidden_width, layer_count = sizes.get_residual_count();
    zero_tile(group, get_preactivation_bar(0).slice(0, sizes.linear_unit_offset), row_count,
              sizes.input_layer_width - sizes.linear_unit_offset);
    for (int layer = 0; layer < layer_count; ++layer)
      group.template for_each_vector<T>(
          row_count, m,
          [a_bar = get_preactivation_bar(layer), slopes = tiles.slopes[layer],
           slope_bar = bars.slope_bars[layer]](int r, int c) {
            a_bar(r, c) = slope_bar(r, c) * compute_curvature<T>(slopes(r, c));
          });
    backpropagate_network(layer_count - 1);
    for (int layer = 0; layer < layer_count; ++layer) {
      const Tile<T> a_bar = get_preactivation_bar(layer);
      add_outer_products(group,
                         layer ? bars.sums.residual_weights[layer - 1] : bars.sums.input_layer,
                         a_bar, layer ? this->get_state(layer - 1) : this->get_point(), m,
                         layer ? m : sizes.point_width, row_count);
      add_outer_products(group, layer ? bars.sums.residual_biases[layer - 1] : bars.sums.input_bias,
                         weights.ones, a_bar, 1, m, row_count);
    }
  }

  // Computes `context_bar` and adds the gradient of the context's weights.
  OTFLOW_DEVICE void end_tile() const {
    const Sizes<T> &sizes = weights.sizes;
    if (!sizes.context_width)
      return;
    add_outer_products(group, bars.sums.context, bars.input_addend_bar, tiles.context,
                       sizes.input_layer_width, sizes.context_width, row_count);
    multiply_weights(group, bars.context_bar, Tile<T>{}, bars.input_addend_bar,
                     weights.context.backward, row_count, sizes.context_width,
                     sizes.input_layer_width);
  }

  // Adds the queued rows to the gradient sums.
  OTFLOW_DEVICE void flush_queue() {
    if (queue_offset == 0)
      return;
    const Sizes<T> &sizes = weights.sizes;
    const GradientSums<T> &sums = bars.sums;
    const int m = sizes.hidden_width;
    add_outer_products(group, sums.input_layer, tiles.input_layer, bars.gradient_bar,
                       sizes.input_gradient_units, sizes.point_width, queue_offset);
    add_outer_products(group, sums.input_layer, bars.input_layer_bar, tiles.point,
                       sizes.input_layer_width, sizes.point_width, queue_offset);
    add_outer_products(group, sums.input_bias, weights.ones, bars.input_layer_bar, 1, m,
                       queue_offset);
    add_outer_products(group, sums.linear, weights.ones, bars.gradient_bar, 1, sizes.point_width,
                       queue_offset);
    add_outer_products(group, sums.output, weights.ones,
                       bars.state_gradient_bars[sizes.get_residual_count()], 1, m, queue_offset);
    for (int i = 0; i < sizes.get_residual_count(); ++i) {
      add_outer_products(group, sums.residual_weights[i], tiles.deltas[i],
                         bars.state_gradient_bars[i], m, m, queue_offset);
      add_outer_products(group, sums.residual_weights[i], bars.preactivation_bars[i],
                         tiles.states[i], m, m, queue_offset);
      add_outer_products(group, sums.residual_biases[i], weights.ones, bars.preactivation_bars[i],
                         1, m, queue_offset);
    }
    queue_offset = 0;
  }

private:
  OTFLOW_INLINE Tile<T> get_preactivation_bar(int layer) const {
    return (layer ? bars.preactivation_bars[layer - 1] : bars.input_layer_bar).slice(queue_offset);
  }

  // Sweep 2, from layer 0 to layer M: the adjoint of the gradient's computation. Sets each
  // preactivation's cotangent to the part that comes from sigma'(a_i).
  OTFLOW_DEVICE void backpropagate_gradient(const JacobianTiles<T> &jacobian, bool has_trace,
                                            bool has_slope_bars) const {
    const Sizes<T> &sizes = weights.sizes;
    const Tile<T> v = get_gradient_bar();
    this->apply_mask(v);
    multiply_weights(group, get_preactivation_bar(0), Tile<T>{}, v, weights.input_layer.forward,
                     row_count, sizes.input_gradient_units, sizes.point_width);
    if (!sizes.is_factored)
      group.template for_each_vector<T>(
          row_count, sizes.point_width,
          [=, linear_units_bar = get_preactivation_bar(0).slice(0, sizes.linear_unit_offset)](
              int r, int c) { linear_units_bar(r, c) = v(r, c); });
    for (int layer = 0; layer < sizes.layer_count; ++layer) {
      // `a_bar` holds the cotangent of g_i until `update_bars` overwrites it.
      const Tile<T> a_bar = get_preactivation_bar(layer), slopes = tiles.slopes[layer],
                    z = get_state_gradient(layer);
      const Tile<T> z_bar = bars.state_gradient_bars[layer].slice(queue_offset);
      const Tile<T> previous_z_bar =
          bars.state_gradient_bars[max(layer - 1, 0)].slice(queue_offset);
      const T h = sizes.get_layer_scale(layer);
      if (layer)
        multiply_weights(group, a_bar, Tile<T>{}, previous_z_bar,
                         weights.get_residual(layer).forward, row_count, sizes.hidden_width,
                         sizes.hidden_width);
      // `trace_term` is h_i lambda S_i, and `jacobian_term` is r_i.
      const auto update_bars = [=](int r, int c, V trace_term, V jacobian_term) {
        const V slope = slopes(r, c), curvature = compute_curvature<T>(slope),
                g_term = a_bar(r, c) * h;
        z_bar(r, c) =
            g_term * slope + trace_term * curvature + (layer ? previous_z_bar(r, c) : V{});
        a_bar(r, c) = ((g_term - trace_term * slope * T(2)) * z(r, c) + jacobian_term) * curvature;
      };
      if (has_trace)
        group.template for_each_vector<T>(
            row_count, sizes.hidden_width,
            [=, squared_norms = this->get_squared_norms(jacobian, layer),
             lambda = bars.laplacian_bar, slope_bar = bars.slope_bars[layer]](int r, int c) {
              update_bars(r, c, squared_norms(r, c) * (h * lambda[r]),
                          has_slope_bars ? slope_bar(r, c) : V{});
            });
      else
        group.template for_each_vector<T>(row_count, sizes.hidden_width,
                                          [=](int r, int c) { update_bars(r, c, V{}, V{}); });
    }
  }

  // Sweep 3, from `last_layer` to layer 0: the adjoint of the ResNet's forward pass.
  OTFLOW_DEVICE void backpropagate_network(int last_layer) const {
    const Sizes<T> &sizes = weights.sizes;
    const Tile<T> u_bar = bars.state_bar;
    for (int layer = last_layer - 1; layer >= 0; --layer) {
      multiply_weights(group, u_bar, layer + 1 < last_layer ? u_bar : Tile<T>{},
                       get_preactivation_bar(layer + 1), weights.get_residual(layer + 1).backward,
                       row_count, sizes.hidden_width, sizes.hidden_width);
      group.template for_each_vector<T>(row_count, sizes.hidden_width,
                                        [=, a_bar = get_preactivation_bar(layer),
                                         slopes = tiles.slopes[layer],
                                         h = sizes.get_layer_scale(layer)](int r, int c) {
                                          a_bar(r, c) += slopes(r, c) * u_bar(r, c) * h;
                                        });
    }
    const Tile<T> input_layer_bar = get_preactivation_bar(0);
    multiply_weights(group, bars.point_bar, Tile<T>{}, input_layer_bar,
                     weights.input_layer.backward, row_count, sizes.point_width,
                     sizes.input_layer_width);
    if (sizes.context_width)
      group.template for_each_vector<T>(row_count, sizes.input_layer_width,
                                        [=, addend_bar = bars.input_addend_bar](int r, int c) {
                                          addend_bar(r, c) += input_layer_bar(r, c);
                                        });
  }
};

// The scratch memory that every adjoint job needs for each worker.
template <class T> struct AdjointScratch {
  JacobianTiles<T> jacobian;
  NetworkTiles<T> network;
  CotangentTiles<T> bars;
  bool *is_active; // false for a row that must not contribute to the weight gradient

  OTFLOW_HOST_DEVICE AdjointScratch(const PackedWeights<T> &weights, const LaunchPlan &plan,
                                    T *sums_memory, Arena &arena)
      : jacobian(weights.sizes, plan, true, arena),
        network(weights, plan.rows_per_tile, plan.queue_capacity, arena),
        bars(weights.sizes, plan, sums_memory, arena),
        is_active(arena.allocate_array<bool>(plan.rows_per_tile)) {}
};

// Returns true if `row` of `array` has a non-zero entry. A null `array` is all zero.
template <class T> OTFLOW_INLINE bool has_nonzero(const T *array, Index row, Index column_count) {
  bool is_found = false;
  for (Index i = 0; array && i < column_count && !is_found; ++i)
    is_found = array[row * column_count + i] != 0;
  return is_found;
}

} // namespace otflow::OTFLOW_TARGET
