// Conversions between float32 vectors and the tensor cores' fragments.
//
// Lane 4 g + t of a warp holds columns 4 t to 4 t + 3 of rows g and g + 8 of a 16 x 16 matrix, both
// in a left operand and in a result. The hardware assigns the columns differently, so a right
// operand is packed with the same permutation of its rows and of its columns.
#pragma once

#include "backends/cuda/block.h"

#ifdef __CUDACC__
#include "backends/cuda/mma/instructions.h"
#else
#include "backends/emulator/instructions.h"
#endif

namespace otflow::OTFLOW_TARGET {

constexpr int warps_per_block = threads_per_block / warp_size;
constexpr int fragment_size = 16; // rows and columns
constexpr std::size_t fragment_bytes = warp_size * sizeof(Fragment);

using FloatVector = Vector<float>;

// A split value is high + low / `low_plane_scale`. The scale keeps `low` a normal float16.
constexpr float low_plane_scale = 2048;

struct Lane {
  int warp, index;

  OTFLOW_INLINE Lane() : Lane(reload_thread_index()) {}
  OTFLOW_INLINE explicit Lane(int thread) : warp(thread / warp_size), index(thread % warp_size) {}
  OTFLOW_INLINE int get_row() const { return index / 4; }
  OTFLOW_INLINE int get_column() const { return index % 4 * 4; }
};

// The staging buffer holds one float for each of 128 rows, and then left operands.
constexpr int max_operand_rows = warps_per_block * fragment_size;
constexpr std::size_t staging_header_bytes = max_operand_rows * sizeof(float);
OTFLOW_INLINE Fragment *get_staged_fragments() {
  return reinterpret_cast<Fragment *>(get_shared_memory() + staging_header_bytes);
}

// (top, bottom) += left * right.
OTFLOW_INLINE void add_product(FloatVector &top, FloatVector &bottom, const Fragment &left,
                               const Fragment &right) {
  float sums[2][4] = {{top[0], top[1], bottom[0], bottom[1]},
                      {top[2], top[3], bottom[2], bottom[3]}};
  run_mma<HalfFormat::float16>(sums, left, right);
  top = {sums[0][0], sums[0][1], sums[1][0], sums[1][1]};
  bottom = {sums[0][2], sums[0][3], sums[1][2], sums[1][3]};
}

// Returns the fragment whose word i holds first[i] and second[i].
template <HalfFormat Format>
OTFLOW_INLINE Fragment pack_pairs(const FloatVector &first, const FloatVector &second) {
  Fragment fragment;
  OTFLOW_UNROLL for (int i = 0; i < 4; ++i) fragment.words[i] =
      pack_pair<Format>(first[i], second[i]);
  return fragment;
}

// Like `pack_pairs`, for `scale` times the rounding errors of `high`.
template <HalfFormat Format>
OTFLOW_INLINE Fragment pack_errors(FloatVector first, FloatVector second, const Fragment &high,
                                   float scale) {
  constexpr bool is_float16 = Format == HalfFormat::float16;
  OTFLOW_UNROLL for (int i = 0; i < 4; ++i) {
    const std::uint32_t word = high.words[i];
    first[i] -= is_float16 ? convert_float16(std::uint16_t(word)) : cast_bits<float>(word << 16);
    second[i] -= is_float16 ? convert_float16(std::uint16_t(word >> 16))
                            : cast_bits<float>(word & 0xffff0000);
  }
  return pack_pairs<Format>(first * scale, second * scale);
}

// Stores the float16 pairs of `first` and `second`, and their low plane unless `low` is null.
OTFLOW_INLINE void store_planes(Fragment *high, Fragment *low, const FloatVector &first,
                                const FloatVector &second) {
  const Fragment rounded = pack_pairs<HalfFormat::float16>(first, second);
  *high = rounded;
  if (low)
    *low = pack_errors<HalfFormat::float16>(first, second, rounded, low_plane_scale);
}

// Stores a lane's two rows of a left operand.
OTFLOW_INLINE void store_left_operand(Fragment *high, Fragment *low, const FloatVector &top,
                                      const FloatVector &bottom) {
  store_planes(high, low, {top[0], bottom[0], top[2], bottom[2]},
               {top[1], bottom[1], top[3], bottom[3]});
}

// Returns the largest power of two that is at most `magnitude`, within [`minimum`, 2^126].
OTFLOW_INLINE float round_to_power_of_two(float magnitude, float minimum) {
  const float power = cast_bits<float>(cast_bits<std::uint32_t>(magnitude) & 0x7f800000);
  return ::fminf(::fmaxf(power, minimum), 0x1p126f);
}
OTFLOW_INLINE float invert_power_of_two(float power) {
  return cast_bits<float>(0x7f000000 - cast_bits<std::uint32_t>(power));
}
// Returns the power of two that divides `magnitude` into [2^13, 2^15). This leaves 27 binades of
// normal float16 values below it.
OTFLOW_INLINE float choose_unit(float magnitude) {
  return round_to_power_of_two(magnitude, 0x1p-113f) * 0x1p-13f;
}

// These ignore NaN, which reaches the results through the operands.
OTFLOW_INLINE float update_max_magnitude(float maximum, const FloatVector &values) {
  OTFLOW_UNROLL for (int i = 0; i < 4; ++i) maximum = ::fmaxf(maximum, abs(values[i]));
  return maximum;
}
// Returns the maximum over each aligned group of `group_size` lanes, a power of two.
OTFLOW_INLINE float reduce_lane_maximum(float value, int group_size) {
  for (int mask = 1; mask < group_size; mask *= 2)
    value = ::fmaxf(value, shuffle_xor(value, mask));
  return value;
}

} // namespace otflow::OTFLOW_TARGET
