// The stages of a table's encoder and decoder, for one row each. The encoder is `ColumnStage`, a
// matrix product that the caller computes, and `RadialStage`; the decoder is the reverse.
//
// With d selected columns and c context columns, the product's input, `features`, has d + c + 1
// values: the marginal splines' results, the standardized context, and 1.
#pragma once

#include "transforms/columns.h"

namespace otflow::transforms {

// The table's rows and the splines of their selected columns.
struct ColumnStage {
  const Columns &columns;
  const Splines &splines; // one for each selected column
  bool is_selected;       // whether `x` has only the selected columns

  Index get_width() const {
    return is_selected ? columns.get_selected_count() : columns.column_count;
  }
  Index get_feature_count() const {
    return columns.get_selected_count() + columns.get_context_count() + 1;
  }

  // Returns the log-determinant.
  double encode(double *features, const double *x, const double *context) const {
    LogSum logdet(columns.logdet_offset);
    const Index selected_count = columns.get_selected_count();
    for (Index i = 0; i < selected_count; ++i) {
      const auto scaled = columns.selected[i].standardizer.evaluate(x[get_index(i)]);
      features[i] = scaled.value;
      if (scaled.slope != 1)
        logdet.add_log(scaled.slope);
    }
    visit_segments([&](Index i) { return splines.find_segment(i, features[i]); },
                   [&](Index i, Index segment) {
                     const MappedValue mapped = splines.evaluate(segment, features[i]);
                     features[i] = mapped.value;
                     logdet.add_log(mapped.slope);
                   });
    columns.standardize_context(features + selected_count, context);
    features[get_feature_count() - 1] = 1;
    return logdet.get_sum();
  }

  // Adds to the three gradients, of which `x_gradient` and `context_gradient` may be null.
  void accumulate_adjoint(KnotGradient *knot_gradients, double *x_gradient,
                          double *context_gradient, const double *x, const double *context,
                          const double *feature_cotangent, double logdet_cotangent) const {
    const Index selected_count = columns.get_selected_count();
    Standardizer::Result scaled_values[block_size];
    visit_segments(
        [&](Index i) {
          auto &scaled = scaled_values[i % block_size];
          scaled = columns.selected[i].standardizer.evaluate(x[get_index(i)]);
          return splines.find_segment(i, scaled.value);
        },
        [&](Index i, Index segment) {
          const auto &scaled = scaled_values[i % block_size];
          const double cotangent = splines.accumulate_adjoint(
              knot_gradients, segment, scaled.value, feature_cotangent[i], logdet_cotangent);
          if (x_gradient)
            x_gradient[get_index(i)] +=
                (cotangent * scaled.slope + logdet_cotangent * scaled.log_slope_derivative) /
                columns.selected[i].standardizer.scale;
        });
    for (Index i = 0; context_gradient && i < columns.get_context_count(); ++i) {
      const Standardizer &standardizer = columns.context_standardizers[i];
      context_gradient[i] += feature_cotangent[selected_count + i] *
                             standardizer.evaluate(context[i]).slope / standardizer.scale;
    }
  }

  // Writes all columns to `x`, and returns the log-determinant.
  double decode(double *x, const double *marginals, const double *context) const {
    LogSum logdet(columns.inverse_logdet_offset);
    visit_segments([&](Index i) { return splines.find_inverse_segment(i, marginals[i]); },
                   [&](Index i, Index segment) {
                     const MappedValue mapped = splines.invert(segment, marginals[i]);
                     logdet.add_log(mapped.slope);
                     const SelectedColumn &column = columns.selected[i];
                     x[column.index] = column.standardizer.invert(logdet, mapped.value);
                   });
    columns.restore_columns(x, context);
    return logdet.get_sum();
  }

private:
  static constexpr Index block_size = 32;

  Index get_index(Index i) const { return is_selected ? i : columns.selected[i].index; }

  // Calls visit(i, find(i)) for each selected column i. A search is a chain of dependent loads, so
  // a block of them runs first, for the processor to overlap.
  template <class Find, class Visit> void visit_segments(Find find, Visit visit) const {
    Index segments[block_size];
    for (Index first = 0; first < columns.get_selected_count(); first += block_size) {
      const Index count = std::min(block_size, columns.get_selected_count() - first);
      for (Index i = 0; i < count; ++i)
        segments[i] = find(first + i);
      for (Index i = 0; i < count; ++i)
        visit(first + i, segments[i]);
    }
  }
};

// A spline for the norm of a row of `width` values. The reference is `_map_radius`.
struct RadialStage {
  const Splines &spline;
  Index width;

  // Applies the spline or its inverse, and returns the log-determinant.
  double map(double *destination, const double *row, bool is_inverse) const {
    const double radius = compute_radius(row);
    const MappedValue mapped = is_inverse
                                   ? spline.invert(spline.find_inverse_segment(0, radius), radius)
                                   : spline.evaluate(spline.find_segment(0, radius), radius);
    const double ratio = mapped.value / radius;
    for (Index i = 0; i < width; ++i)
      destination[i] = row[i] * ratio;
    return std::log(mapped.slope) + double(width - 1) * std::log(ratio);
  }

  // The adjoint of `map` without `is_inverse`. Sets `row_gradient`, and adds to `knot_gradients`.
  void accumulate_adjoint(KnotGradient *knot_gradients, double *row_gradient, const double *row,
                          const double *cotangent, double logdet_cotangent) const {
    const double radius = compute_radius(row);
    const Index segment = spline.find_segment(0, radius);
    const double new_radius = spline.evaluate(segment, radius).value, ratio = new_radius / radius;
    const double value_cotangent = compute_dot_product(row, cotangent) / radius +
                                   logdet_cotangent * double(width - 1) / new_radius;
    const double radius_gradient = spline.accumulate_adjoint(knot_gradients, segment, radius,
                                                             value_cotangent, logdet_cotangent) -
                                   value_cotangent * ratio;
    const double factor = radius_gradient / radius;
    for (Index i = 0; i < width; ++i)
      row_gradient[i] = cotangent[i] * ratio + row[i] * factor;
  }

private:
  double compute_dot_product(const double *left, const double *right) const {
    double sum = 0;
    for (Index i = 0; i < width; ++i)
      sum += left[i] * right[i];
    return sum;
  }

  double compute_radius(const double *row) const {
    return std::sqrt(compute_dot_product(row, row) + 1e-24);
  }
};

} // namespace otflow::transforms
