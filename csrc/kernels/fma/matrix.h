// The products with a weight matrix, in full precision. kernels/weights.h describes the interface.
#pragma once

#include "backends/thread_group.h"

namespace otflow::OTFLOW_TARGET {

template <class T> struct GemmOperand {
  static constexpr int packing_phase_count = 1;

  PanelMatrix<T> packed;
  UnpackedMatrix<T> unpacked;
  int max_unpacked_rows;
  bool is_transposed;

  // Both dimensions are zero-padded to multiples of `panel_width`.
  static Index get_packed_size(int k, int n) {
    return Index(round_up(k, panel_width<T>)) * round_up(n, panel_width<T>);
  }
  static PanelMatrix<T> make_packed(T *data, int k, int n) {
    constexpr int width = panel_width<T>;
    return has_contiguous_panels ? PanelMatrix<T>{data, width, round_up(k, width) * width}
                                 : PanelMatrix<T>{data, round_up(n, width), width};
  }
};

// Copies the square block of `source` at (`first_row`, `first_column`), zero-padded at the edges.
template <class T>
OTFLOW_INLINE void copy_block(T *block, int stride, const UnpackedMatrix<T> &source,
                              int column_count, int first_row, int first_column) {
  constexpr int block_size = panel_width<T>;
  const int width = min(int(block_size), column_count - first_column);
  for (int r = 0; r < block_size; ++r) {
    const T *row = source.get_row(first_row + r);
    if (row && width == block_size)
      __builtin_memcpy(block + r * stride, row + first_column, block_size * sizeof(T));
    else
      for (int c = 0; c < block_size; ++c)
        block[r * stride + c] = row && c < width ? row[first_column + c] : T(0);
  }
}

// Writes those of the two packed copies that are allocated.
template <class T>
OTFLOW_INLINE void pack_matrix(const Grid &grid, const GemmOperand<T> &forward_operand,
                               const GemmOperand<T> &backward_operand, int column_count, int) {
  constexpr int block_size = panel_width<T>;
  const UnpackedMatrix<T> source = forward_operand.unpacked;
  const PanelMatrix<T> forward = forward_operand.packed, backward = backward_operand.packed;
  if (!forward.data && !backward.data)
    return;
  grid.for_each(ceil_div(source.row_count, int(block_size)),
                ceil_div(column_count, int(block_size)), [=](Index block_row, int block_column) {
                  const int row = int(block_row) * block_size, column = block_column * block_size;
                  alignas(Vector<T>) T buffer[block_size * block_size];
                  const bool needs_buffer = has_unpacked_gemm<T> && !backward.data;
                  T *block = needs_buffer ? buffer : backward.get_address(row, column);
                  const int stride = has_contiguous_panels ? block_size : backward.k_stride;
                  copy_block(block, stride, source, column_count, row, column);
                  if (forward.data)
                    transpose_block(forward.get_address(column, row), forward.k_stride, block,
                                    stride);
                });
}

// If `right.is_transposed`, the first `k_begin` columns of `left` may be declared zero, and are
// skipped.
template <class T>
OTFLOW_INLINE void multiply_weights(ThreadGroup &group, Tile<T> destination, Tile<T> addend,
                                    Tile<T> left, const GemmOperand<T> &right, int m, int n, int k,
                                    int k_begin = 0) {
  left = left.slice(0, k_begin);
  if constexpr (has_unpacked_gemm<T>)
    if (m <= right.max_unpacked_rows)
      return group.run_gemm(UnpackedGemmArgs<T>{destination, addend, left,
                                                right.unpacked.slice_columns(k_begin),
                                                right.is_transposed, m, n, k - k_begin});
  const StridedMatrix<T> strided_left{left.data, left.stride, 1};
  group.run_gemm(GemmArgs<T>{destination, addend, strided_left, right.packed.slice(k_begin), m, n,
                             k - k_begin});
}

template <class T, class Store>
OTFLOW_INLINE void apply_layer(ThreadGroup &group, Tile<T> buffer, Tile<T> addend, Tile<T> left,
                               const GemmOperand<T> &right, int m, int n, int k, int unit_count,
                               Store store) {
  multiply_weights(group, buffer, addend, left, right, m, n, k);
  group.apply_activation(buffer, m, unit_count, store);
}

template <class T>
OTFLOW_INLINE void add_outer_products(ThreadGroup &group, Tile<T> destination, Tile<T> left,
                                      Tile<T> right, int m, int n, int k) {
  group.run_gemm(GemmArgs<T>{.destination = destination,
                             .addend = destination,
                             .left = {left.data, 1, left.stride},
                             .right = {right.data, right.stride, panel_width<T>},
                             .m = m,
                             .n = n,
                             .k = k});
}

} // namespace otflow::OTFLOW_TARGET
