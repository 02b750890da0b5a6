// The activation of common/activation.h, from the special function unit in a third as many
// instructions.
#pragma once

#include "backends/cuda/mma/fragments.h"
#include "common/activation.h"

namespace otflow::OTFLOW_TARGET {

OTFLOW_INLINE Activation<FloatVector> approximate_activation(const FloatVector &inputs) {
  Activation<FloatVector> result;
  OTFLOW_UNROLL for (int i = 0; i < 4; ++i) {
    const float a = inputs[i], decay = approximate_exp2(abs(a) * -2.8853900817779268f);
    result.value[i] = approximate_log2(1 + decay) * 0.6931471805599453f + abs(a);
    // Near zero 1 - decay cancels, and the Taylor series is accurate to 2^-24.
    const float series =
        a * evaluate_polynomial<float>(a * a, 62. / 2835, -17. / 315, 2. / 15, -1. / 3, 1);
    const float ratio = copysign((1 - decay) * approximate_reciprocal(1 + decay), a);
    result.slope[i] = abs(a) < 0.25f ? series : ratio;
  }
  return result;
}

} // namespace otflow::OTFLOW_TARGET
