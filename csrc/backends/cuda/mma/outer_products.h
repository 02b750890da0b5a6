// Block-wide sums of outer products, left' * right, in bfloat16. Their rows cannot be scaled
// separately, because the sum runs over the rows, so they need float32's range.
#pragma once

#include "backends/cuda/mma/fragments.h"

namespace otflow::OTFLOW_TARGET {

// An operand is a sequence of slabs of 16 rows. load(planes, slab, g, c) reads columns c to c + 3
// of the rows g and g + 8 of a slab, with one column in each word.

// A float32 tile, which is split into two planes as it is read.
struct TileOperand {
  static constexpr int plane_count = 2;
  Tile<float> tile;
  int row_count;

  OTFLOW_INLINE void load(Fragment (&planes)[2], int slab, int g, int c) const {
    const int row = fragment_size * slab + g;
    const FloatVector top = row < row_count ? tile(row, c) : FloatVector{},
                      bottom = row + 8 < row_count ? tile(row + 8, c) : FloatVector{};
    planes[0] = pack_pairs<HalfFormat::bfloat16>(top, bottom);
    planes[1] = pack_errors<HalfFormat::bfloat16>(top, bottom, planes[0], 1);
  }
};

// Slabs that are stored in one plane.
struct SlabOperand {
  static constexpr int plane_count = 1;
  Fragment *data;
  int vector_count; // of a row

  OTFLOW_HOST_DEVICE Index get_offset(int slab) const { return Index(slab) * 8 * vector_count; }
  OTFLOW_INLINE Fragment &get_entry(int slab, int g, int c) const {
    return data[(slab * 8 + g) * vector_count + c / 4];
  }
  OTFLOW_INLINE void load(Fragment (&planes)[1], int slab, int g, int c) const {
    planes[0] = get_entry(slab, g, c);
  }
  OTFLOW_INLINE void store(int slab, int g, int c, const FloatVector &top,
                           const FloatVector &bottom) const {
    get_entry(slab, g, c) = pack_pairs<HalfFormat::bfloat16>(top, bottom);
  }
};

// A warp's sums for 32 x 32 entries. Lane 4 g + t reads columns 4 g to 4 g + 3 of both operands,
// and accumulates rows 4 g to 4 g + 3 and columns 8 t to 8 t + 7. No transposition is needed.
struct OuterProductSums {
  float values[2][2][2][4] = {};

  // `left` and `right` hold the row pairs t and t + 4.
  OTFLOW_INLINE void add(const Fragment &left_0, const Fragment &left_1, const Fragment &right_0,
                         const Fragment &right_1) {
    OTFLOW_UNROLL for (int i = 0; i < 4; i += 2) {
      OTFLOW_UNROLL for (int j = 0; j < 4; j += 2) run_mma<HalfFormat::bfloat16>(
          values[i / 2][j / 2],
          {left_0.words[i], left_0.words[i + 1], left_1.words[i], left_1.words[i + 1]},
          {right_0.words[j], right_1.words[j], right_0.words[j + 1], right_1.words[j + 1]});
    }
  }

  // Adds the sums to `destination`, of which `m` rows and `n` columns remain.
  OTFLOW_INLINE void add_to_tile(Lane lane, Tile<float> destination, int m, int n) const {
    FloatVector totals[8] = {};
    const auto for_each_total = [&](auto body) {
      OTFLOW_UNROLL for (int i = 0; i < 8; ++i) {
        const int r = 4 * lane.get_row() + i / 2, c = 2 * lane.get_column() + i % 2 * 4;
        if (r < m && c < n)
          body(i, destination(r, c));
      }
    };
    for_each_total([&](int i, const FloatVector &entry) { totals[i] = entry; });
    for_each_total([&](int i, FloatVector &entry) {
      const auto &sums = values[i / 4];
      entry = totals[i] + FloatVector{sums[0][0][i % 4], sums[0][1][i % 4], sums[1][0][i % 4],
                                      sums[1][1][i % 4]};
    });
  }
};

// destination (m x n) += left' * right. A warp computes `Size` x `Size` blocks of 32 x 32 entries,
// and adds the slabs in order, so the result is reproducible.
template <int Size, class Operand>
OTFLOW_NOINLINE void accumulate_outer_products(const Tile<float> destination, const Operand left,
                                               const Operand right, int m, int n, int slab_count) {
  constexpr int task_size = 32 * Size, plane_count = Operand::plane_count;
  const Lane lane;
  const int n_tasks = ceil_div(n, task_size);
  OTFLOW_UNROLL_BY(1)
  for (int task = lane.warp; task < ceil_div(m, task_size) * n_tasks; task += warps_per_block) {
    const int first_row = task / n_tasks * task_size, first_column = task % n_tasks * task_size;
    OuterProductSums sums[Size][Size];
    OTFLOW_UNROLL_BY(3 - Size) for (int slab = 0; slab < slab_count; ++slab) {
      Fragment lefts[Size][2][plane_count], rights[Size][2][plane_count];
      // A column beyond the operand repeats the last vector. Its sums are not stored.
      OTFLOW_UNROLL for (int i = 0; i < 2 * Size; ++i) {
        const int g = lane.index % 4 + i % 2 * 4, offset = i / 2 * 32 + 4 * lane.get_row();
        left.load(lefts[i / 2][i % 2], slab, g, min(first_row + offset, (m - 1) & ~3));
        right.load(rights[i / 2][i % 2], slab, g, min(first_column + offset, (n - 1) & ~3));
      }
      OTFLOW_UNROLL for (int i = 0; i < Size * Size; ++i) {
        const auto &a = lefts[i / Size], &b = rights[i % Size];
        OTFLOW_UNROLL for (int term = 0; term < 2 * plane_count - 1; ++term)
            sums[i / Size][i % Size]
                .add(a[0][term % 2], a[1][term % 2], b[0][term / 2], b[1][term / 2]);
      }
    }
    OTFLOW_UNROLL for (int i = 0; i < Size * Size; ++i) {
      const int row = first_row + i / Size * 32, column = first_column + i % Size * 32;
      sums[i / Size][i % Size].add_to_tile(lane, destination.slice(row, column), m - row,
                                           n - column);
    }
  }
  sync_threads();
}

} // namespace otflow::OTFLOW_TARGET
