// Elementwise jobs for the quadrature of the Laplacian over the nodes, and for its adjoint.
#pragma once

#include "backends/thread_group.h"
#include "kernels/time_grid.h"

#include <cmath>

namespace otflow::OTFLOW_TARGET {

// Subtracts the integral of the Laplacian from `logdet`.
template <class T> struct QuadratureJob {
  TimeGrid<T> times;
  Index row_count;
  const T *laplacians; // (row_count, node_count)
  T *logdet;

  OTFLOW_DEVICE void run(const Grid &grid) const {
    grid.for_each(row_count, 1, [&](Index row, int) {
      double sum = 0;
      for (int node = 0; node < times.node_count; ++node)
        sum += double(times.quadrature_weights[node]) * laplacians[row * times.node_count + node];
      logdet[row] = T(logdet[row] - sum * (times.t1 - times.t0));
    });
  }
};

// Selects the rows for which the integral of the term norm exceeds `limit`.
template <class T> struct SplitRowSelectionJob {
  TimeGrid<T> times;
  Index row_count;
  const T *squared_term_norms; // (row_count, node_count)
  T limit;
  bool *is_selected;

  OTFLOW_DEVICE void run(const Grid &grid) const {
    grid.for_each(row_count, 1, [&](Index row, int) {
      double sum = 0;
      for (int node = 0; node < times.node_count; ++node)
        sum += times.quadrature_weights[node] *
               ::sqrt(double(squared_term_norms[row * times.node_count + node]));
      is_selected[row] = sum * ::fabs(times.t1 - times.t0) > limit;
    });
  }
};

template <class T> struct QuadratureAdjointJob {
  TimeGrid<T> times;
  Index row_count;
  const T *logdet_bar;
  T *laplacian_bars; // (row_count, node_count)

  OTFLOW_DEVICE void run(const Grid &grid) const {
    grid.for_each(row_count, times.node_count, [&](Index row, int node) {
      laplacian_bars[row * times.node_count + node] =
          T(times.t0 - times.t1) * times.quadrature_weights[node] * logdet_bar[row];
    });
  }
};

} // namespace otflow::OTFLOW_TARGET
