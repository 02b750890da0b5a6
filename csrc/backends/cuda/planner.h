// Chooses the tiles of the kernels that use scalar arithmetic.
#pragma once

#include "backends/thread_group.h"
#include "common/arena.h"

namespace otflow::OTFLOW_TARGET {

// Returns the largest of 128 (the tallest GEMM tiling), 64 and 32 rows for which a GEMM's two tiles
// fit in shared memory. At least 32 rows amortise each pass over the weights, even if their tiles
// are then in global memory.
template <class T> int get_max_tile_rows(int tile_width, std::size_t shared_bytes) {
  int row_count = 128;
  for (; row_count > 32; row_count /= 2) {
    Arena sizing_arena;
    sizing_arena.allocate_tiles<T>(2, row_count, tile_width);
    if (sizing_arena.get_global_bytes() <= shared_bytes - gemm_staging_bytes)
      break;
  }
  return row_count;
}

// Sets `staging_bytes`, and the `rows_per_tile` and `directions_per_pass` with the lowest estimated
// time on `block_count` blocks.
template <class T>
LaunchPlan plan_tiles(const Workload &workload, Index block_count, std::size_t shared_bytes) {
  const int max_rows = get_max_tile_rows<T>(workload.max_tile_width, shared_bytes);
  LaunchPlan plan{};
  plan.staging_bytes = gemm_staging_bytes;
  double best_cost = 0;
  for (int rows_per_tile = 1; rows_per_tile <= min(max_rows, workload.max_tile_rows);
       ++rows_per_tile) {
    const Index tile_count = ceil_div<Index>(workload.item_count, rows_per_tile);
    const int directions_per_pass = min(workload.direction_count, max_rows / rows_per_tile);
    // In GEMMs of `max_rows` rows: one for each pass of directions, and two for the gradient, which
    // have a fixed cost of streaming the weights and a cost for each row.
    const double tile_cost =
        (directions_per_pass ? ceil_div(workload.direction_count, directions_per_pass) : 0) + 0.5 +
        2.0 * rows_per_tile / max_rows;
    const double cost = double(ceil_div(tile_count, block_count)) * tile_cost;
    if (rows_per_tile == 1 || cost < best_cost) {
      best_cost = cost;
      plan.rows_per_tile = rows_per_tile;
      plan.directions_per_pass = directions_per_pass;
    }
  }
  return plan;
}

} // namespace otflow::OTFLOW_TARGET
