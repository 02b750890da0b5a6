// The size of a thread block, and the staging buffer at the start of its shared memory.
#pragma once

#include "common/tile.h"

#ifdef __CUDACC__
#include "backends/cuda/runtime.h"
#else
#include "backends/emulator/runtime.h"
#endif

namespace otflow::OTFLOW_TARGET {

constexpr int threads_per_block = 256;

// Any primitive may use the staging buffer, and must end with a barrier that releases it. Its size
// is `LaunchPlan::staging_bytes`.
template <class T> OTFLOW_INLINE T *get_staging_buffer() {
  return reinterpret_cast<T *>(get_shared_memory());
}

// Returns min(ceil(log2(count)), max_exponent).
OTFLOW_HOST_DEVICE int ceil_log2(int count, int max_exponent) {
  int exponent = 0;
  while (exponent < max_exponent && (1 << exponent) < count)
    ++exponent;
  return exponent;
}

} // namespace otflow::OTFLOW_TARGET
