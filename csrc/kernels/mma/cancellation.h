// Detects weights for which the sums K_i J cancel, as they do for two nearly equal units with large
// opposite weights. A float16 product then has a large relative error, so all traces are split.
#pragma once

#include "kernels/weights.h"

namespace otflow::OTFLOW_TARGET {

// The limit on the norm of the terms of K_i E over the norm of their sums. That ratio is near 1 for
// random weights, and at most 1.6 for the trained models of the benchmarks.
constexpr float max_cancellation_ratio = 3;

OTFLOW_INLINE float sum_warp(float value) {
  for (int mask = 1; mask < warp_size; mask *= 2)
    value += shuffle_xor(value, mask);
  return value;
}

// Runs one of three phases, each in its own launch, and the last sets `weights.has_cancellation`.
// E is replaced by four sums of its columns, the probes, which are one vector for each unit.
template <class T>
OTFLOW_INLINE void check_cancellation(const Grid &grid, const PackedWeights<T> &weights,
                                      const LayerBatch<const T> &layers, int phase) {
  const Sizes<T> &sizes = weights.sizes;
  const int m = sizes.hidden_width, task_count = m * sizes.get_residual_count();
  const Tile<T> probes = weights.cancellation_probes, sums = weights.cancellation_sums;
  const Lane lane;
  const int warp = get_block_index() * warps_per_block + lane.warp;
  if (phase == 0)
    grid.for_each(m, 4, [&](Index unit, int probe) {
      T sum = 0;
      for (int c = probe; c < sizes.feature_count; c += 4)
        sum += layers.weights[0][unit * sizes.get_input_width() + c];
      probes[int(unit)][probe] = sum;
    });
  for (int task = warp; phase == 1 && task < task_count;
       task += get_block_count() * warps_per_block) {
    const T *row = layers.weights[1 + task / m] + task % m * m;
    FloatVector products{}, squares{};
    for (int unit = lane.index; unit < m; unit += warp_size) {
      const FloatVector terms = probes(unit, 0) * row[unit];
      products += terms, squares += terms * terms;
    }
    OTFLOW_UNROLL for (int i = 0; i < 4; ++i) products[i] = sum_warp(products[i]);
    const float squared_terms = sum_warp(sum_lanes<T>(squares));
    if (lane.index == 0)
      sums[0][task] = squared_terms - max_cancellation_ratio * max_cancellation_ratio *
                                          sum_lanes<T>(products * products);
  }
  if (phase != 2 || warp != 0)
    return;
  bool has_cancellation = false;
  for (int first = 0; first < task_count; first += m) {
    float excess = 0;
    for (int unit = lane.index; unit < m; unit += warp_size)
      excess += sums[0][first + unit];
    has_cancellation |= !(sum_warp(excess) <= 0);
  }
  if (lane.index == 0)
    *weights.has_cancellation = has_cancellation;
}

} // namespace otflow::OTFLOW_TARGET
