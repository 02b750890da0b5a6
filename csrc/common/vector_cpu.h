// The CPU vector type: a GCC/Clang vector extension with the instruction set's register width.
#pragma once

#include "common/platform.h"

#include <type_traits>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace otflow::OTFLOW_TARGET {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

template <class T> struct VectorTraits {
  typedef T type __attribute__((vector_size(vector_bytes)));
};
template <class T> using Vector = typename VectorTraits<T>::type;
template <class T> constexpr int lane_count = vector_bytes / sizeof(T);
template <class T> constexpr int panel_width = 2 * lane_count<T>;
// The GEMM microkernel reads a panel along k, so each packed panel is contiguous.
constexpr bool has_contiguous_panels = true;
template <class T> constexpr bool has_unpacked_gemm = true;

template <class V> using Element = std::remove_cvref_t<decltype(V{}[0])>;
template <class V>
using Bits = Vector<std::conditional_t<sizeof(Element<V>) == 4, std::uint32_t, std::uint64_t>>;
template <class V>
concept NativeVector = std::is_same_v<V, Vector<float>> || std::is_same_v<V, Vector<double>>;

template <NativeVector V> OTFLOW_INLINE V abs(V a) { return V(Bits<V>(a) & ~Bits<V>(-V{})); }

template <NativeVector V> OTFLOW_INLINE V copysign(V a, V sign) {
  return V(Bits<V>(abs(a)) | (Bits<V>(sign) & Bits<V>(-V{})));
}

// Propagates a NaN in `a`.
template <NativeVector V> OTFLOW_INLINE V clamp_max(V a, Element<V> limit) {
  const V limits = V{} + limit;
  // Intrinsics, because GCC compiles the comparison with a constant to two instructions.
#if defined(__AVX512F__)
  // The unmasked intrinsics trigger GCC 12's warning about uninitialized values.
  if constexpr (sizeof(limit) == 4)
    return _mm512_maskz_min_ps(0xffff, limits, a);
  else
    return _mm512_maskz_min_pd(0xff, limits, a);
#elif defined(__AVX2__)
  if constexpr (sizeof(limit) == 4)
    return _mm256_min_ps(limits, a);
  else
    return _mm256_min_pd(limits, a);
#else
  return limits < a ? limits : a;
#endif
}

OTFLOW_INLINE Vector<double> sqrt(Vector<double> a) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_pd(0xff, a);
#elif defined(__AVX2__)
  return _mm256_sqrt_pd(a);
#else
  return Vector<double>{__builtin_sqrt(a[0]), __builtin_sqrt(a[1])};
#endif
}

// Moves the low bits of the mantissa of `a` into the exponent field.
template <NativeVector V> OTFLOW_INLINE V shift_into_exponent(V a) {
  return V(Bits<V>(a) << (sizeof(Element<V>) == 4 ? 23 : 52));
}

template <class T> OTFLOW_INLINE Vector<T> load_unaligned(const T *address) {
  Vector<T> vector;
  __builtin_memcpy(&vector, address, sizeof(vector));
  return vector;
}

// Prevents GCC from reloading `a` from memory at each use.
template <NativeVector V> OTFLOW_INLINE V pin_to_register(V a) {
#ifdef __x86_64__
  asm("" : "+v"(a));
#endif
  return a;
}

// Returns a mask in which the first `count` lanes are set.
template <NativeVector V> OTFLOW_INLINE Bits<V> make_prefix_mask(int count) {
  V indices;
  OTFLOW_UNROLL for (int lane = 0; lane < lane_count<Element<V>>; ++lane) indices[lane] = lane;
  return Bits<V>(indices < Element<V>(count));
}

// These set the other lanes to zero, including lanes that hold NaN.
template <NativeVector V> OTFLOW_INLINE V keep_lanes_before(int end_lane, V a) {
  return V(Bits<V>(a) & make_prefix_mask<V>(end_lane));
}
template <NativeVector V> OTFLOW_INLINE V keep_lanes_from(int first_lane, V a) {
  return V(Bits<V>(a) & ~make_prefix_mask<V>(first_lane));
}

// Interleaves the low (`Half` = 0) or high (`Half` = 1) halves of `a` and `b`.
template <int Half, NativeVector V, int... Lane>
OTFLOW_INLINE V interleave_lanes(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int count = sizeof...(Lane);
  return __builtin_shufflevector(a, b, (Lane % 2 * count + Half * count / 2 + Lane / 2)...);
}

template <int Distance, NativeVector V, int... Lane>
OTFLOW_INLINE V swap_lanes(V a, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, a, (Lane ^ Distance)...);
}

template <class T, int Distance = lane_count<T> / 2> OTFLOW_INLINE T sum_lanes(Vector<T> a) {
  if constexpr (Distance == 0)
    return a[0];
  else
    return sum_lanes<T, Distance / 2>(
        a + swap_lanes<Distance>(a, std::make_integer_sequence<int, lane_count<T>>{}));
}

// Returns a vector whose lane i is the sum of the lanes of `vectors[i]`. Overwrites `vectors`.
template <NativeVector V, int Count> OTFLOW_INLINE V sum_each_vector(V (&vectors)[Count]) {
  constexpr auto lanes = std::make_integer_sequence<int, Count>{};
  OTFLOW_UNROLL for (int half = Count / 2; half > 0; half /= 2) {
    OTFLOW_UNROLL for (int i = 0; i < half; ++i) {
      const V a = vectors[i], b = vectors[i + half];
      vectors[i] = interleave_lanes<0>(a, b, lanes) + interleave_lanes<1>(a, b, lanes);
    }
  }
  return vectors[0];
}

// Transposes a contiguous, aligned block of `panel_width` x `panel_width` values.
template <class T> inline void transpose_block(T *destination, int, const T *source, int) {
  using V = Vector<T>;
  constexpr int count = lane_count<T>;
  constexpr auto lanes = std::make_integer_sequence<int, count>{};
  for (int quadrant = 0; quadrant < 4; ++quadrant) {
    const int row_half = quadrant / 2, column_half = quadrant % 2;
    V rows[count], shuffled[count];
    OTFLOW_UNROLL for (int i = 0; i < count; ++i) rows[i] =
        reinterpret_cast<const V *>(source)[2 * (row_half * count + i) + column_half];
    // log2(count) perfect shuffles transpose the quadrant.
    OTFLOW_UNROLL for (int round = 1; round < count; round *= 2) {
      OTFLOW_UNROLL for (int i = 0; i < count / 2; ++i) {
        shuffled[2 * i] = interleave_lanes<0>(rows[i], rows[i + count / 2], lanes);
        shuffled[2 * i + 1] = interleave_lanes<1>(rows[i], rows[i + count / 2], lanes);
      }
      OTFLOW_UNROLL for (int i = 0; i < count; ++i) rows[i] = shuffled[i];
    }
    OTFLOW_UNROLL for (int i = 0; i < count; ++i) reinterpret_cast<V *>(
        destination)[2 * (column_half * count + i) + row_half] = rows[i];
  }
}

} // namespace otflow::OTFLOW_TARGET
