// Chooses the arithmetic of a float32 call on a target that has tensor cores. "Precision" in
// docs/cuda.md has the measured errors behind these limits.
#pragma once

#include "api.h"

namespace otflow::bindings {

// `tolerance` is the error that the caller allows in a log-density.
inline bool should_use_tensor_cores(const NetworkShape &shape, double tolerance) {
  return fits_tensor_cores(shape) && tolerance >= 1e-3;
}

// Returns `Network::max_half_term_norm`. With 8 features or more, a float16 trace has an error of
// up to twice 2^-11 times the term norm, which this limits to 0.3 `tolerance`. With 2 features the
// factor reaches 8, and a mask can leave that few. Below a `tolerance` of 0.01, most rows would be
// solved twice.
inline double get_max_half_term_norm(const NetworkShape &shape, double tolerance) {
  return tolerance >= 1e-2 && shape.feature_count >= 8 && !shape.is_masked ? 300 * tolerance : 0;
}

} // namespace otflow::bindings
