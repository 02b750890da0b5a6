// Chooses the tiles of the tensor-core kernels.
#pragma once

#include "backends/thread_group.h"

namespace otflow::OTFLOW_TARGET {

// Sets `staging_bytes`, `rows_per_tile` and `directions_per_pass`. A taller tile reads the weights
// less often, so it is as tall as `shared_bytes` and an equal load on `block_count` blocks allow.
template <class T>
LaunchPlan plan_tiles(const Workload &workload, Index block_count, std::size_t shared_bytes) {
  const WarpLayout layout(workload.hidden_width);
  const int max_matrices = layout.get_max_matrices(workload.gradient_bytes > 0);
  LaunchPlan plan{};
  plan.directions_per_pass = min(workload.direction_count, max_matrices);
  const auto get_staging_bytes = [&](int row_count) {
    // `reduce_rows` needs one value for each thread.
    return max(max(SplitGemm::get_staging_bytes(row_count, workload.max_gemm_depth),
                   layout.get_staging_bytes(min(2 * workload.direction_count, max_matrices))),
               threads_per_block * sizeof(T));
  };

  int max_rows = max_operand_rows;
  while (max_rows > fragment_size &&
         (max_rows > workload.max_tile_rows ||
          get_staging_bytes(max_rows) + max_rows * workload.bytes_per_row > shared_bytes))
    max_rows -= fragment_size;
  // A pass of the Jacobian with fewer rows than the layout's leaves warps idle.
  if (workload.direction_count && max_rows > layout.get_row_count())
    max_rows -= max_rows % layout.get_row_count();
  const Index tile_count = round_up(ceil_div<Index>(workload.item_count, max_rows), block_count);
  plan.rows_per_tile = round_up(int(ceil_div(workload.item_count, tile_count)), fragment_size);
  plan.staging_bytes = get_staging_bytes(plan.rows_per_tile);
  return plan;
}

} // namespace otflow::OTFLOW_TARGET
