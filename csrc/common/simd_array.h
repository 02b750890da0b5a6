// A fixed-size array with elementwise arithmetic, which is the vector type on CUDA.
#pragma once

#include "common/platform.h"

namespace otflow::OTFLOW_TARGET {

template <class E, int Size> struct alignas(alignof(E) < 16 ? 16 : alignof(E)) SimdArray {
  E elements[Size];

  OTFLOW_INLINE E &operator[](int i) { return elements[i]; }
  OTFLOW_INLINE const E &operator[](int i) const { return elements[i]; }
};

// Returns element `i` of an array, and broadcasts a scalar.
template <class E, int Size>
OTFLOW_INLINE const E &get_element(const SimdArray<E, Size> &array, int i) {
  return array[i];
}
OTFLOW_INLINE float get_element(float scalar, int) { return scalar; }
OTFLOW_INLINE double get_element(double scalar, int) { return scalar; }

#define OTFLOW_RETURN_ELEMENTWISE(expression)                                                      \
  SimdArray<E, Size> result;                                                                       \
  OTFLOW_UNROLL for (int i = 0; i < Size; ++i) result[i] = expression;                             \
  return result;

#define OTFLOW_DEFINE_OPERATOR(symbol)                                                             \
  template <class E, int Size, class Other>                                                        \
  OTFLOW_INLINE SimdArray<E, Size> operator symbol(const SimdArray<E, Size> &a, const Other &b) {  \
    OTFLOW_RETURN_ELEMENTWISE(a[i] symbol get_element(b, i))                                       \
  }

// Only the right operand may be a scalar.
OTFLOW_DEFINE_OPERATOR(+)
OTFLOW_DEFINE_OPERATOR(-)
OTFLOW_DEFINE_OPERATOR(*)
OTFLOW_DEFINE_OPERATOR(/)

template <class E, int Size, class Other>
OTFLOW_INLINE void operator+=(SimdArray<E, Size> &a, const Other &b) {
  a = a + b;
}

template <class E, int Size> OTFLOW_INLINE SimdArray<E, Size> abs(const SimdArray<E, Size> &a) {
  OTFLOW_RETURN_ELEMENTWISE(abs(a[i]))
}

template <class E, int Size, class T>
OTFLOW_INLINE SimdArray<E, Size> clamp_max(const SimdArray<E, Size> &a, T limit) {
  OTFLOW_RETURN_ELEMENTWISE(clamp_max(a[i], limit))
}

template <class E, int Size>
OTFLOW_INLINE SimdArray<E, Size> copysign(const SimdArray<E, Size> &a,
                                          const SimdArray<E, Size> &sign) {
  OTFLOW_RETURN_ELEMENTWISE(copysign(a[i], sign[i]))
}

template <class E, int Size>
OTFLOW_INLINE SimdArray<E, Size> shift_into_exponent(const SimdArray<E, Size> &a) {
  OTFLOW_RETURN_ELEMENTWISE(shift_into_exponent(a[i]))
}

#undef OTFLOW_DEFINE_OPERATOR
#undef OTFLOW_RETURN_ELEMENTWISE

} // namespace otflow::OTFLOW_TARGET
