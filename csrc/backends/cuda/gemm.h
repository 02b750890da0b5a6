// The block-wide GEMM, in full float32 or float64 precision. Operands may be in shared or global
// memory. The right operand is streamed, so its size is unlimited.
#pragma once

#include "backends/cuda/block.h"

namespace otflow::OTFLOW_TARGET {

constexpr std::size_t gemm_staging_bytes = 37 * 1024;

// Computes `block_m` x `block_n` outputs at a time with `ThreadsM` x `threads_n` threads, each of
// which accumulates `Rows` x `Vectors` vectors in registers. Slices of `block_k` of both operands
// are double-buffered: the next one is loaded from memory while the current one is multiplied.
template <class T, int ThreadsM, int Rows, int Vectors> struct TiledGemm {
  using V = Vector<T>;
  static constexpr int threads_n = threads_per_block / ThreadsM;
  static constexpr int block_vectors = threads_n * Vectors;
  static constexpr int block_m = ThreadsM * Rows, block_n = block_vectors * lane_count<T>,
                       block_k = 8;
  // The padding avoids bank conflicts when the left slice is stored transposed.
  static constexpr int left_stride = block_m + lane_count<T>;
  static constexpr int buffer_size = block_k * (left_stride + block_n);
  static constexpr int left_load_count = ceil_div(block_m * block_k, threads_per_block);
  static constexpr int right_load_count = ceil_div(block_vectors * block_k, threads_per_block);
  static_assert(2 * buffer_size * sizeof(T) <= gemm_staging_bytes && Rows % lane_count<T> == 0);

  // Returns the number of instructions issued for each value of k.
  OTFLOW_INLINE static Index estimate_cost(const GemmArgs<T> &gemm) {
    return Index(ceil_div(gemm.m, block_m)) * ceil_div(gemm.n, block_n) *
           (Rows * Vectors * lane_count<T> + 4 * (Rows / lane_count<T> + Vectors));
  }

  // The part of a slice that one thread holds in registers on its way to shared memory.
  struct Fragment {
    T left[left_load_count];
    V right[right_load_count];
  };

  // The coordinates of a thread's first load from each operand's slice, and the steps to its next.
  // Loads are coalesced whether or not the left operand is transposed.
  struct LoadPattern {
    int row, row_step, left_k, left_k_step;
    int column, right_k;
    static constexpr int right_k_step = threads_per_block / block_vectors;

    OTFLOW_INLINE explicit LoadPattern(const GemmArgs<T> &gemm) {
      const int thread = reload_thread_index();
      const bool is_k_contiguous = gemm.left.k_stride == 1;
      row = is_k_contiguous ? thread / block_k : thread % block_m;
      row_step = is_k_contiguous ? threads_per_block / block_k : 0;
      left_k = is_k_contiguous ? thread % block_k : thread / block_m;
      left_k_step = is_k_contiguous ? 0 : threads_per_block / block_m;
      column = thread % block_vectors * lane_count<T>;
      right_k = thread / block_vectors;
    }
  };

  // `left` and `right` are the addresses of the thread's first loads. Entries beyond `m_remaining`,
  // `n_remaining` or `k_remaining`, counted from the slice's origin, are read as zero.
  OTFLOW_INLINE static void load_fragment(Fragment &fragment, const GemmArgs<T> &gemm,
                                          const LoadPattern &pattern, const T *left, const T *right,
                                          int m_remaining, int n_remaining, int k_remaining) {
    const int left_step =
        pattern.row_step * gemm.left.row_stride + pattern.left_k_step * gemm.left.k_stride;
    OTFLOW_UNROLL for (int i = 0; i < left_load_count; ++i) {
      const bool is_in_bounds = pattern.row + i * pattern.row_step < m_remaining &&
                                pattern.left_k + i * pattern.left_k_step < k_remaining;
      fragment.left[i] = is_in_bounds ? left[i * left_step] : T(0);
    }
    OTFLOW_UNROLL for (int i = 0; i < right_load_count; ++i) {
      const int k_offset = i * LoadPattern::right_k_step;
      fragment.right[i] = V{};
      if (pattern.column < n_remaining &&
          pattern.right_k + k_offset < min(k_remaining, int(block_k)))
        fragment.right[i] = *reinterpret_cast<const V *>(right + k_offset * gemm.right.k_stride);
    }
  }

  // `buffer` is in shared memory.
  OTFLOW_INLINE static void store_fragment(T *buffer, const Fragment &fragment,
                                           const LoadPattern &pattern) {
    static_assert(block_m * block_k % threads_per_block == 0 &&
                  threads_per_block % block_vectors == 0);
    T *left = buffer + pattern.left_k * left_stride + pattern.row;
    OTFLOW_UNROLL for (int i = 0; i < left_load_count; ++i)
        left[i * (pattern.left_k_step * left_stride + pattern.row_step)] = fragment.left[i];
    OTFLOW_UNROLL for (int i = 0; i < right_load_count; ++i) {
      const int index = i * threads_per_block + get_thread_index();
      if (index < block_vectors * block_k)
        reinterpret_cast<V *>(buffer + block_k * left_stride)[index] = fragment.right[i];
    }
  }

  OTFLOW_INLINE static void accumulate_slice(V (&sums)[Rows][Vectors], const T *buffer) {
    const T *left = buffer + get_thread_index() / threads_n * Rows;
    const V *right = reinterpret_cast<const V *>(buffer + block_k * left_stride) +
                     get_thread_index() % threads_n;
    // Fully unrolled, this loop hoists so many loads that the calling kernel spills registers.
    OTFLOW_UNROLL_BY(4) for (int k = 0; k < block_k; ++k) {
      V factors[Rows / lane_count<T>], weights[Vectors];
      OTFLOW_UNROLL for (int r = 0; r < Rows / lane_count<T>; ++r) factors[r] =
          reinterpret_cast<const V *>(left + k * left_stride)[r];
      OTFLOW_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] =
          right[k * block_vectors + v * threads_n];
      OTFLOW_UNROLL for (int r = 0; r < Rows; ++r) {
        OTFLOW_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] +=
            weights[v] * factors[r / lane_count<T>][r % lane_count<T>];
      }
    }
  }

  // Calls body(sum, entry) for each in-bounds accumulator and the corresponding vector of `tile`.
  template <class Body>
  OTFLOW_INLINE static void for_each_sum(V (&sums)[Rows][Vectors], Tile<T> tile, int m_remaining,
                                         int n_remaining, Body body) {
    const int thread = reload_thread_index();
    const int row = thread / threads_n * Rows, column = thread % threads_n * lane_count<T>;
    OTFLOW_UNROLL for (int r = 0; r < Rows; ++r) {
      OTFLOW_UNROLL for (int v = 0; v < Vectors; ++v) {
        if (row + r < m_remaining && column + v * threads_n * lane_count<T> < n_remaining)
          body(sums[r][v], tile(row + r, column + v * threads_n * lane_count<T>));
      }
    }
  }

  OTFLOW_INLINE static void run(const GemmArgs<T> &gemm) {
    // A buffer is overwritten two slices after it is read, with a barrier in between.
    int buffer_index = 0;
    for (int row = 0; row < gemm.m; row += block_m)
      for (int column = 0; column < gemm.n; column += block_n) {
        V sums[Rows][Vectors] = {};
        Fragment fragment;
        const LoadPattern pattern(gemm);
        const int m_remaining = gemm.m - row, n_remaining = gemm.n - column;
        const T *left = gemm.left.data + Index(row + pattern.row) * gemm.left.row_stride +
                        pattern.left_k * gemm.left.k_stride;
        const T *right = gemm.right.get_address(pattern.right_k, column + pattern.column);
        load_fragment(fragment, gemm, pattern, left, right, m_remaining, n_remaining, gemm.k);
        for (int k_remaining = gemm.k; k_remaining > 0; k_remaining -= block_k, buffer_index ^= 1) {
          T *buffer = get_staging_buffer<T>() + buffer_index * buffer_size;
          store_fragment(buffer, fragment, pattern);
          sync_threads();
          left += block_k * gemm.left.k_stride, right += block_k * gemm.right.k_stride;
          load_fragment(fragment, gemm, pattern, left, right, m_remaining, n_remaining,
                        k_remaining - block_k);
          accumulate_slice(sums, buffer);
        }
        // Two loops: `addend` may alias `destination`, so a load would wait for all prior stores.
        if (gemm.addend.data)
          for_each_sum(sums, gemm.addend.slice(row, column), m_remaining, n_remaining,
                       [](V &sum, V &entry) { sum += entry; });
        for_each_sum(sums, gemm.destination.slice(row, column), m_remaining, n_remaining,
                     [](V &sum, V &entry) { entry = sum; });
      }
    sync_threads();
  }
};

// A split-k GEMM for small m. No two threads use the same weight, so each reads its weights
// directly. Splitting k keeps many loads in flight; the partial sums are added in shared memory.
template <int Rows, class T> OTFLOW_INLINE void multiply_split_k(const GemmArgs<T> &gemm) {
  using V = Vector<T>;
  static_assert(Rows * threads_per_block * sizeof(V) <= gemm_staging_bytes);
  const int n_shift = ceil_log2(ceil_div(gemm.n, int(lane_count<T>)), 6);
  const int threads_n = 1 << n_shift, thread_n = get_thread_index() & (threads_n - 1),
            split = get_thread_index() >> n_shift;
  const int k_per_split = max(8, ceil_div(gemm.k, threads_per_block >> n_shift));
  const int split_count = ceil_div(gemm.k, k_per_split);
  const int k_begin = split * k_per_split, k_end = min(k_begin + k_per_split, gemm.k);
  V *partial_sums = get_staging_buffer<V>();

  for (int row = 0; row < gemm.m; row += Rows)
    for (int first_column = 0; first_column < gemm.n; first_column += threads_n * lane_count<T>) {
      const int column = first_column + thread_n * lane_count<T>,
                row_count = min(Rows, gemm.m - row);
      if (column < gemm.n && split < split_count) {
        V sums[Rows] = {};
        const T *right = gemm.right.get_address(k_begin, column);
        const T *left = gemm.left.data + Index(row) * gemm.left.row_stride +
                        Index(k_begin) * gemm.left.k_stride;
        OTFLOW_UNROLL_BY(4) for (int k = k_begin; k < k_end; ++k) {
          const V weights = *reinterpret_cast<const V *>(right);
          OTFLOW_UNROLL for (int r = 0; r < Rows; ++r) sums[r] +=
              weights * left[min(r, row_count - 1) * gemm.left.row_stride];
          left += gemm.left.k_stride, right += gemm.right.k_stride;
        }
        OTFLOW_UNROLL for (int r = 0; r < Rows; ++r)
            partial_sums[r * threads_per_block + get_thread_index()] = sums[r];
      }
      sync_threads();
      for (int r = split; r < row_count && column < gemm.n; r += threads_per_block >> n_shift) {
        V sum{};
        for (int i = 0; i < split_count; ++i)
          sum += partial_sums[r * threads_per_block + i * threads_n + thread_n];
        gemm.destination(row + r, column) =
            gemm.addend.data ? sum + gemm.addend(row + r, column) : sum;
      }
      sync_threads();
    }
}

// Runs `gemm` with the cheapest tiling. Not inlined, so that a kernel contains one copy of it.
template <class T> OTFLOW_NOINLINE void multiply_tiles(const GemmArgs<T> gemm) {
  if (gemm.m <= 4)
    return multiply_split_k<4>(gemm);
  if (gemm.m <= 16)
    return multiply_split_k<8>(gemm);
  using Narrow = TiledGemm<T, 32, 4, 1>;
  using Small = TiledGemm<T, 8, 4, 1>;
  using Square = TiledGemm<T, 16, 8, 2>;
  using Wide = TiledGemm<T, 8, 8, 2>;
  using Widest = TiledGemm<T, 4, 8, 2>;
  const Index narrow_cost = Narrow::estimate_cost(gemm), small_cost = Small::estimate_cost(gemm);
  const Index square_cost = Square::estimate_cost(gemm), wide_cost = Wide::estimate_cost(gemm);
  const Index min_cost = min(min(min(narrow_cost, small_cost), min(square_cost, wide_cost)),
                             Widest::estimate_cost(gemm));
  if (min_cost == square_cost)
    Square::run(gemm);
  else if (min_cost == wide_cost)
    Wide::run(gemm);
  else if (min_cost == narrow_cost)
    Narrow::run(gemm);
  else if (min_cost == small_cost)
    Small::run(gemm);
  else
    Widest::run(gemm);
}

} // namespace otflow::OTFLOW_TARGET
