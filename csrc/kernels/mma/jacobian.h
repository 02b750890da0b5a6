// The Jacobian on the tensor cores. kernels/potential.h describes the interface.
//
// A pass takes a few directions of some rows through all layers. Each direction is one matrix of
// `RegisterMatrices`, which holds J_i' or P_i'.
#pragma once

#include "kernels/activation_cache.h"
#include "kernels/jacobian_inputs.h"

namespace otflow::OTFLOW_TARGET {

template <class T> struct JacobianTiles {
  // The vectors of one `RegisterMatrices`, in all threads.
  static constexpr int saved_size = 2 * WarpLayout::forward_fragments * threads_per_block;
  // The queues of all layers together hold at least this many slabs of each factor.
  static constexpr int total_queue_slabs = 64;

  int capacity; // the most directions of a pass; 0 without a trace
  T *laplacian;
  TileArray<T> squared_norms; // S_i = rowsum(P_i^2), at index i - 1
  // The others are in global memory. A thread reads only what it saved itself.
  FloatVector *saved_state;          // J_i, for 0 < i < M - 1
  FloatVector *saved_preactivations; // P_i and then the cotangent of J_i, for i < M, at index i - 1
  int queue_capacity;                // slabs of each layer
  SlabOperand state_queue, preactivation_bar_queue; // the factors of the gradient of K_i

  OTFLOW_HOST_DEVICE JacobianTiles(const Sizes<T> &sizes, const LaunchPlan &plan, bool is_retained,
                                   Arena &arena)
      : capacity(plan.directions_per_pass) {
    const int row_count = capacity ? plan.rows_per_tile : 0,
              residual_count = capacity ? sizes.get_residual_count() : 0;
    laplacian = arena.allocate_array<T>(row_count);
    squared_norms = arena.allocate_tiles<T>(residual_count, row_count, sizes.hidden_width);
    saved_state = arena.allocate_global_array<FloatVector>(residual_count > 2 ? saved_size : 0);
    const int retained_count = is_retained ? residual_count : 0;
    saved_preactivations =
        arena.allocate_global_array<FloatVector>(max(retained_count - 1, 0) * saved_size);
    queue_capacity = max(WarpLayout(sizes.hidden_width).team_count * capacity,
                         total_queue_slabs / sizes.get_residual_count());
    state_queue = {nullptr, ceil_div(sizes.hidden_width, 4)};
    const Index queue_size = state_queue.get_offset(retained_count * queue_capacity);
    state_queue.data = arena.allocate_global_array<Fragment>(queue_size);
    preactivation_bar_queue = {arena.allocate_global_array<Fragment>(queue_size),
                               state_queue.vector_count};
  }
};

template <class T, int Tiles, int Fragments> struct JacobianPass {
  using Matrices = RegisterMatrices<Tiles, Fragments>;
  using Column = typename Matrices::Column;
  static constexpr int capacity = Matrices::capacity;

  const PackedWeights<T> &weights;
  const JacobianInputs<T> &inputs;
  const JacobianTiles<T> &jacobian;
  int first_direction;
  bool is_split;
  Matrices matrices;

  // Calls body(pass) for all rows and directions.
  template <class Body>
  OTFLOW_INLINE static void
  for_each_pass(const PackedWeights<T> &weights, const JacobianInputs<T> &inputs,
                const JacobianTiles<T> &jacobian, int row_count, Body body) {
    const int m = weights.sizes.hidden_width, total = weights.sizes.direction_count;
    const bool is_split = weights.sizes.has_split_traces || *weights.has_cancellation;
    const int count = min(jacobian.capacity, capacity >> is_split);
    OTFLOW_UNROLL_BY(1) for (int row = 0; row < row_count; row += WarpLayout(m).get_row_count()) {
      OTFLOW_UNROLL_BY(1) for (int first = 0; first < total; first += count) {
        JacobianPass pass{weights,  inputs,
                          jacobian, first,
                          is_split, Matrices(m, row, row_count, min(count, total - first))};
        body(pass);
      }
    }
  }

  // Returns this thread's first saved vector at `position`. Those of the other directions follow
  // `threads_per_block` apart.
  OTFLOW_INLINE static FloatVector *get_saved(FloatVector *buffer, VectorPosition position) {
    return buffer + position.index * capacity * threads_per_block + get_thread_index();
  }

  // Saves all matrices in `buffer`.
  OTFLOW_INLINE void save_matrices(FloatVector *buffer) {
    matrices.for_each_position([=](VectorPosition position, const Column &column) {
      FloatVector *saved = get_saved(buffer, position);
      OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) saved[k * threads_per_block] = column[k];
    });
  }

  // Returns a function of (position, k) that gives direction k of the pass, or 0 if there is none.
  // A caller must multiply it by 0 at an invalid position.
  OTFLOW_INLINE auto make_direction_reader() const {
    return [directions = weights.directions.slice(first_direction),
            count = matrices.matrix_count](VectorPosition position, int k) {
      const FloatVector *first = &directions(0, position.is_valid ? position.c : 0);
      return k < count ? load_constant(first + k * (directions.stride / 4)) : FloatVector{};
    };
  }

  // Leaves P_M in `matrices`, and accumulates each S_i. Calls on_state(i) while `matrices` holds
  // J_(i-1), and on_preactivation(i) while it holds P_i for i < M.
  template <class OnState, class OnPreactivation>
  OTFLOW_INLINE void propagate(OnState on_state, OnPreactivation on_preactivation) {
    const int last_layer = weights.sizes.get_residual_count();
    matrices.for_each_position(
        [load_direction = make_direction_reader(),
         first_slopes = inputs.slopes[0]](VectorPosition position, Column &column) {
          const FloatVector slope = position.load(first_slopes);
          OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) column[k] =
              slope * load_direction(position, k);
        });
    OTFLOW_UNROLL_BY(1) for (int layer = 1;; ++layer) {
      if (weights.sizes.is_masked)
        apply_mask();
      on_state(layer);
      matrices.multiply(weights.get_residual(layer).forward.packed, is_split);
      const Tile<T> squared_norms = jacobian.squared_norms[layer - 1];
      matrices.for_each_position([&](VectorPosition position, const Column &column) {
        FloatVector sum = first_direction ? position.load(squared_norms) : FloatVector{};
        OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) sum += column[k] * column[k];
        position.store(squared_norms, sum);
      });
      if (layer == last_layer)
        break;
      on_preactivation(layer);
      advance_state(layer);
    }
  }

private:
  // Zeroes each row's held directions of J_i. They are then zero in P_(i+1) and in its cotangent.
  OTFLOW_INLINE void apply_mask() {
    matrices.for_each_position(
        [mask = inputs.mask.slice(0, first_direction),
         count = matrices.matrix_count](VectorPosition position, Column &column) {
          OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) column[k] =
              column[k] * (position.is_valid && k < count ? mask[position.r][k] : T(0));
        });
  }

  // Replaces P_layer with J_layer.
  OTFLOW_INLINE void advance_state(int layer) {
    const T h = weights.sizes.residual_scale;
    const Tile<T> layer_slopes = inputs.slopes[layer];
    FloatVector *buffer = jacobian.saved_state;
    if (layer == 1)
      matrices.for_each_position(
          [=, load_direction = make_direction_reader(),
           first_slopes = inputs.slopes[0]](VectorPosition position, Column &column) {
            const FloatVector scale = position.load(layer_slopes) * h,
                              slope = position.load(first_slopes);
            OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) column[k] =
                column[k] * scale + slope * load_direction(position, k);
          });
    else
      matrices.for_each_position([=](VectorPosition position, Column &column) {
        const FloatVector scale = position.load(layer_slopes) * h,
                          *saved = get_saved(buffer, position);
        OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) column[k] =
            column[k] * scale + saved[k * threads_per_block];
      });
    if (layer + 1 < weights.sizes.get_residual_count())
      save_matrices(buffer);
  }
};

template <int Tiles, class T>
OTFLOW_NOINLINE void propagate_passes(const PackedWeights<T> &weights,
                                      const JacobianInputs<T> &inputs,
                                      const JacobianTiles<T> &jacobian, int row_count) {
  JacobianPass<T, Tiles, WarpLayout::forward_fragments>::for_each_pass(
      weights, inputs, jacobian, row_count,
      [](auto &pass) { pass.propagate([](int) {}, [](int) {}); });
  sync_threads();
}

// P_i is never cached, because recomputing it is faster than reading it.
template <class T>
OTFLOW_INLINE void compute_squared_norms(ThreadGroup &, const PackedWeights<T> &weights,
                                         const JacobianInputs<T> &inputs, int row_count,
                                         const JacobianTiles<T> &jacobian, ActivationCache<T>) {
  if (WarpLayout(weights.sizes.hidden_width).tiles_per_warp == 2)
    propagate_passes<2>(weights, inputs, jacobian, row_count);
  else
    propagate_passes<4>(weights, inputs, jacobian, row_count);
}

} // namespace otflow::OTFLOW_TARGET
