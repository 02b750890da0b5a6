// The types with which a backend plans a launch. An item is a row of the batch, or a point.
#pragma once

#include "common/platform.h"

namespace otflow::OTFLOW_TARGET {

// Extreme values of `max_unpacked_rows`: a GEMM with at most that many rows reads a weight matrix
// in place, and a larger one reads a packed copy.
constexpr int always_packed = 0, never_packed = 1 << 30;

// The input of `Device::plan_launch`.
struct Workload {
  Index item_count;
  double multiply_adds_per_item;
  int max_tile_width;
  int hidden_width;
  int direction_count;        // Jacobian columns; 0 without a trace
  std::size_t gradient_bytes; // size of one worker's gradient sums; 0 in a forward pass
  int max_tile_rows;          // a limit that the job's scratch memory imposes
  bool has_error_control;     // if true, `max_tile_rows` is from `Device::get_max_panel_rows`
  // For the tensor cores:
  int max_gemm_depth;
  std::size_t bytes_per_row; // of the tiles that every evaluation reads

  // Returns how many workers have an item each, and gradient sums within `max_gradient_bytes`.
  Index get_max_workers(std::size_t max_gradient_bytes) const {
    return gradient_bytes ? min(item_count, max<Index>(1, max_gradient_bytes / gradient_bytes))
                          : item_count;
  }
};

struct LaunchPlan {
  int worker_count;
  int rows_per_tile;
  int directions_per_pass; // Jacobian columns that go through the layers together; 0 without a
                           // trace
  int queue_capacity;      // rows that the adjoint buffers before it updates the gradient sums
  std::size_t staging_bytes = 0; // the size of a CUDA block's staging buffer
};

// The items of one tile.
struct RowRange {
  Index first_row;
  int row_count;
};

} // namespace otflow::OTFLOW_TARGET
