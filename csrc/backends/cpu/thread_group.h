// On the CPU a thread group is one thread. If a launch has a single group, it splits each GEMM
// among the idle threads. backends/thread_group.h describes the interface.
#pragma once

#include "backends/cpu/gemm_unpacked.h"
#include "backends/cpu/interrupt_poller.h"
#include "common/activation.h"
#include "common/launch_plan.h"
#include "common/thread_pool.h"

#include <atomic>

namespace otflow::OTFLOW_TARGET {

struct ColumnLoop {
  template <class Body> OTFLOW_INLINE void for_each(int column_count, Body body) const {
    for (int column = 0; column < column_count; ++column)
      body(column);
  }
};

class ThreadGroup {
public:
  // With a `tile_counter`, tiles are scheduled dynamically. If it is null they are assigned
  // round-robin, which fixes the order of each worker's sums.
  ThreadGroup(int worker, int worker_count, Index item_count, int rows_per_tile,
              std::atomic<Index> *tile_counter, ThreadPool gemm_pool, InterruptPoller &poller)
      : worker_(worker), worker_count_(worker_count), rows_per_tile_(rows_per_tile),
        item_count_(item_count), next_tile_(worker), tile_counter_(tile_counter),
        gemm_pool_(gemm_pool), poller_(poller) {}

  bool is_cancelled() const { return poller_.is_interrupted(); }

  bool claim_tile(RowRange &range) {
    range.first_row =
        rows_per_tile_ *
        (tile_counter_ ? tile_counter_->fetch_add(1, std::memory_order_relaxed) : next_tile_);
    range.row_count = int(min<Index>(rows_per_tile_, item_count_ - range.first_row));
    next_tile_ += worker_count_;
    return range.first_row < item_count_ && !is_cancelled();
  }

  template <class T> OTFLOW_INLINE void run_gemm(const GemmArgs<T> &gemm) {
    if (Index(gemm.m + gemm.k) * gemm.n < 1 << 14)
      multiply_tiles(gemm);
    else
      split_columns<T>(gemm, [&](int first_column, int end_column) {
        multiply_row_blocks(gemm, first_column, end_column);
      });
    report_work(gemm);
  }

  template <class T> OTFLOW_NOINLINE void run_gemm(const UnpackedGemmArgs<T> &gemm) {
    split_columns<T>(gemm, [&](int first_column, int end_column) {
      gemm.is_transposed ? multiply_unpacked_transposed(gemm, first_column, end_column)
                         : multiply_unpacked(gemm, first_column, end_column);
    });
    report_work(gemm);
  }

  template <class T, class Body>
  OTFLOW_INLINE void for_each_vector(int row_count, int column_count, Body body) {
    for (int row = 0; row < row_count; ++row)
      for (int column = 0; column < column_count; column += lane_count<T>)
        body(row, column);
  }

  template <class T, class Body>
  OTFLOW_INLINE void for_each_vector(int k_count, int row_count, int column_count, Body body) {
    for (int k = 0; k < k_count; ++k)
      for_each_vector<T>(row_count, column_count,
                         [=](int row, int column) { body(k, row, column); });
  }

  // The activation is a dependency chain that is too long for the processor to overlap with the
  // next ones. So each block of vectors goes through its two halves in separate loops.
  template <class T, class Store>
  OTFLOW_INLINE void apply_activation(Tile<T> source, int row_count, int column_count,
                                      Store store) {
    constexpr int block_size = 64, block_width = block_size * lane_count<T>;
    Vector<T> exponentials[block_size];
    for (int column = 0; column < column_count; column += block_width) {
      const int width = min(block_width, column_count - column),
                block_rows = block_width / pad_to_vector<T>(width);
      for (int row = 0; row < row_count; row += block_rows) {
        const Tile<T> block = source.slice(row, column);
        const int height = min(block_rows, row_count - row);
        Vector<T> *exponential = exponentials;
        for_each_vector<T>(height, width, [&](int r, int c) {
          *exponential++ = compute_expm1_minus_2x<T>(abs(block(r, c)));
        });
        exponential = exponentials;
        for_each_vector<T>(height, width, [&](int r, int c) {
          const auto [value, slope] = finish_activation<T>(block(r, c), *exponential++);
          store(row + r, column + c, value, slope);
        });
      }
    }
  }

  template <class Body> OTFLOW_INLINE void for_each_row(int row_count, Body body) {
    for (int row = 0; row < row_count; ++row)
      body(row, ColumnLoop{});
  }

  template <class T, class Term, class Store>
  OTFLOW_INLINE void reduce_rows(int row_count, int column_count, Term term, Store store) {
    for (int row = 0; row < row_count; ++row) {
      Vector<T> sum{};
      for (int column = 0; column < column_count; column += lane_count<T>)
        sum += term(row, column);
      store(row, sum_lanes<T>(sum));
    }
  }

private:
  // Worker 0 runs on the calling thread, the only one that may poll the host.
  template <class Gemm> OTFLOW_INLINE void report_work(const Gemm &gemm) {
    if (worker_ == 0)
      poller_.report_work(Index(gemm.m) * gemm.n * gemm.k + 1024);
  }

  // Calls body(first_column, end_column) in parallel. A thread gets the same range in every call,
  // so its part of the weights stays in its cache.
  template <class T, class Gemm, class Body>
  OTFLOW_NOINLINE void split_columns(const Gemm &gemm, Body body) const {
    const int panel_count = ceil_div(gemm.n, panel_width<T>);
    // Reading a weight takes as long as four multiply-adds.
    const double cost = double(max(gemm.m, 4)) * gemm.n * max(gemm.k, 4);
    const int part_count = min(panel_count, gemm_pool_.choose_worker_count(cost * sizeof(T) / 4));
    gemm_pool_.run_workers(part_count, [&](int part) {
      body(panel_count * part / part_count * panel_width<T>,
           min(panel_count * (part + 1) / part_count * panel_width<T>, gemm.n));
    });
  }

  int worker_, worker_count_, rows_per_tile_;
  Index item_count_, next_tile_;
  std::atomic<Index> *tile_counter_;
  ThreadPool gemm_pool_;
  InterruptPoller &poller_;
};

struct Grid {
  int worker, worker_count;

  template <class Body>
  OTFLOW_INLINE void for_each(Index outer_count, int inner_count, Body body) const {
    const Index end = outer_count * (worker + 1) / worker_count;
    for (Index i = outer_count * worker / worker_count; i < end; ++i)
      for (int j = 0; j < inner_count; ++j)
        body(i, j);
  }
};

} // namespace otflow::OTFLOW_TARGET
