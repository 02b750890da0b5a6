// The gradient and Laplacian of the potential at a tile of points. See "Forward" in
// docs/kernels.md.
//
// kernels/fma/jacobian.h and kernels/mma/jacobian.h each define `JacobianTiles<T>`, and
// `compute_squared_norms`, which sets its `squared_norms` from the slopes and the mask.
#pragma once

#include "common/activation.h"
#include "kernels/activation_cache.h"

#ifdef OTFLOW_TENSOR_CORES
#include "kernels/mma/jacobian.h"
#else
#include "kernels/fma/jacobian.h"
#endif

#include <type_traits>

namespace otflow::OTFLOW_TARGET {

// The tiles of one network evaluation. Layer i is at index i, unless stated otherwise.
template <class T> struct NetworkTiles : JacobianInputs<T> {
  Tile<T> point;                // (x, t)
  Tile<T> gradient;             // grad Phi, with 0 in the held coordinates
  Tile<T> input_layer;          // [a_0, A s], overwritten by [g_0, A s]
  TileArray<T> states;          // u_i, for i < M
  TileArray<T> deltas;          // g_i = h sigma'(a_i) z_(i+1), at index i - 1
  TileArray<T> state_gradients; // z_(i+1), for i < M
  Tile<T> context;              // y
  Tile<T> input_addend;         // b_0 plus the context's contribution to `input_layer`
  Tile<T> input_squared_norms;  // S_0

  // The tiles that the weight gradient needs hold `retained_rows` rows. Without an adjoint or an
  // activation cache it is 0, and those tiles may alias each other.
  OTFLOW_HOST_DEVICE NetworkTiles(const PackedWeights<T> &weights, int row_count, int retained_rows,
                                  Arena &arena) {
    const Sizes<T> &sizes = weights.sizes;
    gradient = arena.allocate_tile<T>(row_count, sizes.point_width);
    this->slopes = arena.allocate_tiles<T>(sizes.layer_count, row_count, sizes.hidden_width);
    state_gradients =
        arena.allocate_tiles<T>(sizes.get_residual_count(), row_count, sizes.hidden_width);
    context = arena.allocate_tile<T>(row_count, sizes.context_width);
    input_addend = sizes.context_width ? arena.allocate_tile<T>(row_count, sizes.input_layer_width)
                                       : weights.input_bias;
    point = arena.allocate_tile<T>(max(row_count, retained_rows), sizes.point_width);
    input_layer = arena.allocate_tile<T>(max(row_count, retained_rows), sizes.input_layer_width);
    states = arena.allocate_tiles<T>(sizes.get_residual_count(), max(row_count, retained_rows),
                                     sizes.hidden_width, retained_rows > 0);
    // Unless they are retained, the states are no longer needed when `deltas` is written.
    deltas = retained_rows ? arena.allocate_tiles<T>(sizes.get_residual_count(), retained_rows,
                                                     sizes.hidden_width)
                           : states;
    // Without a mask, these two are the same in every row.
    this->mask = sizes.is_masked ? arena.allocate_tile<T>(row_count, sizes.point_width)
                                 : weights.spatial_mask;
    input_squared_norms = sizes.is_masked && weights.has_trace
                              ? arena.allocate_tile<T>(row_count, sizes.hidden_width)
                              : weights.input_squared_norms;
  }
};

// Sets each row of `mask` from the context at get_context(r).
template <class T, class GetContext>
OTFLOW_INLINE void fill_mask(ThreadGroup &group, const Sizes<T> &sizes, Tile<T> mask, int row_count,
                             GetContext get_context) {
  fill_tile(group, mask, row_count, sizes.point_width, [=, &sizes](int r, int c) {
    return T(c < sizes.feature_count && sizes.is_moving(get_context(r), 0, c));
  });
}

// Sets `tiles.mask` from `tiles.context`, and sums S_0 over its directions.
template <class T>
OTFLOW_NOINLINE void load_mask(ThreadGroup &group, const PackedWeights<T> &weights,
                               const NetworkTiles<T> &tiles, int row_count) {
  const int d = weights.sizes.feature_count;
  fill_mask(group, weights.sizes, tiles.mask, row_count,
            [context = tiles.context](int r) { return context[r]; });
  if (weights.has_trace)
    group.for_each_vector<T>(row_count, weights.sizes.hidden_width,
                             [d, mask = tiles.mask, directions = weights.directions,
                              squared_norms = tiles.input_squared_norms](int r, int c) {
                               Vector<T> sum{};
                               for (int k = 0; k < d; ++k)
                                 sum += directions(k, c) * (directions(k, c) * mask[r][k]);
                               squared_norms(r, c) = sum;
                             });
}

// Returns the trace of Q over the coordinates that the first row of `mask` selects.
template <class T>
OTFLOW_INLINE T compute_quadratic_trace(const PackedWeights<T> &weights, Tile<T> mask) {
  Vector<T> sum{};
  for (int column = 0; column < weights.sizes.point_width; column += lane_count<T>)
    sum += weights.quadratic_diagonal(0, column) * mask(0, column);
  return sum_lanes<T>(sum);
}

// Returns the trace of Q's spatial block.
template <class T> OTFLOW_INLINE T compute_quadratic_trace(const PackedWeights<T> &weights) {
  return compute_quadratic_trace(weights, weights.spatial_mask);
}

// Evaluates the potential at `row_count` points, which start at row `queue_offset` of the retained
// tiles. The caller fills `get_point()`, calls `load_context` and `evaluate_network`, and then
// `compute_input_gradient`, or `propagate_jacobian` and `compute_laplacian`, or both.
template <class T> struct Evaluator {
  using V = Vector<T>;

  ThreadGroup &group;
  const PackedWeights<T> &weights;
  const NetworkTiles<T> &tiles;
  int row_count;
  int queue_offset = 0;

  OTFLOW_INLINE Tile<T> get_point() const { return tiles.point.slice(queue_offset); }
  OTFLOW_INLINE Tile<T> get_state(int layer) const {
    return tiles.states[layer].slice(queue_offset);
  }
  OTFLOW_INLINE Tile<T> get_delta(int layer) const {
    return (layer ? tiles.deltas[layer - 1] : tiles.input_layer).slice(queue_offset);
  }
  // Returns z_(layer + 1).
  OTFLOW_INLINE Tile<T> get_state_gradient(int layer) const {
    return layer == weights.sizes.get_residual_count() ? weights.output
                                                       : tiles.state_gradients[layer];
  }

  // Copies the rows at `points` to `get_point()`.
  OTFLOW_INLINE void load_points(const T *points) const {
    const int point_width = weights.sizes.point_width;
    // value + value * 0 turns an infinite input into NaN, which then reaches every output.
    fill_tile(group, get_point(), row_count, point_width, [=](int r, int c) {
      const T value = points[Index(r) * point_width + c];
      return value + value * 0;
    });
  }

  // Sets the context to get_value(r, c), and computes the tiles that depend only on it.
  template <class GetValue> OTFLOW_INLINE void load_context(GetValue get_value) const {
    const Sizes<T> &sizes = weights.sizes;
    if (!sizes.context_width)
      return;
    fill_tile(group, tiles.context, row_count, sizes.context_width, get_value);
    multiply_weights(group, tiles.input_addend, weights.input_bias, tiles.context,
                     weights.context.forward, row_count, sizes.input_layer_width,
                     sizes.context_width);
    if (sizes.is_masked)
      load_mask(group, weights, tiles, row_count);
  }

  // Zeroes the held coordinates of `tile`, whose columns are (x, t).
  OTFLOW_INLINE void apply_mask(Tile<T> tile) const {
    if (weights.sizes.is_masked)
      group.for_each_vector<T>(row_count, weights.sizes.point_width,
                               [=, mask = tiles.mask, time_mask = weights.time_mask](int r, int c) {
                                 tile(r, c) = tile(r, c) * (mask(r, c) + time_mask(0, c));
                               });
  }

  // Runs the ResNet forward through all layers but the last, which is all that the Jacobian needs.
  OTFLOW_DEVICE void run_hidden_layers() const {
    const Sizes<T> &sizes = weights.sizes;
    apply_layer(group, get_delta(0), tiles.input_addend, get_point(), weights.input_layer.forward,
                row_count, sizes.input_layer_width, sizes.point_width, sizes.hidden_width,
                [u = get_state(0), slopes = tiles.slopes[0]](int r, int c, V value, V slope) {
                  u(r, c) = value;
                  slopes(r, c) = slope;
                });
    for (int layer = 1; layer < sizes.get_residual_count(); ++layer)
      apply_residual_layer(layer, [u = get_state(layer), previous_u = get_state(layer - 1),
                                   slopes = tiles.slopes[layer],
                                   h = sizes.residual_scale](int r, int c, V value, V slope) {
        u(r, c) = value * h + previous_u(r, c);
        slopes(r, c) = slope;
      });
  }

  // Calls store(r, c, sigma(a_layer), sigma'(a_layer)).
  template <class Store> OTFLOW_INLINE void apply_residual_layer(int layer, Store store) const {
    const int m = weights.sizes.hidden_width;
    apply_layer(group, tiles.slopes[layer], weights.residual_biases[layer - 1],
                get_state(layer - 1), weights.get_residual(layer).forward, row_count, m, m, m,
                store);
  }

  // Runs the ResNet forward, then backpropagates w'u_M down to z_1 and g_0. Calls
  // observe(r, c, sigma(a_M)) while u_(M-1) is still in its tile.
  template <class Observe> OTFLOW_DEVICE void run_network(Observe observe) const {
    const int m = weights.sizes.hidden_width, last_layer = weights.sizes.get_residual_count();
    run_hidden_layers();
    apply_residual_layer(last_layer,
                         [observe, g = get_delta(last_layer), slopes = tiles.slopes[last_layer],
                          w = weights.output,
                          h = weights.sizes.residual_scale](int r, int c, V value, V slope) {
                           observe(r, c, value);
                           slopes(r, c) = slope;
                           g(r, c) = slope * (w(0, c) * h);
                         });
    for (int layer = last_layer - 1; layer >= 0; --layer) {
      multiply_weights(group, get_state_gradient(layer), get_state_gradient(layer + 1),
                       get_delta(layer + 1), weights.get_residual(layer + 1).backward, row_count, m,
                       m);
      compute_delta(layer);
    }
  }

  OTFLOW_INLINE void run_network() const {
    run_network([](int, int, V) {});
  }

  OTFLOW_INLINE void compute_delta(int layer) const {
    group.for_each_vector<T>(row_count, weights.sizes.hidden_width,
                             [g = get_delta(layer), slopes = tiles.slopes[layer],
                              z = get_state_gradient(layer),
                              h = weights.sizes.get_layer_scale(layer)](int r, int c) {
                               g(r, c) = slopes(r, c) * z(r, c) * h;
                             });
  }

  // Reads the network's values from a const `cache`; otherwise computes them, and writes them to
  // `cache` if there is one.
  template <class U> OTFLOW_DEVICE void evaluate_network(ActivationCache<U> cache) const {
    constexpr bool is_reading = std::is_const_v<U>;
    if (!is_reading || !cache.data)
      run_network();
    if (!cache.data)
      return;
    const Sizes<T> &sizes = weights.sizes;
    Index offset = 0;
    for (int layer = 0; layer < sizes.layer_count; ++layer) {
      const Tile<T> slopes = tiles.slopes[layer], z = get_state_gradient(layer);
      // The last layer has only `slopes`.
      for (int i = 0; i < (layer < sizes.get_residual_count() ? 3 : 1);
           ++i, offset += sizes.cache_vector_size)
        transfer_tile(group, cache, offset, i == 0 ? slopes : (i == 1 ? z : get_state(layer)),
                      row_count, sizes.hidden_width);
      if constexpr (is_reading)
        compute_delta(layer);
    }
    transfer_tile(group, cache, offset, get_delta(0).slice(0, sizes.linear_unit_offset), row_count,
                  sizes.input_layer_width - sizes.linear_unit_offset);
  }

  // Sets `tiles.gradient` to K_0' g_0 + Q s + `linear`, and applies the mask.
  OTFLOW_DEVICE void compute_input_gradient() const {
    const Sizes<T> &sizes = weights.sizes;
    const Tile<T> gradient = tiles.gradient,
                  linear_units = get_delta(0).slice(0, sizes.linear_unit_offset);
    multiply_weights(group, gradient, weights.linear, get_delta(0), weights.input_layer.backward,
                     row_count, sizes.point_width, sizes.input_gradient_units);
    if (!sizes.is_factored)
      group.for_each_vector<T>(row_count, sizes.point_width,
                               [=](int r, int c) { gradient(r, c) += linear_units(r, c); });
    apply_mask(gradient);
  }

  OTFLOW_INLINE Tile<T> get_squared_norms(const JacobianTiles<T> &jacobian, int layer) const {
    return layer ? jacobian.squared_norms[layer - 1] : tiles.input_squared_norms;
  }

  OTFLOW_DEVICE void propagate_jacobian(const JacobianTiles<T> &jacobian,
                                        ActivationCache<T> cache) const {
    compute_squared_norms(group, weights, tiles, row_count, jacobian, cache);
  }

  // Returns a function of (r, c) that gives the Laplacian's terms of `layer`, without h_i.
  OTFLOW_INLINE auto make_term_reader(const JacobianTiles<T> &jacobian, int layer) const {
    return [slopes = tiles.slopes[layer], z = get_state_gradient(layer),
            squared_norms = get_squared_norms(jacobian, layer)](int r, int c) {
      return compute_curvature<T>(slopes(r, c)) * z(r, c) * squared_norms(r, c);
    };
  }

  // Returns Q's term of the Laplacian of row `r`, which is `unmasked_trace` without a mask.
  OTFLOW_INLINE T get_quadratic_trace(int r, T unmasked_trace) const {
    return weights.sizes.is_masked ? compute_quadratic_trace(weights, tiles.mask.slice(r))
                                   : unmasked_trace;
  }

  // Sets `jacobian.laplacian`. All directions must have been propagated.
  OTFLOW_DEVICE void compute_laplacian(const JacobianTiles<T> &jacobian, T quadratic_trace) const {
    const Sizes<T> &sizes = weights.sizes;
    for (int layer = 0; layer < sizes.layer_count; ++layer)
      group.reduce_rows<T>(row_count, sizes.hidden_width, make_term_reader(jacobian, layer),
                           [=, this, h = sizes.get_layer_scale(layer),
                            laplacian = jacobian.laplacian](int r, T sum) {
                             laplacian[r] =
                                 (layer ? laplacian[r] : get_quadratic_trace(r, quadratic_trace)) +
                                 h * sum;
                           });
  }
};

} // namespace otflow::OTFLOW_TARGET
