// The adjoint of kernels/fma/jacobian.h. kernels/potential_adjoint.h describes the interface.
#pragma once

#include "kernels/fma/jacobian.h"
#include "kernels/gradient_sums.h"

namespace otflow::OTFLOW_TARGET {

// The adjoint of `propagate_directions`. Overwrites each P_i with its cotangent.
template <class T, class MakeReader>
OTFLOW_DEVICE void backpropagate_directions(const JacobianPropagator<T> &propagator,
                                            const GradientSums<T> &sums,
                                            const TileArray<T> &slope_bars, int first_direction,
                                            int direction_count, MakeReader make_reader) {
  using V = Vector<T>;
  ThreadGroup &group = propagator.group;
  const PackedWeights<T> &weights = propagator.weights;
  const JacobianTiles<T> &jacobian = propagator.jacobian;
  const int m = weights.sizes.hidden_width, last_layer = weights.sizes.get_residual_count(),
            point_count = propagator.row_count;
  const T h = weights.sizes.residual_scale;
  const Tile<T> j_bar = jacobian.state_bar;
  for (int layer = last_layer; layer >= 1; --layer) {
    const Tile<T> p = jacobian.preactivations[layer - 1], slopes = propagator.inputs.slopes[layer];
    const Tile<T> slope_bar = slope_bars[layer];
    const auto get_p_scale = make_reader(layer);
    if (layer == last_layer)
      propagator.for_each_direction(direction_count, [=](int k, int r, int c) {
        p(k * point_count + r, c) = p(k * point_count + r, c) * get_p_scale(r, c);
      });
    else
      group.template for_each_vector<T>(point_count, m, [=](int r, int c) {
        const V p_scale = get_p_scale(r, c), j_bar_scale = slopes(r, c) * h;
        V sum{};
        for (int row = r; row < direction_count * point_count; row += point_count) {
          sum += j_bar(row, c) * p(row, c);
          p(row, c) = p_scale * p(row, c) + j_bar_scale * j_bar(row, c);
        }
        slope_bar(r, c) += sum * h;
      });
    const int zero_count =
        propagator.count_leading_zeros(layer, first_direction) / lane_count<T> * lane_count<T>;
    add_outer_products(group, sums.residual_weights[layer - 1].slice(0, zero_count), p,
                       jacobian.states[layer - 1].slice(0, zero_count), m, m - zero_count,
                       direction_count * point_count);
    multiply_weights(group, j_bar, layer < last_layer ? j_bar : Tile<T>{}, p,
                     weights.get_residual(layer).backward, direction_count * point_count, m, m);
  }

  const Tile<T> directions = weights.directions.slice(first_direction),
                slopes = propagator.inputs.slopes[0];
  group.template for_each_vector<T>(point_count, m, [=, slope_bar = slope_bars[0]](int r, int c) {
    V sum = slope_bar(r, c);
    for (int k = 0; k < direction_count; ++k)
      sum += j_bar(k * point_count + r, c) * directions(k, c);
    slope_bar(r, c) = sum;
  });
  group.template for_each_vector<T>(
      direction_count, m,
      [=, direction_sums = sums.directions.slice(first_direction)](int k, int c) {
        V sum{};
        for (int r = 0; r < point_count; ++r)
          sum += j_bar(k * point_count + r, c) * slopes(r, c);
        direction_sums(k, c) += sum;
      });
}

template <class T, class MakeReader>
OTFLOW_INLINE void backpropagate_squared_norms(
    ThreadGroup &group, const PackedWeights<T> &weights, const JacobianInputs<T> &inputs,
    int row_count, const JacobianTiles<T> &jacobian, ActivationCache<const T> cache,
    const GradientSums<T> &sums, const TileArray<T> &slope_bars, MakeReader make_reader) {
  const JacobianPropagator<T> propagator{group, weights, inputs, row_count, jacobian};
  propagator.for_each_pass([&](int first, int count) {
    propagator.propagate_directions(cache, first, count);
    backpropagate_directions(propagator, sums, slope_bars, first, count, make_reader);
  });
}

} // namespace otflow::OTFLOW_TARGET
