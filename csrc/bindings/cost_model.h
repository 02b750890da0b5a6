// Decides when a QR factor or an activation cache saves time.
#pragma once

#include "api.h"

#include <algorithm>

namespace otflow::bindings {

// Returns whether a QR factor of the input layer saves more multiply-adds in `trace_count`
// Laplacians than it costs. Its rows mix the directions, so a mask excludes it.
inline bool should_use_qr_factor(const NetworkShape &shape, Index trace_count) {
  const double d = shape.feature_count, m = shape.hidden_width, rank = std::min(d, m);
  const double saved = trace_count * m * ((d - rank) * m + rank * (rank - 1) / 2);
  return !shape.is_masked && 16 * d >= m && saved >= 5e6 + 100 * d * m * rank;
}

// Returns whether to keep an activation cache of `byte_count` bytes, which includes `trace_count`
// Laplacians. `max_bytes` is the limit at width 1024 and above. It falls in proportion to the
// width, because reading a value costs the same at any width, and recomputing it costs m
// multiply-adds.
inline bool should_cache_activations(const NetworkShape &shape, Index trace_count,
                                     double byte_count, Index max_bytes) {
  if (byte_count > double(max_bytes) * std::min(shape.hidden_width, 1024) / 1024)
    return false;
  // The cache excludes the QR factor, which saves more once d is near m.
  return 3 * shape.feature_count < 2 * shape.hidden_width ||
         !should_use_qr_factor(shape, trace_count);
}

} // namespace otflow::bindings
