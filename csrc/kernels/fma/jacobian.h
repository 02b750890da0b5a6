// The Jacobian in full precision. kernels/potential.h describes the interface.
#pragma once

#include "kernels/activation_cache.h"
#include "kernels/jacobian_inputs.h"

#include <type_traits>

namespace otflow::OTFLOW_TARGET {

// The tiles of the Laplacian. A Jacobian tile holds some columns (directions) of
// each point's Jacobian, transposed: row k * row_count + r is direction k of point r.
template <class T> struct JacobianTiles {
  int capacity; // rows of each Jacobian tile; 0 without a trace
  T *laplacian;
  TileArray<T> states;         // J_i, for i < M
  TileArray<T> preactivations; // P_i, at index i - 1
  TileArray<T> squared_norms;  // S_i = rowsum(P_i^2), at index i - 1
  Tile<T> state_bar;           // the cotangent of J_i, if `is_retained`

  // Unless `is_retained`, all layers alias one tile of `states` and one of `preactivations`.
  OTFLOW_HOST_DEVICE JacobianTiles(const Sizes<T> &sizes, const LaunchPlan &plan, bool is_retained,
                                   Arena &arena)
      : capacity(plan.rows_per_tile * plan.directions_per_pass) {
    const int row_count = capacity ? plan.rows_per_tile : 0;
    laplacian = arena.allocate_array<T>(row_count);
    states = arena.allocate_tiles<T>(sizes.get_residual_count(), capacity, sizes.hidden_width,
                                     is_retained);
    preactivations = arena.allocate_tiles<T>(sizes.get_residual_count(), capacity,
                                             sizes.hidden_width, is_retained);
    squared_norms =
        arena.allocate_tiles<T>(sizes.get_residual_count(), row_count, sizes.hidden_width);
    state_bar = arena.allocate_tile<T>(is_retained ? capacity : 0, sizes.hidden_width);
  }
};

template <class T> struct JacobianPropagator {
  using V = Vector<T>;

  ThreadGroup &group;
  const PackedWeights<T> &weights;
  const JacobianInputs<T> &inputs;
  int row_count;
  const JacobianTiles<T> &jacobian;

  // Returns how many leading entries of J_(layer - 1) are zero in all directions from
  // `first_direction` on, because the QR factor is triangular.
  OTFLOW_INLINE int count_leading_zeros(int layer, int first_direction) const {
    return layer == 1 && weights.sizes.has_qr_factor ? first_direction : 0;
  }

  // Computes J_i and P_i for `direction_count` directions from `first_direction`, and accumulates
  // S_i. If `cache.has_trace`, P_i is written to the cache, or read from a const one.
  template <class U>
  OTFLOW_DEVICE void propagate_directions(ActivationCache<U> cache, int first_direction,
                                          int direction_count) const {
    const int m = weights.sizes.hidden_width, last_layer = weights.sizes.get_residual_count(),
              point_count = row_count;
    const T h = weights.sizes.residual_scale;
    const Tile<T> first_j = jacobian.states[0],
                  directions = weights.directions.slice(first_direction);
    const Tile<T> first_slopes = inputs.slopes[0];
    // A direction that is zero in J_0 is zero in every P_i and in all their cotangents.
    if (weights.sizes.is_masked)
      for_each_direction(direction_count, [=, mask = inputs.mask](int k, int r, int c) {
        first_j(k * point_count + r, c) =
            first_slopes(r, c) * directions(k, c) * mask[r][first_direction + k];
      });
    else
      for_each_direction(direction_count, [=](int k, int r, int c) {
        first_j(k * point_count + r, c) = first_slopes(r, c) * directions(k, c);
      });
    for (int layer = 1; layer <= last_layer; ++layer) {
      const Tile<T> previous_j = jacobian.states[layer - 1], p = jacobian.preactivations[layer - 1];
      if (!std::is_const_v<U> || !cache.has_trace)
        multiply_weights(group, p, Tile<T>{}, previous_j, weights.get_residual(layer).forward,
                         direction_count * point_count, m, m,
                         count_leading_zeros(layer, first_direction));
      for (int k = 0; cache.has_trace && k < direction_count; ++k) {
        const Index index = Index(layer - 1) * weights.sizes.feature_count + first_direction + k;
        transfer_tile(group, cache,
                      weights.sizes.cache_trace_offset + index * weights.sizes.cache_vector_size,
                      p.slice(k * point_count), point_count, m);
      }
      group.for_each_vector<T>(
          point_count, m, [=, squared_norms = jacobian.squared_norms[layer - 1]](int r, int c) {
            V sum = first_direction ? squared_norms(r, c) : V{};
            for (int k = 0; k < direction_count; ++k)
              sum += p(k * point_count + r, c) * p(k * point_count + r, c);
            squared_norms(r, c) = sum;
          });
      if (layer < last_layer)
        for_each_direction(direction_count, [=, slopes = inputs.slopes[layer],
                                             j = jacobian.states[layer]](int k, int r, int c) {
          const int row = k * point_count + r;
          j(row, c) = slopes(r, c) * p(row, c) * h + previous_j(row, c);
        });
    }
  }

  // Calls body(first_direction, direction_count) with as many directions as `jacobian` holds.
  template <class Body> OTFLOW_INLINE void for_each_pass(Body body) const {
    const int total = weights.sizes.direction_count, count = jacobian.capacity / row_count;
    for (int first = 0; first < total && !group.is_cancelled(); first += count)
      body(first, min(count, total - first));
  }

  // Calls body(k, r, c) for each direction k, point r and vector c of hidden units.
  template <class Body>
  OTFLOW_INLINE void for_each_direction(int direction_count, Body body) const {
    group.for_each_vector<T>(direction_count, row_count, weights.sizes.hidden_width, body);
  }
};

template <class T>
OTFLOW_INLINE void compute_squared_norms(ThreadGroup &group, const PackedWeights<T> &weights,
                                         const JacobianInputs<T> &inputs, int row_count,
                                         const JacobianTiles<T> &jacobian,
                                         ActivationCache<T> cache) {
  const JacobianPropagator<T> propagator{group, weights, inputs, row_count, jacobian};
  propagator.for_each_pass(
      [&](int first, int count) { propagator.propagate_directions(cache, first, count); });
}

} // namespace otflow::OTFLOW_TARGET
