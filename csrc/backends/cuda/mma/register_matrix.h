// Matrices that stay in the block's registers through a chain of float16 products.
#pragma once

#include "backends/cuda/mma/fragment_matrix.h"

namespace otflow::OTFLOW_TARGET {

// How the warps share matrices of `width` columns. A team of warps holds 16 rows of each matrix,
// and each of its warps some tiles of 16 columns.
struct WarpLayout {
  // The fragments that a warp holds, of 8 registers each. An adjoint needs more other registers.
  static constexpr int forward_fragments = 16, adjoint_fragments = 12;

  int tiles_per_warp, warps_per_team, team_count;

  OTFLOW_HOST_DEVICE explicit WarpLayout(int width)
      : tiles_per_warp(width <= 2 * fragment_size * warps_per_block ? 2 : 4),
        warps_per_team(ceil_div(width, fragment_size * tiles_per_warp)),
        team_count(warps_per_block / warps_per_team) {}

  OTFLOW_HOST_DEVICE int get_row_count() const { return fragment_size * team_count; }
  // A matrix whose product is split counts twice.
  int get_max_matrices(bool is_adjoint) const {
    return (is_adjoint ? adjoint_fragments : forward_fragments) / tiles_per_warp;
  }
  std::size_t get_staging_bytes(int matrix_count) const {
    return staging_header_bytes + fragment_bytes * warps_per_block * tiles_per_warp * matrix_count;
  }
};

// One of the vectors that a lane holds of each matrix.
struct VectorPosition {
  int index; // within the lane
  int r, c;
  bool is_valid;

  OTFLOW_INLINE FloatVector load(Tile<float> tile) const {
    return is_valid ? tile(r, c) : FloatVector{};
  }
  OTFLOW_INLINE void store(Tile<float> tile, const FloatVector &value) const {
    if (is_valid)
      tile(r, c) = value;
  }
};

// `matrix_count` matrices with the same rows and columns. The caller keeps the other matrices, and
// the entries at invalid positions, zero. Every thread of the block must call the methods that
// have barriers: `multiply` and `reduce_columns`.
template <int Tiles, int Fragments> class RegisterMatrices {
public:
  static constexpr int capacity = Fragments / Tiles;
  using Column = FloatVector[capacity]; // the vectors of all matrices at one position

  OTFLOW_INLINE RegisterMatrices(int width, int first_row, int row_end, int count)
      : matrix_count(count), width_(width), row_end_(row_end) {
    const WarpLayout layout(width);
    const Lane lane;
    warps_per_team_ = layout.warps_per_team;
    team = lane.warp / warps_per_team_;
    team_count = min(layout.team_count, ceil_div(row_end - first_row, fragment_size));
    first_tile_ = lane.warp % warps_per_team_ * Tiles;
    lane_ = lane.index;
    top_row_ = first_row + fragment_size * team + lane.get_row();
  }

  int matrix_count, team;
  int team_count; // of the teams that have rows

  // Calls body(position, column) for each position of the lane, valid or not.
  template <class Body> OTFLOW_INLINE void for_each_position(Body body) {
    if (!is_active())
      return;
    OTFLOW_UNROLL for (int i = 0; i < 2 * Tiles; ++i) {
      const int r = top_row_ + 8 * (i % 2), c = get_column(i / 2);
      body(VectorPosition{i, r, c, r < row_end_ && c < width_}, values_[i / 2][i % 2]);
    }
  }

  // Calls body(matrix, g, c, top, bottom) with rows g and g + 8 of the team, for each valid c.
  template <class Body> OTFLOW_INLINE void for_each_row_pair(Body body) const {
    OTFLOW_UNROLL for (int i = 0; i < Tiles * capacity; ++i) {
      const int tile = i / capacity, k = i % capacity;
      if (is_active() && k < matrix_count && get_column(tile) < width_)
        body(k, lane_ / 4, get_column(tile), values_[tile][0][k], values_[tile][1][k]);
    }
  }

  // Multiplies each matrix by `right`: in one float16 product, or in three if `is_split`.
  OTFLOW_INLINE void multiply(const FragmentMatrix &right, bool is_split) {
    FloatVector scales[Tiles];
    OTFLOW_UNROLL for (int i = 0; i < Tiles; ++i) scales[i] =
        right.load_row_scales(clamp_column(i, right));
    if (is_active())
      store_row_maxima(scales);
    sync_threads();
    float units[2] = {};
    if (is_active())
      stage_operand(units, scales, is_split);
    sync_threads();
    OTFLOW_UNROLL for (int i = 0; i < 2 * Tiles * capacity; ++i)
        values_[i / capacity / 2][i / capacity % 2][i % capacity] = {};
    // The two corrections come first, so that they are scaled before the main term is added.
    OTFLOW_UNROLL_BY(1) for (int term = is_split ? 0 : 2; is_active() && term < 3; ++term) {
      accumulate(get_operand(term == 0, is_split), right, term == 1);
      if (term == 0)
        continue;
      for_each_position([&](VectorPosition position, Column &column) {
        const FloatVector unit = right.load_column_units(clamp_column(position.index / 2, right)) *
                                 (position.is_valid ? units[position.index % 2] : 0);
        const FloatVector factor = term == 1 ? FloatVector{} + 1 / low_plane_scale : unit;
        OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) column[k] = column[k] * factor;
      });
    }
  }

  // Calls store(matrix, c, sum) once for each vector of columns, with its sum over all rows.
  template <class Store> OTFLOW_INLINE void reduce_columns(Store store) const {
    FloatVector *staged = reinterpret_cast<FloatVector *>(get_staged_fragments());
    const auto get_sum = [=, tile_count = count_tiles(), count = matrix_count](
                             int team_index, int k, int g, int c) -> FloatVector & {
      return staged[((team_index * count + k) * tile_count + c / fragment_size) * warp_size +
                    4 * g + c % fragment_size / 4];
    };
    sync_threads();
    for_each_row_pair([&](int k, int g, int c, const FloatVector &top, const FloatVector &bottom) {
      get_sum(team, k, g, c) = top + bottom;
    });
    sync_threads();
    const int vector_count = ceil_div(width_, 4);
    OTFLOW_UNROLL_BY(1)
    for (int i = reload_thread_index(); i < matrix_count * vector_count; i += threads_per_block) {
      const int k = i / vector_count, c = i % vector_count * 4;
      FloatVector sum{};
      OTFLOW_UNROLL_BY(1) for (int team_index = 0; team_index < team_count; ++team_index) {
        OTFLOW_UNROLL for (int g = 0; g < 8; ++g) sum += get_sum(team_index, k, g, c);
      }
      store(k, c, sum);
    }
    sync_threads();
  }

private:
  OTFLOW_INLINE bool is_active() const { return team < team_count; }
  OTFLOW_INLINE int count_tiles() const { return warps_per_team_ * Tiles; }
  OTFLOW_INLINE int get_column(int tile) const {
    return fragment_size * (first_tile_ + tile) + lane_ % 4 * 4;
  }
  // A tile beyond `right` reads the last one, and its results are discarded.
  OTFLOW_INLINE int clamp_column(int tile, const FragmentMatrix &right) const {
    return min(get_column(tile), fragment_size * right.n_tiles - 4);
  }

  // The team's operand is ordered by plane, tile, matrix and lane.
  OTFLOW_INLINE Fragment *get_operand(int plane, bool is_split) const {
    return get_staged_fragments() +
           ((team << is_split) + plane) * count_tiles() * matrix_count * warp_size + lane_;
  }

  OTFLOW_INLINE float *get_row_maxima(int half) const {
    return get_staging_buffer<float>() + team * warps_per_team_ * fragment_size + 8 * half +
           lane_ / 4;
  }

  OTFLOW_INLINE void store_row_maxima(const FloatVector (&scales)[Tiles]) const {
    OTFLOW_UNROLL for (int half = 0; half < 2; ++half) {
      float maximum = 0;
      OTFLOW_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
        // The minimum keeps a scale over the row's unit finite, in a row of zeros too.
        FloatVector maxima = FloatVector{} + 0x1p-113f;
        OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) {
          OTFLOW_UNROLL for (int i = 0; i < 4; ++i) maxima[i] =
              ::fmaxf(maxima[i], abs(values_[tile][half][k][i]));
        }
        maximum = update_max_magnitude(maximum, maxima * scales[tile]);
      }
      maximum = reduce_lane_maximum(maximum, 4);
      if (lane_ % 4 == 0)
        get_row_maxima(half)[first_tile_ / Tiles * fragment_size] = maximum;
    }
  }

  // Divides each row, in all matrices, by a power of two of its own, and returns that in `units`.
  OTFLOW_INLINE void stage_operand(float (&units)[2], const FloatVector (&scales)[Tiles],
                                   bool is_split) const {
    OTFLOW_UNROLL for (int half = 0; half < 2; ++half) {
      float maximum = 0;
      OTFLOW_UNROLL for (int warp = 0; warp < warps_per_block; ++warp) maximum =
          ::fmaxf(maximum, get_row_maxima(half)[min(warp, warps_per_team_ - 1) * fragment_size]);
      units[half] = choose_unit(maximum);
    }
    // Two copies of the loop keep the low plane's conversions out of the unsplit one.
    if (is_split)
      store_operand<true>(units, scales);
    else
      store_operand<false>(units, scales);
  }

  template <bool IsSplit>
  OTFLOW_INLINE void store_operand(const float (&units)[2],
                                   const FloatVector (&scales)[Tiles]) const {
    OTFLOW_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      const FloatVector top = scales[tile] * invert_power_of_two(units[0]),
                        bottom = scales[tile] * invert_power_of_two(units[1]);
      OTFLOW_UNROLL for (int k = 0; k < capacity >> IsSplit; ++k) {
        const int offset = ((first_tile_ + tile) * matrix_count + k) * warp_size;
        if (k < matrix_count)
          store_left_operand(get_operand(0, IsSplit) + offset,
                             IsSplit ? get_operand(1, IsSplit) + offset : nullptr,
                             values_[tile][0][k] * top, values_[tile][1][k] * bottom);
      }
    }
  }

  // Each fragment of the weights goes from L2 to registers one k tile ahead, and multiplies every
  // matrix.
  OTFLOW_INLINE void accumulate(const Fragment *left, const FragmentMatrix &right, int plane) {
    const Fragment *sources[Tiles];
    Fragment next[Tiles];
    OTFLOW_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      sources[tile] = right.get_fragments(min(first_tile_ + tile, right.n_tiles - 1), plane, lane_);
      next[tile] = load_constant(sources[tile]);
    }
    OTFLOW_UNROLL_BY(1)
    for (int k_tile = 1; k_tile <= right.k_tiles; ++k_tile, left += matrix_count * warp_size) {
      Fragment weights[Tiles];
      OTFLOW_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
        weights[tile] = next[tile];
        next[tile] = load_constant(sources[tile] + min(k_tile, right.k_tiles - 1) * warp_size);
      }
      // Branches limit the scheduling of the loads, so a full pass has none.
      if (matrix_count == capacity)
        add_products(left, weights, capacity);
      else
        add_products(left, weights, matrix_count);
    }
  }

  OTFLOW_INLINE void add_products(const Fragment *left, const Fragment (&weights)[Tiles],
                                  int count) {
    Fragment next = left[0];
    OTFLOW_UNROLL for (int k = 0; k < capacity; ++k) {
      if (k >= count)
        break;
      const Fragment fragment = next;
      next = left[min(k + 1, count - 1) * warp_size];
      OTFLOW_UNROLL for (int tile = 0; tile < Tiles; ++tile)
          add_product(values_[tile][0][k], values_[tile][1][k], fragment, weights[tile]);
    }
  }

  Column values_[Tiles][2] = {};
  int width_, row_end_, warps_per_team_, first_tile_, lane_, top_row_;
};

} // namespace otflow::OTFLOW_TARGET
