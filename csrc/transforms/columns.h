// The fixed properties of a table's columns. The reference is `ColumnSelection`.
#pragma once

#include "transforms/standardizer.h"

#include <limits>

namespace otflow::transforms {

constexpr double nan = std::numeric_limits<double>::quiet_NaN();
constexpr double infinity = std::numeric_limits<double>::infinity();

struct Grid {
  double numerator, denominator; // of the step; a numerator of 0 means no grid
  double origin, minimum, maximum;

  double round(double x) const {
    if (!(numerator > 0))
      return x;
    const double index = std::rint((x - origin) * denominator / numerator);
    return clamp(index * numerator / denominator + origin, minimum, maximum);
  }
};

// A column that the flow models.
struct SelectedColumn {
  Index index;
  double low, high; // the bounds, as declared
  Grid grid;
  Standardizer standardizer;
};

// A column that is an affine function of the context and the selected columns.
struct DependentColumn {
  struct Term {
    bool is_context;
    Index index;
    double slope; // not 0

    double get_input(const double *x, const double *context) const {
      return (is_context ? context : x)[index];
    }
  };

  Index index;
  double low, high;
  double offset, tolerance;
  std::vector<Term> terms;

  struct Sum {
    double value, magnitude;
  };

  Sum evaluate(const double *x, const double *context) const {
    Sum sum{offset, std::abs(offset)};
    for (const Term &term : terms) {
      const double product = term.get_input(x, context) * term.slope;
      sum = {sum.value + product, sum.magnitude + std::abs(product)};
    }
    return sum;
  }
};

// In each method, `x` is one row of `column_count` values and `context` is its context.
struct Columns {
  Index column_count;
  std::vector<SelectedColumn> selected;
  std::vector<DependentColumn> dependent;
  std::vector<Standardizer> context_standardizers;
  // The terms of the standardizers' log-determinants that are the same for all rows.
  double logdet_offset = 0, inverse_logdet_offset = 0;

  Index get_selected_count() const { return std::ssize(selected); }
  Index get_context_count() const { return std::ssize(context_standardizers); }

  // Returns 0 for a row in the support, -infinity for one outside, and NaN for a non-finite one.
  double compute_log_indicator(const double *x, const double *context) const {
    if (count_nonfinite(x, column_count) || count_nonfinite(context, get_context_count()))
      return nan;
    for (const SelectedColumn &column : selected)
      if (column.standardizer.is_out_of_bounds(x[column.index]))
        return -infinity;
    for (const DependentColumn &column : dependent) {
      const auto [value, magnitude] = column.evaluate(x, context);
      if (std::abs(x[column.index] - value) > column.tolerance * magnitude)
        return -infinity;
    }
    return 0;
  }

  void standardize_context(double *destination, const double *context) const {
    for (Index i = 0; i < get_context_count(); ++i)
      destination[i] = context_standardizers[i].evaluate(context[i]).value;
  }

  // Clamps the selected columns of `x` to their bounds, and computes the others from them.
  void restore_columns(double *x, const double *context) const {
    Index nonfinite_count = count_nonfinite(context, get_context_count());
    for (const SelectedColumn &column : selected) {
      x[column.index] = clamp(x[column.index], column.low, column.high);
      nonfinite_count += !std::isfinite(x[column.index]);
    }
    for (const DependentColumn &column : dependent)
      x[column.index] = clamp(column.evaluate(x, context).value, column.low, column.high);
    if (nonfinite_count && !dependent.empty()) [[unlikely]]
      propagate_nan(x, context, nonfinite_count);
  }

private:
  static Index count_nonfinite(const double *values, Index count) {
    return std::count_if(values, values + count, [](double x) { return !std::isfinite(x); });
  }

  // As in a dense matrix product, a non-finite input with a slope of 0 makes a column NaN.
  void propagate_nan(double *x, const double *context, Index nonfinite_count) const {
    const auto is_nonfinite = [&](const DependentColumn::Term &term) {
      return !std::isfinite(term.get_input(x, context));
    };
    for (const DependentColumn &column : dependent)
      if (std::ranges::count_if(column.terms, is_nonfinite) < nonfinite_count)
        x[column.index] = nan;
    for (const SelectedColumn &column : selected)
      if (nonfinite_count > 1 || std::isfinite(x[column.index]))
        x[column.index] = nan;
  }
};

} // namespace otflow::transforms
