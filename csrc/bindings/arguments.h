// Reads and checks the `Inputs` and the options of `_ops/types.py`.
#pragma once

#include "bindings/tensors.h"

namespace otflow::bindings {

// The limits of `_utils/validation.py`; tests/ops/test_bad_input.py compares them.
constexpr Index max_width = 16'384;       // features, hidden units and context columns, each
constexpr Index max_step_count = 100'000; // steps and nodes, each

// The indices of the list that `_ops/weight_layout.py` describes.
enum WeightIndex : std::size_t { quadratic_index, linear_index, output_index, input_layer_index };

inline int check_count(const char *name, Index value, Index minimum, Index maximum) {
  if (value < minimum || value > maximum)
    raise_value_error("{} must be between {} and {}; got {}", name, minimum, maximum, value);
  return int(value);
}

inline Index get_size(py::handle tensor, int index) {
  return TensorExchange::get_view(tensor).get_size(index);
}

// `Inputs`, whose x, context and weights are known to be consistent.
struct CheckedInputs {
  TensorScope tensors;
  Index row_count;
  int feature_count, context_width;
  bool has_context;
  Pointer x, context;
  py::list weights;
  NetworkShape shape;
  std::vector<Pointer> weight_data;

  CheckedInputs(py::handle inputs, bool is_factored, bool is_masked = false)
      : tensors(get_field<"x">(inputs)), row_count(tensors.get_like().get_size(0)),
        feature_count(check_count("features", tensors.get_like().get_size(1), 1, max_width)),
        weights(get_field<"weights">(inputs)) {
    const py::object context_tensor = get_field<"context">(inputs);
    has_context = !context_tensor.is_none();
    context_width =
        has_context ? check_count("context", get_size(context_tensor, 1), 0, max_width) : 0;
    if (is_masked && context_width < feature_count)
      raise_value_error("a masked call needs at least features={} context columns; got {}",
                        feature_count, context_width);
    x = tensors.read("x", get_field<"x">(inputs), Shape{row_count, feature_count});
    context = tensors.read("context", context_tensor, Shape{row_count, context_width});
    if (has_context)
      tensors.keep_alive(context_tensor);
    if (weights.size() < input_layer_index + 4 || weights.size() % 2 == 0)
      raise_value_error("weights must be A, c, w, and a weight and a bias for at least 2 layers; "
                        "got {} tensors",
                        weights.size());
    shape = {.feature_count = feature_count,
             .hidden_width =
                 check_count("hidden", get_size(weights[input_layer_index], 0), 1, max_width),
             .layer_count = int(weights.size() - input_layer_index) / 2,
             .context_width = context_width,
             .quadratic_rank =
                 is_factored ? check_count("the rank of A", get_size(weights[quadratic_index], 0),
                                           1, 3 * max_width)
                             : get_input_count(),
             .is_factored = is_factored,
             .is_masked = is_masked};
    weight_data.reserve(weights.size());
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const auto get_name = [i] {
        return py::module_::import("otflow_ext._ops.weight_layout").attr("get_weight_name")(i);
      };
      const py::object weight = weights[i];
      weight_data.push_back(tensors.read(get_name, weight, get_weight_shape(i)));
      if (weight.is_none())
        raise_value_error("{} must be a tensor; got None", get_name());
    }
  }

  int get_input_count() const { return feature_count + 1 + context_width; }

  Shape get_weight_shape(std::size_t index) const {
    const Index m = shape.hidden_width;
    switch (index) {
    case quadratic_index:
      return {shape.quadratic_rank, get_input_count()};
    case linear_index:
      return {1, get_input_count()};
    case output_index:
      return {1, m};
    case input_layer_index:
      return {m, get_input_count()};
    default:
      return (index - input_layer_index) % 2 ? Shape{m} : Shape{m, m};
    }
  }
};

// `FixedStepOptions`, checked.
struct FixedStepOptions {
  int steps, node_count = 0;
  double t0, t1;
  TraceMode trace_mode = TraceMode::none;
  bool add_base_log_prob, return_costs, return_stages, return_laplacians, return_z;

  explicit FixedStepOptions(py::handle options)
      : steps(check_count("steps", get_field<"steps", Index>(options), 1, max_step_count)),
        t0(get_field<"t0", double>(options)), t1(get_field<"t1", double>(options)),
        add_base_log_prob(get_field<"add_base_log_prob", bool>(options)),
        return_costs(get_field<"return_costs", bool>(options)),
        return_stages(get_field<"return_stages", bool>(options)),
        return_laplacians(get_field<"return_laplacians", bool>(options)),
        return_z(get_field<"return_z", bool>(options)) {
    const auto trace = get_field<"trace", std::string>(options);
    const auto nodes = get_field<"nodes", Index>(options);
    if (trace == "gauss" || trace == "random") {
      trace_mode = TraceMode::nodes;
      node_count = check_count("nodes", nodes, 1, max_step_count);
    } else if (trace != "rk4" && trace != "none") {
      raise_value_error("trace must be 'gauss', 'random', 'rk4' or 'none'; got {!r}", trace);
    } else if (nodes) {
      raise_value_error("nodes must be 0 when trace={!r}; got {}", trace, nodes);
    } else if (trace == "rk4") {
      trace_mode = TraceMode::stages;
    } else if (return_laplacians) {
      raise_value_error("there are no Laplacians to return when trace='none'");
    }
  }

  Index get_stage_count() const { return 4 * Index(steps); }
  Index get_trace_count() const {
    return trace_mode == TraceMode::stages ? get_stage_count() : node_count;
  }

  // Returns the number of values that one row takes in the activation cache.
  Index get_cache_row_size(const NetworkShape &shape) const {
    // With nodes, the path is also evaluated at its end point, for the interpolation.
    const Index untraced_count =
        trace_mode == TraceMode::stages ? 0 : get_stage_count() + (node_count > 0);
    return untraced_count * get_cache_entry_size(shape, false) +
           get_trace_count() * get_cache_entry_size(shape, true);
  }
};

// The shape of one row of each field of a `Solution`, if the solve produces that field.
struct RowShapes {
  std::optional<Shape> z, logdet, cost, positions, gradients, laplacians, node_points;

  RowShapes(Index d, const FixedStepOptions &options, bool save_positions) {
    const bool has_positions = save_positions || options.return_stages;
    if (options.return_z)
      z = Shape{d};
    if (options.trace_mode != TraceMode::none)
      logdet = Shape();
    if (options.return_costs)
      cost = Shape();
    if (has_positions)
      positions = Shape{options.get_stage_count() + 1, d};
    if (options.return_stages)
      gradients = Shape{options.get_stage_count(), d + 1};
    if (options.return_laplacians)
      laplacians = Shape{options.get_trace_count()};
    if (has_positions && options.node_count)
      node_points = Shape{options.node_count, d + 1};
  }
};

} // namespace otflow::bindings
