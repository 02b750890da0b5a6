// A weight matrix as the right operand of the tensor cores.
#pragma once

#include "backends/cuda/mma/fragments.h"

namespace otflow::OTFLOW_TARGET {

// Entry (k, n) is row_scales[k] * column_units[n] times a split float16. The scales are powers of
// two, and a left operand is multiplied by `row_scales` before its own rows are scaled. So the
// precision does not depend on the scale of an input, of a unit or of a row.
struct FragmentMatrix {
  float *data = nullptr;
  int k_tiles = 0, n_tiles = 0; // in fragments

  // Each phase of `pack` needs a launch of its own.
  static constexpr int phase_count = 3;

  FragmentMatrix() = default;
  FragmentMatrix(float *memory, int k, int n)
      : data(memory), k_tiles(ceil_div(k, fragment_size)), n_tiles(ceil_div(n, fragment_size)) {}

  // Returns the number of floats in `data`.
  Index get_size() const {
    return fragment_size * (k_tiles + n_tiles + Index(k_tiles) * n_tiles * fragment_size);
  }

  OTFLOW_INLINE FloatVector load_row_scales(int k) const { return load_scales(k); }
  OTFLOW_INLINE FloatVector load_column_units(int n) const {
    return load_scales(fragment_size * k_tiles + n);
  }

  // Returns a lane's fragment of the first k tile. Those of the others follow `warp_size` apart.
  OTFLOW_INLINE Fragment *get_fragments(int n_tile, int plane, int lane) const {
    return reinterpret_cast<Fragment *>(data + fragment_size * (k_tiles + n_tiles)) +
           (2 * n_tile + plane) * k_tiles * warp_size + lane;
  }

  // The whole grid must call this. get_entry(k, n) must be 0 outside the matrix.
  template <class GetEntry> OTFLOW_INLINE void pack(int phase, GetEntry get_entry) const {
    const Lane lane;
    const int k_count = fragment_size * k_tiles, n_count = fragment_size * n_tiles;
    float *row_scales = data, *column_units = data + k_count;
    const auto get_scaled = [=](int k, int n) {
      return get_entry(k, n) * invert_power_of_two(row_scales[k]);
    };
    const int task_count = phase == 0 ? k_count : phase == 1 ? n_count : k_tiles * n_tiles;
    for (int task = get_block_index() * warps_per_block + lane.warp; task < task_count;
         task += get_block_count() * warps_per_block) {
      if (phase == 2) {
        const int k_tile = task % k_tiles, n_tile = task / k_tiles;
        FloatVector pairs[2];
        OTFLOW_UNROLL for (int i = 0; i < 8; ++i) {
          const int k = fragment_size * k_tile + lane.get_column() + i % 4,
                    n = fragment_size * n_tile + lane.get_row() / 2 * 4 + lane.get_row() % 2 +
                        i / 4 * 2;
          pairs[i % 2][i / 2] = get_scaled(k, n) * invert_power_of_two(column_units[n]);
        }
        store_planes(get_fragments(n_tile, 0, lane.index) + k_tile * warp_size,
                     get_fragments(n_tile, 1, lane.index) + k_tile * warp_size, pairs[0], pairs[1]);
        continue;
      }
      float maximum = 0;
      OTFLOW_UNROLL_BY(4)
      for (int i = lane.index; i < (phase == 0 ? n_count : k_count); i += warp_size)
        maximum = ::fmaxf(maximum, abs(phase == 0 ? get_entry(task, i) : get_scaled(i, task)));
      maximum = reduce_lane_maximum(maximum, warp_size);
      if (lane.index == 0 && phase == 0)
        row_scales[task] = round_to_power_of_two(maximum, 0x1p-126f);
      if (lane.index == 0 && phase == 1)
        column_units[task] = choose_unit(maximum);
    }
  }

private:
  OTFLOW_INLINE FloatVector load_scales(int offset) const {
    return load_constant(reinterpret_cast<const FloatVector *>(data + offset));
  }
};

} // namespace otflow::OTFLOW_TARGET
