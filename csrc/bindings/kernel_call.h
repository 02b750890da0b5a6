// One call of a kernel: its network, its scheme and its gradients, as the structures of api.h.
#pragma once

#include "bindings/arguments.h"
#include "bindings/cost_model.h"
#include "bindings/precision.h"
#include "bindings/python_host.h"

namespace otflow::bindings {

// Returns every other entry of `weights` from `first_index`: each layer's weight, or its bias.
template <class T>
std::vector<T *> get_layer_pointers(const std::vector<Pointer> &weights, std::size_t first_index) {
  std::vector<T *> pointers;
  pointers.reserve(weights.size() / 2);
  for (std::size_t i = first_index; i < weights.size(); i += 2)
    pointers.push_back(weights[i]);
  return pointers;
}

class KernelCall : public CheckedInputs {
public:
  // `config` is a `KernelConfig` of `_ops/kernel_call.py`, and `options` has the fields `factored`,
  // `masked` and `tolerance`.
  KernelCall(py::handle config, py::handle inputs, py::handle options)
      : CheckedInputs(inputs, get_field<"factored", bool>(options),
                      get_field<"masked", bool>(options)),
        config_(config), inputs_(inputs), tolerance_(get_field<"tolerance", double>(options)) {}

  // Adds the batch dimension to `row_shape`.
  std::optional<Shape> get_batch_shape(const std::optional<Shape> &row_shape) const {
    return row_shape ? std::optional(row_shape->prepend(row_count)) : std::nullopt;
  }

  // Allocates the field `name` of the result, if there is a `row_shape`.
  template <Name name> Pointer allocate_result(const std::optional<Shape> &row_shape) {
    const OutputTensor output = tensors.allocate(get_batch_shape(row_shape));
    if (row_shape)
      set_field<name>(result, output.tensor);
    return output.data;
  }

  // Reads the field `name` of a tape or of the cotangents, `fields`. Either may be None.
  template <Name name>
  Pointer read_field(py::handle fields, const std::optional<Shape> &row_shape, int alignment = 1) {
    if (fields.is_none())
      return {};
    return tensors.read(name.text, get_field<name>(fields), get_batch_shape(row_shape), alignment);
  }

  // Allocates the result's activation cache if it saves time and takes at most `max_bytes`.
  // Otherwise prepares a QR factor, and returns a null pointer.
  Pointer prepare_cache_or_qr_factor(Index cache_row_size, Index traces_per_row, Index max_bytes) {
    const double byte_count = double(row_count) * cache_row_size * tensors.get_item_size();
    if (max_bytes && tensors.is_cpu() &&
        should_cache_activations(shape, row_count * traces_per_row, byte_count, max_bytes))
      return allocate_result<"activation_cache">(Shape{cache_row_size});
    prepare_qr_factor(traces_per_row);
    return {};
  }

  // Gives the network a QR factor, if that saves time and `config.compute_qr` returns one.
  void prepare_qr_factor(Index traces_per_row) {
    if (!should_use_qr_factor(shape, row_count * traces_per_row))
      return;
    const py::object qr =
        get_field<"compute_qr">(config_)(weights[input_layer_index], feature_count);
    if (qr.is_none())
      return;
    tensors.keep_alive(qr);
    qr_basis_ = get_field<"Q">(qr);
    qr_factor_ = tensors.read("R", get_field<"R">(qr), get_qr_shape());
  }

  // Returns a function that gives the `Scheme` in the dtype of its `Network` argument.
  auto prepare_scheme(const FixedStepOptions &options) {
    const py::object times = get_field<"times">(inputs_);
    const bool has_per_row_nodes = options.node_count && !times.is_none();
    Pointer fractions, rule_weights;
    if (options.node_count) {
      const py::object rule = get_field<"get_rule_tensor">(config_)(
          options.node_count, !has_per_row_nodes, tensors.get_dtype());
      tensors.keep_alive(rule);
      fractions = tensors.read("the quadrature rule", rule, Shape{2, options.node_count});
      rule_weights = {fractions.address +
                      std::size_t(options.node_count) * tensors.get_item_size()};
    }
    if (has_per_row_nodes)
      fractions = tensors.read("times", times, Shape{row_count, options.node_count});
    return [=]<class T>(const Network<T> &) -> Scheme<T> {
      return {.steps = options.steps,
              .t0 = options.t0,
              .t1 = options.t1,
              .trace_mode = options.trace_mode,
              .node_count = options.node_count,
              .node_fractions = fractions,
              .has_per_row_nodes = has_per_row_nodes,
              .quadrature_weights = rule_weights,
              .add_base_log_prob = options.add_base_log_prob};
    };
  }

  // Calls body(kernels, host, network) in the dtype of the tensors, without the GIL.
  template <class Body> void run(Body body) {
    if (!row_count)
      return;
    const Target &target = get_field<"target", const Target &>(config_);
    PythonHost host(config_, tensors);
    const auto run_in_dtype = [&]<class T>(const KernelTable<T> &kernels) {
      const auto layer_weights = get_layer_pointers<const T>(weight_data, input_layer_index);
      const auto layer_biases = get_layer_pointers<const T>(weight_data, input_layer_index + 1);
      const py::gil_scoped_release no_gil;
      body(kernels, host,
           Network<T>{.shape = shape,
                      .quadratic = weight_data[quadratic_index],
                      .linear = weight_data[linear_index],
                      .output = weight_data[output_index],
                      .layer_weights = layer_weights.data(),
                      .layer_biases = layer_biases.data(),
                      .qr_factor = qr_factor_,
                      .max_half_term_norm = T(get_max_half_term_norm(shape, tolerance_))});
    };
    const bool uses_tensor_cores =
        target.tensor_cores.solve && should_use_tensor_cores(shape, tolerance_);
    if (tensors.get_item_size() == sizeof(double))
      run_in_dtype(target.float64);
    else
      run_in_dtype(uses_tensor_cores ? target.tensor_cores : target.float32);
    host.throw_if_interrupted();
  }

  // Allocates the weights' fields of an `AdjointResult`, and calls body(kernels, host, network,
  // network_gradient) like `run`.
  template <class Body> void run_adjoint(Body body) {
    std::vector<Pointer> gradient_data;
    Pointer qr_factor_gradient;
    py::list weight_gradients;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const OutputTensor output = tensors.allocate(get_weight_shape(i));
      if (!row_count)
        call_method<"zero_">(output.tensor);
      weight_gradients.append(output.tensor);
      gradient_data.push_back(output.data);
    }
    set_field<"weight_gradients">(result, weight_gradients);
    if (qr_basis_) {
      const OutputTensor output = tensors.allocate(get_qr_shape());
      set_field<"qr_basis">(result, qr_basis_);
      set_field<"qr_factor_gradient">(result, output.tensor);
      qr_factor_gradient = output.data;
    }
    run([&]<class T>(const KernelTable<T> &kernels, Host &host, const Network<T> &network) {
      const auto layer_weights = get_layer_pointers<T>(gradient_data, input_layer_index);
      const auto layer_biases = get_layer_pointers<T>(gradient_data, input_layer_index + 1);
      body(kernels, host, network,
           NetworkGradient<T>{.quadratic = gradient_data[quadratic_index],
                              .linear = gradient_data[linear_index],
                              .output = gradient_data[output_index],
                              .layer_weights = layer_weights.data(),
                              .layer_biases = layer_biases.data(),
                              .qr_factor = qr_factor_gradient});
    });
  }

  Pointer allocate_context_gradient() {
    return !has_context ? Pointer{}
                        : allocate_result<"context_gradient">(Shape{shape.context_width});
  }

  // The fields of the Python result, by name.
  py::dict result;

private:
  Shape get_qr_shape() const {
    return {std::min(shape.feature_count, shape.hidden_width), shape.hidden_width};
  }

  py::handle config_, inputs_;
  double tolerance_;
  Pointer qr_factor_;
  py::object qr_basis_;
};

} // namespace otflow::bindings
