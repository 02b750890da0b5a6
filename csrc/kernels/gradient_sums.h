// Accumulators for the gradient of the weights. Each worker has its own, in the packed column
// order. They are reduced in a fixed order, so that repeated runs are bitwise identical.
#pragma once

#include "kernels/weights.h"

namespace otflow::OTFLOW_TARGET {

// One worker's accumulators: views into one array of `get_size(sizes)` values. Each is the gradient
// of the member of `PackedWeights` with the same name.
template <class T> struct GradientSums {
  Tile<T> input_layer, context, input_bias, linear, output;
  TileArray<T> residual_weights, residual_biases; // layer i at index i - 1
  Tile<T> directions;
  // The gradient of the trace of Q's spatial block: one value or, with a mask, one for each term.
  Tile<T> quadratic_trace;

  OTFLOW_HOST_DEVICE GradientSums(const Sizes<T> &sizes, T *memory) : memory_(memory) {
    input_layer = allocate_tile(sizes.input_layer_width, sizes.point_width);
    context = allocate_tile(sizes.input_layer_width, sizes.context_width);
    input_bias = allocate_tile(1, sizes.input_layer_width);
    linear = allocate_tile(1, sizes.point_width);
    output = allocate_tile(1, sizes.hidden_width);
    residual_weights = {
        allocate_tile(Index(sizes.get_residual_count()) * sizes.hidden_width, sizes.hidden_width),
        0};
    residual_weights.layer_stride = Index(sizes.hidden_width) * residual_weights.first.stride;
    residual_biases = {allocate_tile(sizes.get_residual_count(), sizes.hidden_width),
                       sizes.linear_unit_offset};
    directions = allocate_tile(sizes.direction_count, sizes.hidden_width);
    quadratic_trace = allocate_tile(1, sizes.is_masked ? sizes.feature_count : 1);
  }

  // Rounded up to prevent false sharing between workers.
  static Index get_size(const Sizes<T> &sizes) {
    return round_up<Index>(GradientSums(sizes, nullptr).size_, 32);
  }

private:
  OTFLOW_HOST_DEVICE Tile<T> allocate_tile(Index row_count, int column_count) {
    const Tile<T> tile{offset_pointer(memory_, size_), pad_to_vector<T>(column_count)};
    size_ += row_count * tile.stride;
    return tile;
  }

  T *memory_;
  Index size_ = 0;
};

// The memory of all workers' `GradientSums`.
template <class T> struct GradientBuffer {
  T *data;
  Index size_per_worker;
  int worker_count;

  OTFLOW_HOST_DEVICE T *get_worker_data(int worker) const {
    return data + worker * size_per_worker;
  }
};

template <class T> struct ZeroGradientJob {
  GradientBuffer<T> gradients;

  OTFLOW_DEVICE void run(const Grid &grid) const {
    grid.for_each(gradients.worker_count * gradients.size_per_worker / lane_count<T>, 1,
                  [buffer = gradients](Index i, int) {
                    reinterpret_cast<Vector<T> *>(buffer.data)[i] = Vector<T>{};
                  });
  }
};

// Adds the sums of all workers into those of worker 0.
template <class T> struct ReduceGradientJob {
  GradientBuffer<T> gradients;

  OTFLOW_DEVICE void run(const Grid &grid) const {
    grid.for_each(gradients.size_per_worker / lane_count<T>, 1, [buffer = gradients](Index i, int) {
      Vector<T> total{};
      for (int worker = 0; worker < buffer.worker_count; ++worker)
        total += reinterpret_cast<const Vector<T> *>(buffer.get_worker_data(worker))[i];
      reinterpret_cast<Vector<T> *>(buffer.data)[i] = total;
    });
  }
};

// Writes `sums` to the arrays of a `NetworkGradient`: `layers` and the last four members.
template <class T> struct UnpackGradientJob {
  Sizes<T> sizes;
  GradientSums<T> sums;
  LayerBatch<T> layers;
  const T *quadratic_weight; // A or Q
  T *quadratic, *linear, *output, *qr_factor;

  OTFLOW_DEVICE void run(const Grid &grid) const {
    for (int i = 0; i < layers.layer_count; ++i) {
      const int layer = layers.first_layer + i;
      if (layer == 0) {
        unpack_input_layer(grid);
        continue;
      }
      copy_rows(grid, layers.weights[i], sums.residual_weights[layer - 1], sizes.hidden_width);
      copy_rows(grid, layers.biases[i], sums.residual_biases[layer - 1], 1);
    }
  }

private:
  // Copies `row_count` rows of m values.
  OTFLOW_INLINE void copy_rows(const Grid &grid, T *destination, Tile<T> source,
                               int row_count) const {
    grid.for_each(row_count, sizes.hidden_width,
                  [=, m = sizes.hidden_width](Index row, int column) {
                    destination[row * m + column] = source[int(row)][column];
                  });
  }

  // Returns the gradient of W[unit][column]. The context rows of a full Q are not units, and their
  // gradient is zero, because they do not affect the gradient of Phi in (x, t).
  OTFLOW_INLINE T get_input_layer_sum(int unit, int column) const {
    if (unit >= sizes.input_layer_width)
      return 0;
    return column < sizes.point_width ? sums.input_layer[unit][column]
                                      : sums.context[unit][column - sizes.point_width];
  }

  // Also writes the gradients that belong to no layer.
  OTFLOW_DEVICE void unpack_input_layer(const Grid &grid) const {
    const int input_width = sizes.get_input_width();
    grid.for_each(sizes.hidden_width, input_width, [&](Index unit, int column) {
      const bool is_direction = column < sizes.feature_count && !qr_factor;
      layers.weights[0][unit * input_width + column] =
          get_input_layer_sum(int(unit), column) +
          (is_direction ? sums.directions[column][unit] : T(0));
    });
    grid.for_each(sizes.quadratic_rank, input_width, [&](Index row, int column) {
      const Index index = row * input_width + column;
      const T trace_derivative = sizes.is_factored ? 2 * quadratic_weight[index] : T(row == column);
      quadratic[index] =
          get_input_layer_sum(sizes.linear_unit_offset + int(row), column) +
          (column < sizes.feature_count
               ? trace_derivative * sums.quadratic_trace.data[sizes.is_masked ? column : 0]
               : T(0));
    });
    grid.for_each(1, input_width, [&](Index, int column) {
      linear[column] = column < sizes.point_width ? sums.linear.data[column] : T(0);
    });
    copy_rows(grid, layers.biases[0], sums.input_bias, 1);
    copy_rows(grid, output, sums.output, 1);
    if (qr_factor)
      copy_rows(grid, qr_factor, sums.directions, sizes.direction_count);
  }
};

} // namespace otflow::OTFLOW_TARGET
