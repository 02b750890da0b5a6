// The primitives that the kernels are written against, and helpers built on them.
//
// A ThreadGroup is the set of threads that work on one tile: a CPU thread, or a CUDA block. Every
// thread of the group must call each primitive, and its writes are visible to the whole group when
// it returns. Tiles may be in shared or global memory. Callbacks run in unspecified order; their
// arguments `r` and `c` are a row and a column of the tile.
//
//   claim_tile(range)      Sets `range` to the group's next tile. Returns false if none is left.
//   run_gemm(args)         Takes GemmArgs, or UnpackedGemmArgs if `has_unpacked_gemm`. With
//                          OTFLOW_TENSOR_CORES the products of cuda/mma/ replace it.
//   for_each_vector<T>(row_count, column_count, body)
//                          Calls body(r, c) for each vector.
//   for_each_vector<T>(k_count, row_count, column_count, body)
//                          Calls body(k, r, c) for each k < k_count and each vector.
//   apply_activation(source, row_count, column_count, store)
//                          Calls store(r, c, sigma, sigma') for each vector of `source`.
//   for_each_row(row_count, body)
//                          Calls body(r, columns), possibly from several threads for one row.
//                          columns.for_each(count, f) calls f(c) exactly once for each c < count.
//   reduce_rows<T>(row_count, column_count, term, store)
//                          Calls store(r, sum of the vectors term(r, c)) once for each row.
//   is_cancelled()         Returns true after an interrupt.
//
// A Grid is all the threads of an elementwise launch. It never synchronizes.
//
//   for_each(outer_count, inner_count, body)
//                          Calls body(i, j) once for each pair.
#pragma once

#ifdef OTFLOW_THREAD_BLOCKS
#include "backends/cuda/thread_group.h"
#else
#include "backends/cpu/thread_group.h"
#endif

namespace otflow::OTFLOW_TARGET {

template <class T>
OTFLOW_INLINE void zero_tile(ThreadGroup &group, Tile<T> tile, int row_count, int column_count) {
  group.for_each_vector<T>(row_count, column_count,
                           [=](int r, int c) { tile(r, c) = Vector<T>{}; });
}

// Sets tile[r][c] = get_value(r, c) for c < column_count, and zeroes the padding of each row.
template <class T, class GetValue>
OTFLOW_INLINE void fill_tile(ThreadGroup &group, Tile<T> tile, int row_count, int column_count,
                             GetValue get_value) {
  zero_tile(group, tile.slice(0, column_count / lane_count<T> * lane_count<T>), row_count,
            column_count % lane_count<T>);
  group.for_each_row(row_count, [=](int r, ColumnLoop columns) {
    columns.for_each(column_count, [=](int c) { tile[r][c] = get_value(r, c); });
  });
}

// Copies `tile` to `destination`, whose row stride is `stride`. Skips a null `destination`.
template <class T>
OTFLOW_INLINE void store_tile(ThreadGroup &group, T *destination, Index stride, Tile<T> tile,
                              int row_count, int column_count) {
  if (destination)
    group.for_each_row(row_count, [=](int r, ColumnLoop columns) {
      columns.for_each(column_count, [=](int c) { destination[r * stride + c] = tile[r][c]; });
    });
}

// Sets destination[r * stride] = values[r]. Skips a null `destination`.
template <class T>
OTFLOW_INLINE void store_column(ThreadGroup &group, T *destination, Index stride, T *values,
                                int row_count) {
  store_tile(group, destination, stride, Tile<T>{values, 1}, row_count, 1);
}

// Calls body(r) from exactly one thread for each row.
template <class Body>
OTFLOW_INLINE void for_each_row_once(ThreadGroup &group, int row_count, Body body) {
  group.for_each_row(
      row_count, [=](int r, ColumnLoop columns) { columns.for_each(1, [=](int) { body(r); }); });
}

template <class T> OTFLOW_INLINE bool are_all_finite(const T *values, int count) {
  bool is_finite = true;
  for (int i = 0; i < count; ++i)
    is_finite &= values[i] * 0 == 0;
  return is_finite;
}

} // namespace otflow::OTFLOW_TARGET
