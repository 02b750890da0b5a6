// Copies tiles to and from the activation cache, whose layout api.h describes.
#pragma once

#include "kernels/weights.h"

namespace otflow::OTFLOW_TARGET {

// A view of the entries of consecutive rows. It is written if U is T, and read if U is const T.
template <class U> struct ActivationCache {
  U *data = nullptr; // null if there is no cache
  Index row_stride = 0;
  Index evaluation_stride = 0; // between consecutive evaluations along a path
  bool has_trace = false;
  const bool *is_active = nullptr; // optional; an inactive row may hold NaN and is read as zero

  // Returns the view that starts at `row` of `evaluation`.
  OTFLOW_HOST_DEVICE ActivationCache slice(Index row, int evaluation = 0,
                                           const bool *active_rows = nullptr) const {
    return {offset_pointer(data, row * row_stride + evaluation * evaluation_stride), row_stride,
            evaluation_stride, has_trace, active_rows};
  }
};

// Writes `tile` to `offset` within each row's entry.
template <class T>
OTFLOW_INLINE void transfer_tile(ThreadGroup &group, ActivationCache<T> cache, Index offset,
                                 Tile<T> tile, int row_count, int column_count) {
  group.for_each_vector<T>(
      row_count, round_up(column_count, int(cache_padding)),
      [=, cached = Tile<T>{cache.data + offset, int(cache.row_stride)}](int r, int c) {
        cached(r, c) = c < column_count ? tile(r, c) : Vector<T>{};
      });
}

// Reads `tile` from `offset` within each row's entry.
template <class T>
OTFLOW_INLINE void transfer_tile(ThreadGroup &group, ActivationCache<const T> cache, Index offset,
                                 Tile<T> tile, int row_count, int column_count) {
  group.for_each_vector<T>(
      row_count, column_count, [=, cached = cache.data + offset](int r, int c) {
        const Vector<T> value =
            *reinterpret_cast<const Vector<T> *>(cached + r * cache.row_stride + c);
        tile(r, c) = !cache.is_active || cache.is_active[r] ? value : Vector<T>{};
      });
}

} // namespace otflow::OTFLOW_TARGET
