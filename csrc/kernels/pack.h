// The elementwise job that fills `PackedWeights` at the start of a call.
#pragma once

#include "kernels/weights.h"

#ifdef OTFLOW_TENSOR_CORES
#include "kernels/mma/cancellation.h"
#endif

namespace otflow::OTFLOW_TARGET {

template <class T> struct PackJob {
  PackedWeights<T> weights;
  LayerBatch<const T> layers;
  const T *linear, *output, *qr_factor;
  int phase;

  OTFLOW_DEVICE void run(const Grid &grid) const {
    const Sizes<T> &sizes = weights.sizes;
    const int m = sizes.hidden_width;
    if constexpr (has_tensor_cores)
      if (weights.has_cancellation)
        check_cancellation(grid, weights, layers, phase);
    for (int i = 0; i < layers.layer_count; ++i) {
      const int layer = layers.first_layer + i;
      if (layer == 0) {
        pack_matrix(grid, weights.input_layer.forward, weights.input_layer.backward,
                    sizes.point_width, phase);
        if (sizes.context_width)
          pack_matrix(grid, weights.context.forward, weights.context.backward, sizes.context_width,
                      phase);
        if (phase == 0)
          pack_vectors(grid);
        if (phase == 0 && weights.has_trace)
          pack_directions(grid);
        continue;
      }
      WeightMatrix<T> matrix = weights.get_residual(layer);
      matrix.forward.unpacked.upper = layers.weights[i];
      pack_matrix(grid, matrix.forward, matrix.backward, m, phase);
      if (phase == 0)
        copy_row(grid, weights.residual_biases[layer - 1], m, m, layers.biases[i]);
    }
  }

private:
  // Sets row[c] = get_value(c) for c < column_count, and zeroes the padding.
  template <class GetValue>
  OTFLOW_INLINE static void fill_row(const Grid &grid, Tile<T> row, int column_count,
                                     GetValue get_value) {
    grid.for_each(pad_to_vector<T>(column_count), 1,
                  [=](Index c, int) { row.data[c] = c < column_count ? get_value(int(c)) : T(0); });
  }

  OTFLOW_INLINE static void copy_row(const Grid &grid, Tile<T> row, int column_count,
                                     int source_size, const T *source) {
    fill_row(grid, row, column_count, [=](int c) { return c < source_size ? source[c] : T(0); });
  }

  // One accumulator for each lane makes the additions independent.
  OTFLOW_INLINE static T sum_squares(const T *values, int count, Index stride) {
    Vector<T> sums{};
    T tail_sum = 0;
    int i = 0;
    for (; i + lane_count<T> <= count; i += lane_count<T>) {
      Vector<T> vector{};
      OTFLOW_UNROLL for (int lane = 0; lane < lane_count<T>; ++lane) vector[lane] =
          values[(i + lane) * stride];
      sums += vector * vector;
    }
    for (; i < count; ++i)
      tail_sum += values[i * stride] * values[i * stride];
    return sum_lanes<T>(sums) + tail_sum;
  }

  // Packs b_0 and the vectors that belong to no layer.
  OTFLOW_DEVICE void pack_vectors(const Grid &grid) const {
    const Sizes<T> sizes = weights.sizes;
    const UnpackedMatrix<T> stacked = weights.input_layer.forward.unpacked;
    copy_row(grid, weights.input_bias, sizes.input_layer_width, sizes.hidden_width,
             layers.biases[0]);
    copy_row(grid, weights.linear, sizes.point_width, sizes.point_width, linear);
    copy_row(grid, weights.output, sizes.hidden_width, sizes.hidden_width, output);
    fill_row(grid, weights.spatial_mask, sizes.point_width,
             [=](int c) { return T(c < sizes.feature_count); });
    fill_row(grid, weights.time_mask, sizes.point_width,
             [=](int c) { return T(c == sizes.feature_count); });
    fill_row(grid, weights.ones, 1, [](int) { return T(1); });
    fill_row(grid, weights.quadratic_diagonal, sizes.point_width, [=](int c) {
      if (c == sizes.feature_count)
        return T(0);
      return sizes.is_factored
                 ? sum_squares(stacked.lower + c, sizes.quadratic_rank, stacked.stride)
                 : stacked.lower[Index(c) * stacked.stride + c];
    });
  }

  OTFLOW_DEVICE void pack_directions(const Grid &grid) const {
    const Sizes<T> sizes = weights.sizes;
    const UnpackedMatrix<T> stacked = weights.input_layer.forward.unpacked;
    const Tile<T> directions = weights.directions;
    const T *source = qr_factor ? qr_factor : stacked.upper;
    const Index direction_stride = qr_factor ? sizes.hidden_width : 1,
                unit_stride = qr_factor ? 1 : stacked.stride;
    // Units are the outer loop, so that only `lane_count` rows of E are read at a time.
    grid.for_each(sizes.linear_unit_offset / lane_count<T>, sizes.direction_count,
                  [=](Index vector_index, int k) {
                    const int unit = int(vector_index) * lane_count<T>;
                    Vector<T> values{};
                    OTFLOW_UNROLL for (int lane = 0; lane < lane_count<T>; ++lane) values[lane] =
                        unit + lane < sizes.hidden_width
                            ? source[k * direction_stride + (unit + lane) * unit_stride]
                            : T(0);
                    directions(k, unit) = values;
                  });
    fill_row(grid, weights.input_squared_norms, sizes.hidden_width,
             [=](int unit) { return sum_squares(stacked.get_row(unit), sizes.feature_count, 1); });
  }
};

} // namespace otflow::OTFLOW_TARGET
