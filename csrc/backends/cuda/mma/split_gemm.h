// The block-wide product of a float32 tile and a weight matrix, in split float16: high * high +
// (high * low + low * high), which keeps 22 bits of each operand.
#pragma once

#include "backends/cuda/mma/fragment_matrix.h"

namespace otflow::OTFLOW_TARGET {

// addend + left (m x k) * right (k x n). `addend` may be null, and m is at most `max_operand_rows`.
struct SplitGemm {
  Tile<float> addend, left;
  FragmentMatrix right;
  int m, n, k;

  // Returns the staging bytes for `row_count` rows, a multiple of `fragment_size`.
  static std::size_t get_staging_bytes(int row_count, int max_k) {
    return staging_header_bytes +
           2 * fragment_bytes * (row_count / fragment_size) * ceil_div(max_k, fragment_size);
  }

  // Calls store(r, c, value) for each vector of the result, directly from the accumulators. It may
  // overwrite `left`, and that vector of `addend`.
  template <class Store> OTFLOW_INLINE void run(Store store) const {
    stage_left_operand();
    sync_threads();
    const Lane lane;
    const int m_tiles = ceil_div(m, fragment_size), n_tasks = ceil_div(n, 2 * fragment_size);
    // A task of two row tiles reads the weights half as often, if that leaves no warp idle.
    const int task_tiles = m_tiles * n_tasks > warps_per_block ? 2 : 1;
    OTFLOW_UNROLL_BY(1)
    for (int task = lane.warp; task < ceil_div(m_tiles, task_tiles) * n_tasks;
         task += warps_per_block) {
      const int m_tile = task / n_tasks * task_tiles, n_tile = task % n_tasks * 2;
      const int tile_count = min(task_tiles, m_tiles - m_tile);
      Sums sums = {};
      accumulate(sums, lane, m_tile, tile_count, n_tile);
      finish_task(sums, lane, m_tile, tile_count, n_tile, store);
    }
    sync_threads();
  }

private:
  using Sums = FloatVector[2][2][2]; // by row tile, column tile, and row within the lane

  // The weights of this many k tiles are requested together, which hides the latency of L2.
  static constexpr int batch_size = 4;

  OTFLOW_INLINE int count_k_tiles() const { return ceil_div(k, fragment_size); }
  OTFLOW_INLINE Fragment *get_left_fragments(int m_tile, int k_tile, int lane) const {
    return get_staged_fragments() + (m_tile * count_k_tiles() + k_tile) * 2 * warp_size + lane;
  }

  OTFLOW_INLINE FloatVector load_left(int row, int column) const {
    FloatVector values = row < m && column < k ? left(row, column) : FloatVector{};
    OTFLOW_UNROLL for (int i = 1; i < 4; ++i) values[i] = column + i < k ? values[i] : 0;
    return values * right.load_row_scales(column);
  }

  // Scales each row by its own power of two, so that no row affects another. Rows g and g + 8 of a
  // tile share 4 to 32 threads.
  OTFLOW_INLINE void stage_left_operand() const {
    const int thread = reload_thread_index(), m_tiles = ceil_div(m, fragment_size);
    const int shift = 5 - ceil_log2(m_tiles, 3), pair = thread >> shift;
    if (pair >= 8 * m_tiles)
      return;
    const int top_row = pair / 8 * fragment_size + pair % 8, step = 4 << shift;
    const int first_column = 4 * thread % step, end_column = fragment_size * count_k_tiles();
    float maxima[2] = {}, scales[2];
    OTFLOW_UNROLL_BY(2) for (int column = first_column; column < end_column; column += step) {
      OTFLOW_UNROLL for (int h = 0; h < 2; ++h) maxima[h] =
          update_max_magnitude(maxima[h], load_left(top_row + 8 * h, column));
    }
    OTFLOW_UNROLL for (int h = 0; h < 2; ++h) {
      const float unit = choose_unit(reduce_lane_maximum(maxima[h], 1 << shift));
      scales[h] = invert_power_of_two(unit);
      if (first_column == 0)
        get_staging_buffer<float>()[top_row + 8 * h] = unit;
    }
    OTFLOW_UNROLL_BY(1) for (int column = first_column; column < end_column; column += step) {
      Fragment *high = get_left_fragments(pair / 8, column / fragment_size,
                                          pair % 8 * 4 + column % fragment_size / 4);
      store_left_operand(high, high + warp_size, load_left(top_row, column) * scales[0],
                         load_left(top_row + 8, column) * scales[1]);
    }
  }

  // The tensor cores truncate their sums, which would bias a long one. So each product of the high
  // planes starts from zero and is added with rounding, and the corrections have their own sum.
  OTFLOW_INLINE void accumulate(Sums &sums, Lane lane, int m_tile, int tile_count,
                                int n_tile) const {
    const int k_tiles = count_k_tiles();
    Sums corrections = {};
    OTFLOW_UNROLL_BY(1) for (int first = 0; first < k_tiles; first += batch_size) {
      Fragment weights[batch_size][2][2];
      OTFLOW_UNROLL for (int i = 0; i < 4 * batch_size; ++i) {
        const Fragment *source =
            right.get_fragments(min(n_tile + i / 2 % 2, right.n_tiles - 1), i % 2, lane.index);
        weights[i / 4][i / 2 % 2][i % 2] =
            load_constant(source + min(first + i / 4, k_tiles - 1) * warp_size);
      }
      OTFLOW_UNROLL for (int i = 0; i < 2; ++i) {
        OTFLOW_UNROLL for (int step = 0; step < batch_size; ++step) {
          if (i >= tile_count || first + step >= k_tiles)
            continue;
          const Fragment *source = get_left_fragments(m_tile + i, first + step, lane.index);
          const Fragment high = source[0], low = source[warp_size];
          OTFLOW_UNROLL for (int j = 0; j < 2; ++j) {
            FloatVector top{}, bottom{};
            add_product(corrections[i][j][0], corrections[i][j][1], high, weights[step][j][1]);
            add_product(top, bottom, high, weights[step][j][0]);
            add_product(corrections[i][j][0], corrections[i][j][1], low, weights[step][j][0]);
            sums[i][j][0] += top, sums[i][j][1] += bottom;
          }
        }
      }
    }
    OTFLOW_UNROLL for (int i = 0; i < 8; ++i) sums[i / 4][i / 2 % 2][i % 2] +=
        corrections[i / 4][i / 2 % 2][i % 2] * (1 / low_plane_scale);
  }

  template <class Store>
  OTFLOW_INLINE void finish_task(Sums &sums, Lane lane, int m_tile, int tile_count, int n_tile,
                                 Store store) const {
    const int row_end = min(m, fragment_size * (m_tile + tile_count));
    const auto for_each_sum = [&](auto body) {
      OTFLOW_UNROLL for (int i = 0; i < 8; ++i) {
        const int r = fragment_size * (m_tile + i / 4) + 8 * (i % 2) + lane.get_row(),
                  c = fragment_size * (n_tile + i / 2 % 2) + lane.get_column();
        if (r < row_end && c < n)
          body(r, c, sums[i / 4][i / 2 % 2][i % 2]);
      }
    };
    // Two loops: a load after a store would have to wait for it.
    for_each_sum([&](int r, int c, FloatVector &sum) {
      sum = sum * right.load_column_units(c) * get_staging_buffer<float>()[r] +
            (addend.data ? addend(r, c) : FloatVector{});
    });
    for_each_sum(store);
  }
};

// Not inlined, so that a kernel contains one copy for each type of `store`.
template <class Store>
OTFLOW_NOINLINE void run_split_gemm(const SplitGemm gemm, const Store store) {
  gemm.run(store);
}

} // namespace otflow::OTFLOW_TARGET
