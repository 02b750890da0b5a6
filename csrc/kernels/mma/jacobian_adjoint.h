// The adjoint of kernels/mma/jacobian.h. kernels/potential_adjoint.h describes the interface.
#pragma once

#include "kernels/gradient_sums.h"
#include "kernels/mma/jacobian.h"

namespace otflow::OTFLOW_TARGET {

// The passes append both factors of each K_i's gradient to queues, and one large product for each
// layer adds the queued slabs to the sums.
template <class T, int Tiles, class MakeReader> struct JacobianAdjoint {
  using Pass = JacobianPass<T, Tiles, WarpLayout::adjoint_fragments>;
  using Column = typename Pass::Column;
  static constexpr int capacity = Pass::capacity;

  const PackedWeights<T> &weights;
  const JacobianTiles<T> &jacobian;
  const GradientSums<T> &sums;
  const TileArray<T> &slope_bars;
  MakeReader make_reader;
  int queued_count = 0;

  OTFLOW_INLINE void run_pass(Pass &pass) {
    pass.propagate([&](int layer) { enqueue(pass, jacobian.state_queue, layer); },
                   [&](int layer) { pass.save_matrices(get_buffer(layer)); });
    const int last_layer = weights.sizes.get_residual_count();
    OTFLOW_UNROLL_BY(1) for (int layer = last_layer; layer >= 1; --layer) {
      compute_preactivation_bars(pass, layer);
      enqueue(pass, jacobian.preactivation_bar_queue, layer);
      pass.matrices.multiply(weights.get_residual(layer).backward.packed, pass.is_split);
      if (layer < last_layer)
        pass.matrices.for_each_position(
            [buffer = get_buffer(layer)](VectorPosition position, Column &column) {
              const FloatVector *saved = Pass::get_saved(buffer, position);
              OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) column[k] +=
                  saved[k * threads_per_block];
            });
    }
    backpropagate_first_state(pass);
    queued_count += pass.matrices.team_count * pass.matrices.matrix_count;
  }

  // Flushes the queues if they cannot take another `slab_count` slabs.
  OTFLOW_INLINE void reserve_slabs(int slab_count) {
    if (queued_count + slab_count <= jacobian.queue_capacity)
      return;
    const int m = weights.sizes.hidden_width;
    for (int layer = 1; layer < weights.sizes.layer_count; ++layer) {
      const SlabOperand left = get_queue(jacobian.preactivation_bar_queue, layer),
                        right = get_queue(jacobian.state_queue, layer);
      // Up to width 128, tasks of 64 x 64 would leave warps idle.
      if (m > 128)
        accumulate_outer_products<2>(sums.residual_weights[layer - 1], left, right, m, m,
                                     queued_count);
      else
        accumulate_outer_products<1>(sums.residual_weights[layer - 1], left, right, m, m,
                                     queued_count);
    }
    queued_count = 0;
  }

private:
  OTFLOW_INLINE FloatVector *get_buffer(int layer) const {
    return jacobian.saved_preactivations + (layer - 1) * JacobianTiles<T>::saved_size;
  }

  OTFLOW_INLINE SlabOperand get_queue(SlabOperand queues, int layer) const {
    queues.data += queues.get_offset((layer - 1) * jacobian.queue_capacity);
    return queues;
  }

  OTFLOW_INLINE void enqueue(const Pass &pass, SlabOperand queues, int layer) const {
    const SlabOperand queue = get_queue(queues, layer);
    const int first_slab = queued_count + pass.matrices.team * pass.matrices.matrix_count;
    pass.matrices.for_each_row_pair(
        [&](int k, int g, int c, const FloatVector &top, const FloatVector &bottom) {
          queue.store(first_slab + k, g, c, top, bottom);
        });
  }

  // Replaces P_M, or the cotangent of J_layer, with the cotangent of P_layer.
  OTFLOW_INLINE void compute_preactivation_bars(Pass &pass, int layer) const {
    const auto get_p_scale = make_reader(layer);
    const auto load_p_scale = [=](VectorPosition position) {
      return position.is_valid ? get_p_scale(position.r, position.c) : FloatVector{};
    };
    if (layer == weights.sizes.get_residual_count())
      return pass.matrices.for_each_position([=](VectorPosition position, Column &column) {
        const FloatVector p_scale = load_p_scale(position);
        OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) column[k] = column[k] * p_scale;
      });
    pass.matrices.for_each_position([=, h = weights.sizes.residual_scale,
                                     slopes = pass.inputs.slopes[layer],
                                     slope_bar = slope_bars[layer], buffer = get_buffer(layer)](
                                        VectorPosition position, Column &column) {
      const FloatVector p_scale = load_p_scale(position), j_bar_scale = position.load(slopes) * h;
      FloatVector *saved = Pass::get_saved(buffer, position), sum{};
      OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) {
        const FloatVector p = saved[k * threads_per_block];
        saved[k * threads_per_block] = column[k];
        sum += column[k] * p;
        column[k] = p_scale * p + j_bar_scale * column[k];
      }
      position.store(slope_bar, sum * h + position.load(slope_bar));
    });
  }

  // The adjoint of J_0 = diag(sigma'(a_0)) E.
  OTFLOW_INLINE void backpropagate_first_state(Pass &pass) const {
    pass.matrices.for_each_position(
        [load_direction = pass.make_direction_reader(), slopes = pass.inputs.slopes[0],
         slope_bar = slope_bars[0]](VectorPosition position, Column &column) {
          const FloatVector slope = position.load(slopes);
          FloatVector sum = position.load(slope_bar);
          OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) {
            sum += column[k] * load_direction(position, k);
            column[k] = column[k] * slope;
          }
          position.store(slope_bar, sum);
        });
    pass.matrices.reduce_columns(
        [directions = sums.directions.slice(pass.first_direction)](
            int k, int c, const FloatVector &sum) { directions(k, c) += sum; });
  }
};

template <int Tiles, class T, class MakeReader>
OTFLOW_NOINLINE void
backpropagate_passes(const PackedWeights<T> &weights, const JacobianInputs<T> &inputs,
                     int row_count, const JacobianTiles<T> &jacobian, const GradientSums<T> &sums,
                     const TileArray<T> &slope_bars, const MakeReader make_reader) {
  JacobianAdjoint<T, Tiles, MakeReader> adjoint{weights, jacobian, sums, slope_bars, make_reader};
  decltype(adjoint)::Pass::for_each_pass(weights, inputs, jacobian, row_count, [&](auto &pass) {
    adjoint.reserve_slabs(pass.matrices.team_count * pass.matrices.matrix_count);
    adjoint.run_pass(pass);
  });
  adjoint.reserve_slabs(jacobian.queue_capacity);
}

template <class T, class MakeReader>
OTFLOW_INLINE void backpropagate_squared_norms(
    ThreadGroup &, const PackedWeights<T> &weights, const JacobianInputs<T> &inputs, int row_count,
    const JacobianTiles<T> &jacobian, ActivationCache<const T>, const GradientSums<T> &sums,
    const TileArray<T> &slope_bars, MakeReader make_reader) {
  if (WarpLayout(weights.sizes.hidden_width).tiles_per_warp == 2)
    backpropagate_passes<2>(weights, inputs, row_count, jacobian, sums, slope_bars, make_reader);
  else
    backpropagate_passes<4>(weights, inputs, row_count, jacobian, sums, slope_bars, make_reader);
}

} // namespace otflow::OTFLOW_TARGET
