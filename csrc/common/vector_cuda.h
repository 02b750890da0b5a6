// The CUDA vector type: the 16 bytes that a thread moves with one load or store.
#pragma once

#include "common/platform.h"

#include <cmath>

namespace otflow::OTFLOW_TARGET {

template <class E, int Size> struct SimdArray;

template <class T> constexpr int lane_count = 16 / sizeof(T);
template <class T> using Vector = SimdArray<T, lane_count<T>>;
template <class T> constexpr int panel_width = 2 * lane_count<T>;
// A warp reads along a row, so packed panels are adjacent and form a row-major matrix.
constexpr bool has_contiguous_panels = false;
template <class T> constexpr bool has_unpacked_gemm = false;

OTFLOW_INLINE float abs(float a) { return ::fabsf(a); }
OTFLOW_INLINE double abs(double a) { return ::fabs(a); }
OTFLOW_INLINE float copysign(float a, float sign) { return ::copysignf(a, sign); }
OTFLOW_INLINE double copysign(double a, double sign) { return ::copysign(a, sign); }

// Unlike fmin, these propagate a NaN in `a`.
OTFLOW_INLINE float clamp_max(float a, float limit) { return limit < a ? limit : a; }
OTFLOW_INLINE double clamp_max(double a, double limit) { return limit < a ? limit : a; }

template <class Bits, class T> OTFLOW_INLINE T shift_bits_left(T a, int bit_count) {
  return cast_bits<T>(cast_bits<Bits>(a) << bit_count);
}
// These move the low bits of the mantissa of `a` into the exponent field.
OTFLOW_INLINE float shift_into_exponent(float a) { return shift_bits_left<std::uint32_t>(a, 23); }
OTFLOW_INLINE double shift_into_exponent(double a) { return shift_bits_left<std::uint64_t>(a, 52); }

// Sums pairwise, which shortens the dependency chain.
template <class T, int Count = lane_count<T>>
OTFLOW_INLINE T sum_lanes(const Vector<T> &vector, int first_lane = 0) {
  if constexpr (Count == 1)
    return vector[first_lane];
  else
    return sum_lanes<T, Count / 2>(vector, first_lane) +
           sum_lanes<T, Count / 2>(vector, first_lane + Count / 2);
}

// Transposes a block of `panel_width` x `panel_width` values.
template <class T>
OTFLOW_INLINE void transpose_block(T *destination, int destination_stride, const T *source,
                                   int source_stride) {
  for (int i = 0; i < panel_width<T>; ++i)
    for (int j = 0; j < panel_width<T>; ++j)
      destination[i * destination_stride + j] = source[j * source_stride + i];
}

} // namespace otflow::OTFLOW_TARGET
