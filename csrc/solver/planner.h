// Describes the work of a call to the device, which chooses the packing and the tiles.
#pragma once

#include "backends/device.h"
#include "kernels/gradient_sums.h"
#include "kernels/tableau.h"
#include "kernels/time_grid.h"

namespace otflow::OTFLOW_TARGET {

// The size of a call, which determines whether packing a weight matrix is worthwhile.
struct WorkEstimate {
  Index row_count;
  int gradients_per_row, laplacians_per_row;
  bool is_adjoint;
  bool reads_cache;
};

template <class T>
WorkEstimate estimate_solve_work(const Scheme<T> &scheme, Index row_count, bool is_adjoint,
                                 bool reads_cache) {
  const TimeGrid<T> times(scheme);
  return {row_count, times.count_stages(), times.count_laplacians(), is_adjoint, reads_cache};
}

// The work of error control is not known in advance. This is typical.
inline WorkEstimate estimate_adaptive_work(Index row_count, bool has_trace, bool is_adjoint) {
  return {row_count, typical_adaptive_gradients, has_trace ? typical_adaptive_traces : 0,
          is_adjoint, false};
}

template <class T> class Planner {
public:
  Planner(const Device &device, const Sizes<T> &sizes) : device_(device), sizes_(sizes) {}

  // Counts the rows that multiply each weight matrix, from which the device decides on packing.
  PackingPlan plan_packing(const WorkEstimate &work) const {
    const double row_count = double(work.row_count),
                 pass_count = work.is_adjoint && !work.reads_cache ? 2 : 1;
    const double point_count = work.row_count > Device::small_gemm_rows
                                   ? row_count * (work.gradients_per_row + work.laplacians_per_row)
                                   : 0;
    const double network_rows = pass_count * point_count;
    const double jacobian_rows = row_count * work.laplacians_per_row * sizes_.direction_count;
    const int m = sizes_.hidden_width, width = sizes_.input_layer_width;
    constexpr auto get_limit = Device::get_max_unpacked_rows<T>;
    return {
        .input_layer = get_limit(width, sizes_.point_width, network_rows),
        .context = get_limit(width, sizes_.context_width, pass_count * row_count),
        .residual_forward = get_limit(m, m, network_rows + (work.reads_cache ? 0 : jacobian_rows)),
        .residual_backward = get_limit(m, m, network_rows + (work.is_adjoint ? jacobian_rows : 0)),
        .has_trace = work.laplacians_per_row > 0};
  }

  // Chunks have nearly equal sizes, so that the last one is large enough to parallelise.
  static Index choose_chunk_rows(Index row_count, Index values_per_row) {
    const Index max_rows = Index(Device::chunk_bytes / sizeof(T)) / max<Index>(values_per_row, 1);
    return values_per_row ? ceil_div(row_count, ceil_div(row_count, max<Index>(max_rows, 1)))
                          : row_count;
  }

  LaunchPlan plan_points(Index point_count, bool has_trace, bool is_adjoint,
                         int evaluation_count = 1) const {
    const double cost =
        sizes_.estimate_gradient_cost() + (has_trace ? sizes_.estimate_trace_cost() : 0);
    return plan_items(point_count, cost * evaluation_count, has_trace, is_adjoint);
  }

  // Returns the approximate scratch memory of one row's panel.
  std::size_t get_panel_bytes(bool has_trace, bool has_cache) const {
    return max_panel_evaluations * sizeof(T) *
           (2 * sizes_.point_width + (has_trace ? sizes_.get_factor_width() * 4 / 3 : 0) +
            (has_cache ? get_cache_entry_size(sizes_, false) : 0));
  }

  LaunchPlan plan_panels(Index row_count, bool has_trace, bool is_adjoint, bool has_cache) const {
    const double cost = typical_adaptive_gradients * sizes_.estimate_gradient_cost() +
                        (has_trace ? typical_adaptive_traces * sizes_.estimate_trace_cost() : 0);
    const int max_rows =
        Device::get_max_panel_rows(get_panel_bytes(has_trace, has_cache), has_trace);
    return plan_items(row_count, cost, has_trace, is_adjoint, max(1, max_rows));
  }

  LaunchPlan plan_path(const Scheme<T> &scheme, Index row_count, bool has_trace,
                       bool is_adjoint) const {
    return plan_points(row_count, has_trace, is_adjoint, stage_count * scheme.steps);
  }

private:
  // `cost` is the number of multiply-adds for one item in a forward pass. `max_panel_rows` is the
  // limit of error control, and 0 at fixed steps.
  LaunchPlan plan_items(Index item_count, double cost, bool has_trace, bool is_adjoint,
                        int max_panel_rows = 0) const {
    return device_.template plan_launch<T>(
        {.item_count = item_count,
         .multiply_adds_per_item = cost * (is_adjoint ? 3 : 1),
         .max_tile_width = max(sizes_.hidden_width, sizes_.point_width),
         .hidden_width = sizes_.hidden_width,
         .direction_count = has_trace ? sizes_.direction_count : 0,
         .gradient_bytes =
             is_adjoint ? std::size_t(GradientSums<T>::get_size(sizes_)) * sizeof(T) : 0,
         .max_tile_rows = max_panel_rows ? max_panel_rows : 1 << 30,
         .has_error_control = max_panel_rows > 0,
         .max_gemm_depth =
             max(max(sizes_.input_layer_width, sizes_.point_width), sizes_.context_width),
         .bytes_per_row = sizes_.estimate_row_bytes(has_trace)});
  }

  const Device &device_;
  const Sizes<T> &sizes_;
};

} // namespace otflow::OTFLOW_TARGET
