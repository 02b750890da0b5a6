// Per-row float64 arithmetic on several rows at once, with one row in each lane of a vector. The
// divisions and square roots of one row depend on each other, so scalar code would wait for each.
#pragma once

#include "common/vector.h"

#include <cmath>

namespace otflow::OTFLOW_TARGET {

using ::sqrt;

#ifdef OTFLOW_THREAD_BLOCKS
// The threads of a warp are the lanes.
using BatchValue = double;
constexpr int rows_per_batch = 1;

OTFLOW_INLINE double get_lane(BatchValue value, int) { return value; }
template <class GetLane> OTFLOW_INLINE BatchValue make_batch_value(GetLane get_value) {
  return get_value(0);
}
#else
using BatchValue = Vector<double>;
constexpr int rows_per_batch = lane_count<double>;

OTFLOW_INLINE double get_lane(const BatchValue &value, int lane) { return value[lane]; }
template <class GetLane> OTFLOW_INLINE BatchValue make_batch_value(GetLane get_value) {
  return [=]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return BatchValue{double(get_value(Lane))...};
  }(std::make_integer_sequence<int, rows_per_batch>{});
}

OTFLOW_INLINE BatchValue min(BatchValue a, double b) { return clamp_max(a, b); }
OTFLOW_INLINE BatchValue max(BatchValue a, double b) { return max(a, BatchValue{} + b); }
OTFLOW_INLINE BatchValue max(double a, BatchValue b) { return max(BatchValue{} + a, b); }
#endif

// Between 1 and `rows_per_batch` structures, one for each lane.
template <class Row> class RowBatch {
public:
  // Selects rows[indices[i]] for i < `row_count`. Any further lanes repeat the last row.
  OTFLOW_INLINE RowBatch(Row *rows, const int *indices, int row_count) : row_count_(row_count) {
    OTFLOW_UNROLL for (int lane = 0; lane < rows_per_batch; ++lane) rows_[lane] =
        rows + indices[min(lane, row_count - 1)];
  }

  // Returns get_value(row) for each row.
  template <class GetValue> OTFLOW_INLINE BatchValue load(GetValue get_value) const {
    return make_batch_value([&](int lane) { return get_value(*rows_[lane]); });
  }
  // Returns the member `field` of each row.
  template <class Value, class Base> OTFLOW_INLINE BatchValue load(Value Base::*field) const {
    return load([=](const Row &row) { return row.*field; });
  }

  // Calls body(row, lane) once for each row.
  template <class Body> OTFLOW_INLINE void for_each(Body body) const {
    for (int lane = 0; lane < min(row_count_, int(rows_per_batch)); ++lane)
      body(*rows_[lane], lane);
  }

private:
  Row *rows_[rows_per_batch];
  int row_count_;
};

} // namespace otflow::OTFLOW_TARGET
