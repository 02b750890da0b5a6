// The bindings of transforms/stages.h: they check tensors and distribute rows among threads.
#include "bindings/tensor_snapshot.h"
#include "common/thread_pool.h"
#include "transforms/stages.h"

namespace otflow::bindings {
namespace {

using namespace transforms;

// Returns a float64 copy of the values of `tensor`, which must have `shape`.
std::vector<double> copy_values(const char *name, py::handle tensor, const Shape &shape) {
  const TensorView view = TensorExchange::get_view(tensor);
  const py::object converted = view.is_cpu() && view.is_float32_or_float64() && view.bit_count == 64
                                   ? py::reinterpret_borrow<py::object>(tensor)
                                   : call_method<"double">(call_method<"cpu">(tensor));
  TensorScope scope(converted);
  const double *values = scope.read(name, converted, shape);
  return {values, values + shape.get_element_count()};
}

template <Name name> std::vector<double> copy_field(py::handle module, const Shape &shape) {
  return copy_values(name.text, get_field<name>(module), shape);
}

template <Name name> Index get_field_size(py::handle module, int dimension) {
  return TensorExchange::get_view(get_field<name>(module)).get_size(dimension);
}

Splines make_splines(py::handle module, py::handle raw_log_slopes) {
  const TensorView view = TensorExchange::get_view(raw_log_slopes);
  const Index count = view.get_size(0), knot_count = view.get_size(1);
  const Index anchor_index = get_field<"anchor_index", Index>(module);
  if (knot_count < 2 || anchor_index < 0 || anchor_index >= knot_count)
    raise_value_error("a spline needs at least 2 knots, including one at anchor_index={}; got {}",
                      anchor_index, knot_count);
  return Splines({knot_count, anchor_index, copy_field<"knots">(module, {count, knot_count}),
                  copy_values("raw_log_slopes", raw_log_slopes, {count, knot_count}),
                  copy_field<"smoothing">(module, {knot_count, knot_count}),
                  copy_field<"learning_rate_scales">(module, {count, 1})});
}

std::vector<Standardizer> make_standardizers(py::handle module) {
  const Index count = get_field_size<"shift">(module, 0);
  const auto shift = copy_field<"shift">(module, {count});
  const auto scale = copy_field<"scale">(module, {count});
  const auto bounds = copy_field<"bounds">(module, {2, count});
  const auto thresholds = copy_field<"tail_thresholds">(module, {2, count});
  const bool is_bounded = get_field<"is_bounded", bool>(module);
  std::vector<Standardizer> standardizers;
  for (Index i = 0; i < count; ++i)
    standardizers.push_back({shift[i], scale[i], is_bounded, bounds[i], bounds[count + i],
                             thresholds[i], thresholds[count + i]});
  return standardizers;
}

// Adds a formula for each column that `columns` does not select.
void add_dependent_columns(Columns &columns, py::handle selection,
                           const std::vector<double> &bounds) {
  const Index count = columns.column_count, context_count = columns.get_context_count();
  std::vector<bool> is_selected(count);
  for (const SelectedColumn &column : columns.selected)
    is_selected[column.index] = true;
  if (std::ranges::count(is_selected, true) == count)
    return;
  const auto slopes = copy_field<"slopes">(selection, {context_count + count, count});
  const auto offsets = copy_field<"offsets">(selection, {count});
  const auto tolerances = copy_field<"tolerances">(selection, {count});
  for (Index i = 0; i < count; ++i) {
    if (is_selected[i])
      continue;
    DependentColumn column{i, bounds[i], bounds[count + i], offsets[i], tolerances[i], {}};
    for (Index input = 0; input < context_count + count; ++input) {
      const bool is_context = input < context_count;
      const Index index = is_context ? input : input - context_count;
      if (const double slope = slopes[input * count + i];
          slope != 0 && (is_context || is_selected[index]))
        column.terms.push_back({is_context, index, slope});
    }
    columns.dependent.push_back(std::move(column));
  }
}

Columns make_columns(py::handle selection, py::handle standardizer,
                     py::handle context_standardizer) {
  const Index count = get_field_size<"offsets">(selection, 0);
  const auto bounds = copy_field<"bounds">(selection, {2, count});
  const auto grids = copy_field<"grids">(selection, {5, count});
  const auto standardizers = make_standardizers(standardizer);
  const Index selected_count = std::ssize(standardizers);
  const auto indices = copy_field<"selected_indices">(selection, {selected_count});
  Columns columns{count, {}, {}, make_standardizers(context_standardizer)};
  for (Index i = 0; i < selected_count; ++i) {
    if (!(indices[i] >= 0 && indices[i] < double(count)))
      raise_value_error("selected_indices must be in [0, {}); got {:.0f}", count, indices[i]);
    const Index index = selected_count == count ? i : Index(indices[i]);
    const double *grid = &grids[index];
    columns.selected.push_back(
        {index,
         bounds[index],
         bounds[count + index],
         {grid[0], grid[count], grid[2 * count], grid[3 * count], grid[4 * count]},
         standardizers[i]});
    columns.logdet_offset -= std::log(standardizers[i].scale);
    columns.inverse_logdet_offset += standardizers[i].get_inverse_log_slope_offset();
  }
  add_dependent_columns(columns, selection, bounds);
  return columns;
}

// A matrix, or with a `width` of 1 a vector, whose `data` is null if it is absent or empty.
struct Rows {
  double *data = nullptr;
  Index width = 0;
  py::object tensor = py::none(); // set only for a result

  double *operator[](Index row) const { return data ? data + row * width : nullptr; }
  void fill(Index row, double value) const { std::fill_n((*this)[row], data ? width : 0, value); }
};

// One call of a stage on float64 CPU tensors that have as many rows as the matrix `like`.
class RowCall {
public:
  RowCall(const py::object &like, int thread_count)
      : tensors_(like), row_count_(tensors_.get_like().get_size(0)),
        width_(tensors_.get_like().get_size(1)), pool_{thread_count} {
    if (!tensors_.is_cpu() || tensors_.get_item_size() != sizeof(double))
      raise_value_error("the rows must be torch.float64 on cpu; got {} on {}", tensors_.get_dtype(),
                        tensors_.get_device());
  }

  Index get_row_count() const { return row_count_; }
  Index get_width() const { return width_; }

  Rows read_matrix(const char *name, py::handle tensor, Index width) {
    return width ? Rows{read(name, tensor, {row_count_, width}), width} : Rows{};
  }
  const double *read_vector(const char *name, py::handle tensor) {
    return read(name, tensor, {row_count_});
  }

  Rows allocate_matrix(Index width) const { return allocate({row_count_, width}, width); }
  Rows allocate_vector() const { return allocate({row_count_}, 1); }

  // Calls body(row) for each row, without the GIL.
  template <class Body> void run(Body body) const {
    distribute_rows([&](int, Index row) { body(row); });
  }

  // Calls body(row, knot_gradients) for each row, and returns the gradient of `raw_log_slopes`.
  template <class Body> py::object run_adjoint(const Splines &splines, Body body) const {
    const Shape shape{splines.get_column_count(), splines.get_knot_count()};
    const Index size = shape.get_element_count();
    std::vector<std::vector<KnotGradient>> gradients(get_worker_count(),
                                                     std::vector<KnotGradient>(size));
    distribute_rows([&](int worker, Index row) { body(row, gradients[worker].data()); });
    for (std::size_t worker = 1; worker < gradients.size(); ++worker)
      for (Index i = 0; i < size; ++i)
        gradients[0][i] += gradients[worker][i];
    const OutputTensor result = tensors_.allocate(shape);
    splines.compute_weight_gradient(result.data, gradients[0].data());
    return result.tensor;
  }

private:
  double *read(const char *name, py::handle tensor, const Shape &shape) {
    if (tensor.is_none())
      raise_input_error("InputTypeError", "{} must be a torch.Tensor; got None", name);
    return tensors_.read(name, tensor, shape);
  }

  Rows allocate(const Shape &shape, Index width) const {
    OutputTensor output = tensors_.allocate(shape);
    return {output.data, width, std::move(output.tensor)};
  }

  // Transforming one value takes as long as about 120 multiply-adds in a GEMM.
  int get_worker_count() const {
    return pool_.choose_worker_count(120.0 * row_count_ * (width_ + 4));
  }

  // Calls body(worker, row) for each row, without the GIL.
  template <class Body> void distribute_rows(Body body) const {
    const int worker_count = get_worker_count();
    const py::gil_scoped_release no_gil;
    pool_.run_workers(worker_count, [&](int worker) {
      const Index end_row = row_count_ * (worker + 1) / worker_count;
      for (Index row = row_count_ * worker / worker_count; row < end_row; ++row)
        body(worker, row);
    });
  }

  TensorScope tensors_;
  Index row_count_, width_;
  ThreadPool pool_;
};

void check_spline_count(const Splines &splines, Index expected) {
  if (splines.get_column_count() != expected)
    raise_value_error("expected {} splines; got {}", expected, splines.get_column_count());
}

py::tuple encode_columns(const Columns &columns, const Splines &splines, const py::object &x_tensor,
                         py::handle context_tensor, bool is_selected, int thread_count) {
  check_spline_count(splines, columns.get_selected_count());
  const ColumnStage stage{columns, splines, is_selected};
  RowCall call(x_tensor, thread_count);
  const Rows x = call.read_matrix("x", x_tensor, stage.get_width());
  const Rows context = call.read_matrix("context", context_tensor, columns.get_context_count());
  const Rows features = call.allocate_matrix(stage.get_feature_count());
  const Rows logdet = call.allocate_vector(), log_indicator = call.allocate_vector();
  call.run([&](Index row) {
    *log_indicator[row] = is_selected ? 0 : columns.compute_log_indicator(x[row], context[row]);
    if (*log_indicator[row] == 0) {
      *logdet[row] = stage.encode(features[row], x[row], context[row]);
    } else {
      features.fill(row, 0);
      *logdet[row] = *log_indicator[row];
    }
  });
  return py::make_tuple(features.tensor, logdet.tensor, log_indicator.tensor);
}

py::tuple encode_columns_adjoint(const Columns &columns, const Splines &splines,
                                 const py::object &x_tensor, py::handle context_tensor,
                                 bool is_selected, py::handle log_indicator_tensor,
                                 py::handle feature_cotangent_tensor,
                                 py::handle logdet_cotangent_tensor, bool return_row_gradients,
                                 int thread_count) {
  check_spline_count(splines, columns.get_selected_count());
  const ColumnStage stage{columns, splines, is_selected};
  RowCall call(x_tensor, thread_count);
  const Rows x = call.read_matrix("x", x_tensor, stage.get_width());
  const Rows context = call.read_matrix("context", context_tensor, columns.get_context_count());
  const double *log_indicator = call.read_vector("log_indicator", log_indicator_tensor);
  const Rows feature_cotangent =
      call.read_matrix("feature_cotangent", feature_cotangent_tensor, stage.get_feature_count());
  const double *logdet_cotangent = call.read_vector("logdet_cotangent", logdet_cotangent_tensor);
  const Rows x_gradient = return_row_gradients ? call.allocate_matrix(x.width) : Rows{};
  const Rows context_gradient = return_row_gradients ? call.allocate_matrix(context.width) : Rows{};
  const py::object gradient = call.run_adjoint(splines, [&](Index row, KnotGradient *gradients) {
    x_gradient.fill(row, 0);
    context_gradient.fill(row, 0);
    if (log_indicator[row] == 0)
      stage.accumulate_adjoint(gradients, x_gradient[row], context_gradient[row], x[row],
                               context[row], feature_cotangent[row], logdet_cotangent[row]);
  });
  return py::make_tuple(x_gradient.tensor, context_gradient.tensor, gradient);
}

py::tuple encode_radius(const Splines &spline, const py::object &whitened_tensor,
                        py::handle logdet_tensor, double logdet_offset,
                        py::handle log_indicator_tensor, int thread_count) {
  check_spline_count(spline, 1);
  RowCall call(whitened_tensor, thread_count);
  const RadialStage stage{spline, call.get_width()};
  const Rows whitened = call.read_matrix("whitened", whitened_tensor, stage.width);
  const double *logdet = call.read_vector("logdet", logdet_tensor);
  const double *log_indicator = call.read_vector("log_indicator", log_indicator_tensor);
  const Rows y = call.allocate_matrix(stage.width), total = call.allocate_vector();
  call.run([&](Index row) {
    if (log_indicator[row] == 0) {
      *total[row] =
          logdet[row] + logdet_offset + stage.map(y[row], whitened[row], /*is_inverse=*/false);
    } else {
      y.fill(row, transforms::nan);
      *total[row] = log_indicator[row];
    }
  });
  return py::make_tuple(y.tensor, total.tensor);
}

py::tuple encode_radius_adjoint(const Splines &spline, const py::object &whitened_tensor,
                                py::handle log_indicator_tensor, py::handle y_cotangent_tensor,
                                py::handle logdet_cotangent_tensor, int thread_count) {
  check_spline_count(spline, 1);
  RowCall call(whitened_tensor, thread_count);
  const RadialStage stage{spline, call.get_width()};
  const Rows whitened = call.read_matrix("whitened", whitened_tensor, stage.width);
  const double *log_indicator = call.read_vector("log_indicator", log_indicator_tensor);
  const Rows y_cotangent = call.read_matrix("y_cotangent", y_cotangent_tensor, stage.width);
  const double *logdet_cotangent = call.read_vector("logdet_cotangent", logdet_cotangent_tensor);
  const Rows row_gradient = call.allocate_matrix(stage.width);
  const py::object gradient = call.run_adjoint(spline, [&](Index row, KnotGradient *gradients) {
    if (log_indicator[row] == 0)
      stage.accumulate_adjoint(gradients, row_gradient[row], whitened[row], y_cotangent[row],
                               logdet_cotangent[row]);
    else
      row_gradient.fill(row, 0);
  });
  double offset_gradient = 0;
  for (Index row = 0; row < call.get_row_count(); ++row)
    offset_gradient += log_indicator[row] == 0 ? logdet_cotangent[row] : 0;
  return py::make_tuple(row_gradient.tensor, offset_gradient, gradient);
}

py::tuple decode_radius(const Splines &spline, const py::object &y_tensor, double logdet_offset,
                        int thread_count) {
  check_spline_count(spline, 1);
  RowCall call(y_tensor, thread_count);
  const RadialStage stage{spline, call.get_width()};
  const Rows y = call.read_matrix("y", y_tensor, stage.width);
  const Rows whitened = call.allocate_matrix(stage.width), logdet = call.allocate_vector();
  call.run([&](Index row) {
    *logdet[row] = logdet_offset + stage.map(whitened[row], y[row], /*is_inverse=*/true);
  });
  return py::make_tuple(whitened.tensor, logdet.tensor);
}

py::tuple decode_columns(const Columns &columns, const Splines &splines,
                         const py::object &marginals_tensor, py::handle context_tensor,
                         py::handle logdet_tensor, int thread_count) {
  const Index selected_count = columns.get_selected_count();
  check_spline_count(splines, selected_count);
  const ColumnStage stage{columns, splines, /*is_selected=*/false};
  RowCall call(marginals_tensor, thread_count);
  const Rows marginals = call.read_matrix("marginals", marginals_tensor, selected_count);
  const Rows context = call.read_matrix("context", context_tensor, columns.get_context_count());
  const double *logdet = call.read_vector("logdet", logdet_tensor);
  const Rows x = call.allocate_matrix(columns.column_count), total = call.allocate_vector();
  call.run([&](Index row) {
    *total[row] = logdet[row] + stage.decode(x[row], marginals[row], context[row]);
  });
  return py::make_tuple(x.tensor, total.tensor);
}

py::object standardize_context(const Columns &columns, const py::object &context_tensor,
                               int thread_count) {
  RowCall call(context_tensor, thread_count);
  const Rows context = call.read_matrix("context", context_tensor, columns.get_context_count());
  const Rows result = call.allocate_matrix(context.width);
  call.run([&](Index row) { columns.standardize_context(result[row], context[row]); });
  return result.tensor;
}

py::object round_to_grids(const Columns &columns, const py::object &x_tensor,
                          py::handle context_tensor, int thread_count) {
  RowCall call(x_tensor, thread_count);
  const Rows x = call.read_matrix("x", x_tensor, columns.column_count);
  const Rows context = call.read_matrix("context", context_tensor, columns.get_context_count());
  const Rows rounded = call.allocate_matrix(x.width);
  call.run([&](Index row) {
    for (const SelectedColumn &column : columns.selected)
      rounded[row][column.index] = column.grid.round(x[row][column.index]);
    columns.restore_columns(rounded[row], context[row]);
  });
  return rounded.tensor;
}

} // namespace

void define_transforms(py::module_ &module) {
  py::class_<TensorSnapshot>(module, "TensorSnapshot", py::module_local())
      .def(py::init<const py::list &>())
      .def("matches", &TensorSnapshot::matches);
  py::class_<Splines>(module, "Splines", py::module_local()).def(py::init(&make_splines));
  py::class_<Columns>(module, "Columns", py::module_local()).def(py::init(&make_columns));
  module.def("encode_columns", encode_columns);
  module.def("encode_columns_adjoint", encode_columns_adjoint);
  module.def("encode_radius", encode_radius);
  module.def("encode_radius_adjoint", encode_radius_adjoint);
  module.def("decode_radius", decode_radius);
  module.def("decode_columns", decode_columns);
  module.def("standardize_context", standardize_context);
  module.def("round_to_grids", round_to_grids);
}

} // namespace otflow::bindings
