// On CUDA a thread group is a thread block. backends/thread_group.h describes the interface.
#pragma once

#include "backends/cuda/block.h"
#include "common/activation.h"
#include "common/launch_plan.h"

#ifdef OTFLOW_TENSOR_CORES
#include "backends/cuda/mma/activation.h"
#include "backends/cuda/mma/outer_products.h"
#include "backends/cuda/mma/register_matrix.h"
#include "backends/cuda/mma/split_gemm.h"
#else
#include "backends/cuda/gemm.h"
#endif

namespace otflow::OTFLOW_TARGET {

// Eight threads read whole 32-byte sectors of a row, and few of them are idle when d is small.
constexpr int threads_per_row = 8;

struct ColumnLoop {
  int first_column;

  template <class Body> OTFLOW_INLINE void for_each(int column_count, Body body) const {
    OTFLOW_UNROLL_BY(1)
    for (int column = first_column; column < column_count; column += threads_per_row)
      body(column);
  }
};

// Tiles are assigned to blocks round-robin, which fixes the order of each block's sums. A thread
// has few iterations of each loop, so unrolling them would only multiply the compile time.
class ThreadGroup {
public:
  OTFLOW_INLINE ThreadGroup(Index item_count, int rows_per_tile)
      : item_count_(item_count), next_tile_(get_block_index()), rows_per_tile_(rows_per_tile) {}

  OTFLOW_INLINE static constexpr bool is_cancelled() { return false; }

  OTFLOW_INLINE bool claim_tile(RowRange &range) {
    range.first_row = next_tile_ * rows_per_tile_;
    range.row_count = int(min<Index>(rows_per_tile_, item_count_ - range.first_row));
    next_tile_ += get_block_count();
    return range.first_row < item_count_;
  }

  template <class T> OTFLOW_INLINE void run_gemm(const GemmArgs<T> &gemm) { multiply_tiles(gemm); }

  // Each row has 2^row_shift threads, which avoids a division for each vector.
  template <class T, class Body>
  OTFLOW_INLINE void for_each_vector(int row_count, int column_count, Body body) {
    const int thread = reload_thread_index();
    const int row_shift = ceil_log2(ceil_div(column_count, int(lane_count<T>)), 7);
    const int first_column = (thread & ((1 << row_shift) - 1)) * lane_count<T>;
    OTFLOW_UNROLL_BY(1)
    for (int row = thread >> row_shift; row < row_count; row += threads_per_block >> row_shift) {
      OTFLOW_UNROLL_BY(1)
      for (int column = first_column; column < column_count; column += lane_count<T> << row_shift)
        body(row, column);
    }
    sync_threads();
  }

  template <class T, class Body>
  OTFLOW_INLINE void for_each_vector(int k_count, int row_count, int column_count, Body body) {
    for_each_vector<T>(k_count * row_count, column_count, [=](int row, int column) {
      body(row / row_count, row % row_count, column);
    });
  }

  template <class T, class Store>
  OTFLOW_INLINE void apply_activation(Tile<T> source, int row_count, int column_count,
                                      Store store) {
    for_each_vector<T>(row_count, column_count, [=](int row, int column) {
      const Activation<Vector<T>> result = compute_activation<T>(source(row, column));
      store(row, column, result.value, result.slope);
    });
  }

  template <class Body> OTFLOW_INLINE void for_each_row(int row_count, Body body) {
    const int thread = reload_thread_index();
    OTFLOW_UNROLL_BY(1)
    for (int row = thread / threads_per_row; row < row_count;
         row += threads_per_block / threads_per_row)
      body(row, ColumnLoop{thread % threads_per_row});
    sync_threads();
  }

  // Each row has 2^row_shift threads; the first of them adds up their partial sums.
  template <class T, class Term, class Store>
  OTFLOW_INLINE void reduce_rows(int row_count, int column_count, Term term, Store store) {
    const int thread = reload_thread_index();
    const int row_shift = ceil_log2(ceil_div(column_count, int(lane_count<T>)), 4);
    const int thread_in_row = thread & ((1 << row_shift) - 1);
    T *partial_sums = get_staging_buffer<T>() + thread;
    OTFLOW_UNROLL_BY(1)
    for (int first_row = 0; first_row < row_count; first_row += threads_per_block >> row_shift) {
      const int row = first_row + (thread >> row_shift);
      Vector<T> sum{};
      OTFLOW_UNROLL_BY(1)
      for (int column = thread_in_row * lane_count<T>; row < row_count && column < column_count;
           column += lane_count<T> << row_shift)
        sum += term(row, column);
      *partial_sums = sum_lanes<T>(sum);
      sync_threads();
      if (thread_in_row == 0 && row < row_count) {
        T total = 0;
        for (int i = 0; i < 1 << row_shift; ++i)
          total += partial_sums[i];
        store(row, total);
      }
      sync_threads();
    }
  }

private:
  Index item_count_, next_tile_;
  int rows_per_tile_;
};

struct Grid {
  template <class Body>
  OTFLOW_INLINE void for_each(Index outer_count, int inner_count, Body body) const {
    const Index thread_count = Index(get_block_count()) * threads_per_block;
    for (Index i = Index(get_block_index()) * threads_per_block + get_thread_index();
         i < outer_count * inner_count; i += thread_count)
      body(i / inner_count, int(i % inner_count));
  }
};

} // namespace otflow::OTFLOW_TARGET
