// The products with a weight matrix, on the tensor cores. kernels/weights.h describes the
// interface.
#pragma once

#include "backends/thread_group.h"

namespace otflow::OTFLOW_TARGET {

template <class T> struct GemmOperand {
  static constexpr int packing_phase_count = FragmentMatrix::phase_count;

  FragmentMatrix packed;
  UnpackedMatrix<T> unpacked;
  int max_unpacked_rows;
  bool is_transposed;

  static Index get_packed_size(int k, int n) { return make_packed(nullptr, k, n).get_size(); }
  static FragmentMatrix make_packed(T *data, int k, int n) { return {data, k, n}; }
};

// Not inlined, because a job packs several matrices.
template <class T>
OTFLOW_NOINLINE void pack_operand(const FragmentMatrix packed, const UnpackedMatrix<T> source,
                                  bool is_transposed, int column_count, int phase) {
  packed.pack(phase, [=](int k, int n) {
    const T *row = source.get_row(is_transposed ? n : k);
    const int column = is_transposed ? k : n;
    return row && column < column_count ? row[column] : T(0);
  });
}

template <class T>
OTFLOW_INLINE void pack_matrix(const Grid &, const GemmOperand<T> &forward,
                               const GemmOperand<T> &backward, int column_count, int phase) {
  pack_operand(forward.packed, forward.unpacked, true, column_count, phase);
  pack_operand(backward.packed, forward.unpacked, false, column_count, phase);
}

template <class T>
OTFLOW_INLINE void multiply_weights(ThreadGroup &, Tile<T> destination, Tile<T> addend,
                                    Tile<T> left, const GemmOperand<T> &right, int m, int n,
                                    int k) {
  run_split_gemm({addend, left, right.packed, m, n, k},
                 [=](int r, int c, const FloatVector &value) { destination(r, c) = value; });
}

template <class T, class Store>
OTFLOW_INLINE void apply_layer(ThreadGroup &, Tile<T> buffer, Tile<T> addend, Tile<T> left,
                               const GemmOperand<T> &right, int m, int n, int k, int unit_count,
                               Store store) {
  run_split_gemm({addend, left, right.packed, m, n, k},
                 [=](int r, int c, const FloatVector &preactivation) {
                   if (c >= unit_count) {
                     buffer(r, c) = preactivation;
                     return;
                   }
                   const auto [value, slope] = approximate_activation(preactivation);
                   store(r, c, value, slope);
                 });
}

OTFLOW_INLINE void add_outer_products(ThreadGroup &, Tile<float> destination, Tile<float> left,
                                      Tile<float> right, int m, int n, int k) {
  accumulate_outer_products<1>(destination, TileOperand{left, k}, TileOperand{right, k}, m, n,
                               ceil_div(k, fragment_size));
}

} // namespace otflow::OTFLOW_TARGET
