// The weights in the layout that the GEMMs need. Every call packs them again or reads them in
// place, so it sees the current values regardless of how they were modified.
//
// kernels/fma/matrix.h and kernels/mma/matrix.h implement the products for the two kinds of
// arithmetic unit:
//
//   GemmOperand<T>         A weight matrix K as the right operand of x K' (`is_transposed`) or y K.
//   pack_matrix(grid, forward, backward, column_count, phase)
//                          Fills both operands of `forward.unpacked`, in one launch for each phase.
//   multiply_weights(group, destination, addend, left, right, m, n, k)
//                          destination (m x n) = addend + left (m x k) * right.
//   apply_layer(group, buffer, addend, left, right, m, n, k, unit_count, store)
//                          Calls store(r, c, sigma, sigma') for the first `unit_count` columns of
//                          that sum, and leaves the others in `buffer`.
//   add_outer_products(group, destination, left, right, m, n, k)
//                          destination (m x n) += left' * right, where both have `k` rows.
#pragma once

#include "common/arena.h"

#ifdef OTFLOW_TENSOR_CORES
#include "kernels/mma/matrix.h"
#else
#include "kernels/fma/matrix.h"
#endif

namespace otflow::OTFLOW_TARGET {

// Sizes derived from the network's shape. The input layer's matrix is W = [K_0; A]: the rows of the
// quadratic weight are extra, linear units, which start at the first whole vector after unit m.
template <class T> struct Sizes : NetworkShape {
  int point_width;          // d + 1
  int linear_unit_offset;   // index of the first linear unit
  int input_layer_width;    // hidden and linear units
  int input_gradient_units; // units that the gradient multiplies by W; excludes those of a full Q
  int direction_count;      // columns of the Jacobian
  bool has_qr_factor;
  bool has_split_traces; // on the tensor cores: three float16 products for P_i instead of one
  T max_half_term_norm;
  T residual_scale;         // h
  int cache_vector_size;    // m, padded as in the activation cache
  Index cache_trace_offset; // offset of the first P_i' in a cache entry

  explicit Sizes(const Network<T> &network)
      : NetworkShape(network.shape), point_width(feature_count + 1),
        linear_unit_offset(pad_to_vector<T>(hidden_width)),
        input_layer_width(linear_unit_offset + (is_factored ? quadratic_rank : point_width)),
        input_gradient_units(is_factored ? input_layer_width : hidden_width),
        direction_count(network.qr_factor ? min(feature_count, hidden_width) : feature_count),
        has_qr_factor(network.qr_factor != nullptr),
        has_split_traces(network.max_half_term_norm == 0),
        max_half_term_norm(network.max_half_term_norm), residual_scale(T(1) / T(layer_count - 1)),
        cache_vector_size(int(get_cache_vector_size(hidden_width))),
        cache_trace_offset(get_cache_entry_size(*this, false)) {}

  // Returns M, which is also the index of the last layer.
  OTFLOW_HOST_DEVICE int get_residual_count() const { return layer_count - 1; }
  // Returns d + 1 + c.
  OTFLOW_HOST_DEVICE int get_input_width() const { return point_width + context_width; }
  // Returns false if the mask in `context` holds coordinate `column` of `row`.
  OTFLOW_HOST_DEVICE bool is_moving(const T *context, Index row, int column) const {
    return !is_masked || context[(row + 1) * context_width - feature_count + column] != 0;
  }
  OTFLOW_HOST_DEVICE int count_moving(const T *context, Index row) const {
    int count = feature_count;
    for (int column = 0; is_masked && column < feature_count; ++column)
      count -= !is_moving(context, row, column);
    return count;
  }
  // Returns h_i.
  OTFLOW_HOST_DEVICE T get_layer_scale(int layer) const { return layer ? residual_scale : T(1); }

  // The factors c_i and S_i of the residual layers are concatenated, each padded to whole vectors.
  OTFLOW_HOST_DEVICE int get_factor_offset(int layer) const {
    return (layer - 1) * linear_unit_offset;
  }
  OTFLOW_HOST_DEVICE int get_factor_width() const { return get_factor_offset(layer_count); }

  // Costs are in multiply-adds for one point. An activation costs about 30.
  double estimate_gradient_cost() const {
    return 2.0 * input_layer_width * pad_to_vector<T>(point_width) +
           (2.0 * hidden_width * get_residual_count() + 30.0 * layer_count) * hidden_width;
  }
  double estimate_trace_cost() const {
    return double(direction_count) * hidden_width * hidden_width * get_residual_count();
  }

  // Returns the size of one row of the tiles that a forward evaluation reads.
  std::size_t estimate_row_bytes(bool has_trace) const {
    const int hidden_tile_count = 2 + is_masked + (2 + has_trace) * get_residual_count();
    return sizeof(T) * (hidden_tile_count * linear_unit_offset + (2 + is_masked) * point_width +
                        (context_width ? 2 : 1) * input_layer_width);
  }
};

template <class T> struct WeightMatrix {
  GemmOperand<T> forward, backward;
};

// The `max_unpacked_rows` of each matrix, and whether the call computes Laplacians.
struct PackingPlan {
  int input_layer, context, residual_forward, residual_backward;
  bool has_trace;
};

// The constructor allocates the arrays; `PackJob` fills them.
template <class T> struct PackedWeights {
  Sizes<T> sizes;
  WeightMatrix<T> input_layer, context; // the columns of W for (x, t), and for y
  WeightMatrix<T> first_residual;       // K_1
  Index residual_stride;                // between the packed copies of K_i and K_(i+1)
  const T *const *layer_weights;        // in host memory
  Tile<T> input_bias, linear, output;
  TileArray<T> residual_biases;    // b_i, at index i - 1
  Tile<T> directions;              // E', or its QR factor R
  Tile<T> input_squared_norms;     // S_0 = rowsum(E^2)
  Tile<T> quadratic_diagonal;      // sums to the trace of Q's spatial block
  Tile<T> spatial_mask, time_mask; // 1 in a point's x columns, and in its t column
  Tile<T> ones;
  bool has_trace; // if false, `directions` and `input_squared_norms` are not filled
  // For kernels/mma/cancellation.h; null unless the call has float16 traces.
  Tile<T> cancellation_probes, cancellation_sums;
  bool *has_cancellation = nullptr;

  PackedWeights(const Network<T> &network, const PackingPlan &plan, Arena &arena)
      : sizes(network), layer_weights(network.layer_weights), has_trace(plan.has_trace) {
    const int m = sizes.hidden_width, residual_count = sizes.get_residual_count();
    const UnpackedMatrix<T> stacked{.upper = layer_weights[0],
                                    .lower = network.quadratic,
                                    .upper_row_count = m,
                                    .lower_offset = sizes.linear_unit_offset,
                                    .row_count = sizes.input_layer_width,
                                    .stride = sizes.get_input_width()};
    input_layer =
        allocate_matrix(arena, stacked, sizes.point_width, plan.input_layer, plan.input_layer);
    context = allocate_matrix(arena, stacked.slice_columns(sizes.point_width), sizes.context_width,
                              plan.context, plan.context);
    residual_stride = GemmOperand<T>::get_packed_size(m, m);
    first_residual = allocate_matrix(arena, {layer_weights[1], nullptr, m, m, m, m}, m,
                                     plan.residual_forward, plan.residual_backward, residual_count);
    input_bias = arena.allocate_row<T>(sizes.input_layer_width);
    linear = arena.allocate_row<T>(sizes.point_width);
    output = arena.allocate_row<T>(sizes.hidden_width);
    residual_biases = arena.allocate_tiles<T>(sizes.get_residual_count(), 1, sizes.hidden_width);
    residual_biases.first.stride = 0;
    directions =
        arena.allocate_tile<T>(plan.has_trace ? sizes.direction_count : 0, sizes.hidden_width);
    input_squared_norms = arena.allocate_row<T>(sizes.hidden_width);
    quadratic_diagonal = arena.allocate_row<T>(sizes.point_width);
    spatial_mask = arena.allocate_row<T>(sizes.point_width);
    time_mask = arena.allocate_row<T>(sizes.point_width);
    ones = arena.allocate_row<T>(1);
    if (has_tensor_cores && plan.has_trace && !sizes.has_split_traces) {
      cancellation_probes = arena.allocate_tile<T>(m, lane_count<T>);
      cancellation_sums = arena.allocate_row<T>(m * residual_count);
      has_cancellation = arena.allocate_array<bool>(1);
    }
  }

  // Returns K_layer, for layer >= 1.
  OTFLOW_HOST_DEVICE WeightMatrix<T> get_residual(int layer) const {
    WeightMatrix<T> matrix = first_residual;
    matrix.forward.packed.data =
        offset_pointer(matrix.forward.packed.data, (layer - 1) * residual_stride);
    matrix.backward.packed.data =
        offset_pointer(matrix.backward.packed.data, (layer - 1) * residual_stride);
    if constexpr (has_unpacked_gemm<T>)
      matrix.forward.unpacked.upper = matrix.backward.unpacked.upper = layer_weights[layer];
    return matrix;
  }

private:
  // Allocates the packed copies of `matrix_count` consecutive matrices and returns the first.
  static WeightMatrix<T> allocate_matrix(Arena &arena, UnpackedMatrix<T> unpacked, int input_count,
                                         int max_forward_rows, int max_backward_rows,
                                         int matrix_count = 1) {
    const int output_count = unpacked.row_count;
    const auto allocate_operand = [&](int k, int n, int max_unpacked_rows, bool is_transposed) {
      T *data = max_unpacked_rows == never_packed
                    ? nullptr
                    : arena.allocate_array<T>(GemmOperand<T>::get_packed_size(k, n) * matrix_count);
      return GemmOperand<T>{GemmOperand<T>::make_packed(data, k, n), unpacked, max_unpacked_rows,
                            is_transposed};
    };
    return {.forward = allocate_operand(input_count, output_count, max_forward_rows, true),
            .backward = allocate_operand(output_count, input_count, max_backward_rows, false)};
  }
};

// Pointers to the parameters of up to `capacity` consecutive layers. Kernel arguments have a fixed
// size, so a deeper network needs several launches.
template <class T> struct LayerBatch {
  static constexpr int capacity = 32;
  int first_layer, layer_count;
  T *weights[capacity], *biases[capacity];

  LayerBatch(T *const *layer_weights, T *const *layer_biases, int first, int total_layer_count)
      : first_layer(first), layer_count(min(int(capacity), total_layer_count - first)), weights(),
        biases() {
    for (int i = 0; i < layer_count; ++i) {
      weights[i] = layer_weights[first_layer + i];
      biases[i] = layer_biases[first_layer + i];
    }
  }
};

} // namespace otflow::OTFLOW_TARGET
