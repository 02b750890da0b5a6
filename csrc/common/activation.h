// sigma(a) = log(e^a + e^-a) and sigma'(a) = tanh(a), computed branch-free from one exponential.
// The polynomials are Chebyshev fits whose error is below the rounding error of T.
#pragma once

#include "common/vector.h"

namespace otflow::OTFLOW_TARGET {

template <class V> struct Activation {
  V value, slope;
};

// Horner's method. The coefficients start with the highest power.
template <class T, class V, class... Rest>
OTFLOW_INLINE V evaluate_polynomial(const V &x, double first, double second, Rest... rest) {
  V sum = x * T(first) + T(second);
  ((sum = sum * x + T(rest)), ...);
  return sum;
}

// Returns expm1(-2 x) for x >= 0. Computing it without the 1 keeps tanh accurate near zero.
template <class T, class V> OTFLOW_INLINE V compute_expm1_minus_2x(const V &x) {
  constexpr bool is_float32 = sizeof(T) == 4;
  // Adding `shift` rounds to an integer, which ends up in the low bits with the exponent bias.
  constexpr T shift = is_float32 ? T(0x1.8p23 + 127) : T(0x1.8p52 + 1023);
  constexpr T minus_two_log2_e = T(-2.8853900817779268);
  // For x > 20, e^(-2 x) is below the rounding error of both types.
  const V exponent = clamp_max(x, T(20)) * minus_two_log2_e;
  const V shifted = exponent + shift;
  const V fraction = exponent - (shifted - shift);
  const V scale = shift_into_exponent(shifted);
  V ratio; // (2^fraction - 1) / fraction on [-1/2, 1/2]
  if constexpr (is_float32)
    ratio = evaluate_polynomial<T>(fraction, 0.0001545316294512069, 0.0013390863364671234,
                                   0.009618082557277852, 0.05550357114219078, 0.24022650760568126,
                                   0.6931471880262288);
  else
    ratio = evaluate_polynomial<T>(
        fraction, 4.4549605981865186e-10, 7.072585949269223e-09, 1.0178062445845774e-07,
        1.321544258792169e-06, 1.525273382983612e-05, 0.0001540353044173605, 0.0013333558146416936,
        0.009618129107606888, 0.0555041086648216, 0.24022650695910097, 0.6931471805599453);
  return scale * fraction * ratio + (scale - T(1));
}

// `exp_minus_one` is expm1(-2 |a|). If the caller uses only `slope`, the compiler eliminates the
// computation of `value`.
template <class T, class V>
OTFLOW_INLINE Activation<V> finish_activation(const V &a, const V &exp_minus_one) {
  // With e = exp(-2 |a|), log(1 + e) = 2 atanh(e / (2 + e)), whose argument is in [0, 1/3].
  const V argument = (exp_minus_one + T(1)) / (exp_minus_one + T(3));
  const V square = argument * argument;
  V ratio; // 2 atanh(argument) / argument
  if constexpr (sizeof(T) == 4)
    ratio = evaluate_polynomial<T>(square, 0.2815777836310908, 0.27965157745197267,
                                   0.40024595230703747, 0.6666632164137777, 2.000000007681759);
  else
    ratio = evaluate_polynomial<T>(square, 0.17780763826113302, 0.09880789048764786,
                                   0.13591305485579894, 0.15363676248891633, 0.1818285980047391,
                                   0.22222190861346283, 0.2857142911165716, 0.399999999952876,
                                   0.6666666666668257, 2.0);
  return {argument * ratio + abs(a), copysign(exp_minus_one / (exp_minus_one + T(2)), a)};
}

template <class T, class V> OTFLOW_INLINE Activation<V> compute_activation(const V &a) {
  return finish_activation<T>(a, compute_expm1_minus_2x<T>(abs(a)));
}

// Returns sigma'' given `slope` = sigma'.
template <class T, class V> OTFLOW_INLINE V compute_curvature(const V &slope) {
  return V{} + T(1) - slope * slope;
}

} // namespace otflow::OTFLOW_TARGET
