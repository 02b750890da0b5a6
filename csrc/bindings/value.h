// The potential's value and gradient, and its proximal point. _kernels.pyi documents each function.
#pragma once

#include "bindings/kernel_call.h"

namespace otflow::bindings {

inline Pointer read_value_points(KernelCall &call, py::handle point_tensor) {
  if (call.has_context)
    raise_value_error("context must be None for the value; pass its columns in x");
  return call.tensors.read("(x, times)", point_tensor,
                           call.get_batch_shape(Shape{call.feature_count + 1}));
}

inline py::dict compute_value(py::handle config, py::handle inputs, py::handle options,
                              py::handle point_tensor) {
  KernelCall call(config, inputs, options);
  const Pointer points = read_value_points(call, point_tensor);
  const Pointer value = call.allocate_result<"value">(Shape());
  const Pointer gradient = call.allocate_result<"gradient">(Shape{call.feature_count + 1});
  call.run([&](const auto &kernels, Host &host, const auto &network) {
    kernels.compute_value(
        host, network,
        {.row_count = call.row_count, .points = points, .value = value, .gradient = gradient});
  });
  return call.result;
}

inline py::dict compute_value_adjoint(py::handle config, py::handle inputs, py::handle options,
                                      py::handle point_tensor, py::handle cotangents) {
  KernelCall call(config, inputs, options);
  const Shape point_shape{call.feature_count + 1};
  const Pointer points = read_value_points(call, point_tensor);
  const Pointer value_cotangent = call.read_field<"value">(cotangents, Shape());
  const Pointer gradient_cotangent = call.read_field<"gradient">(cotangents, point_shape);
  const Pointer point_gradient = call.allocate_result<"position_gradient">(point_shape);
  call.run_adjoint([&](const auto &kernels, Host &host, const auto &network, const auto &gradient) {
    kernels.compute_value_adjoint(host, network,
                                  {.row_count = call.row_count,
                                   .points = points,
                                   .value_cotangent = value_cotangent,
                                   .gradient_cotangent = gradient_cotangent,
                                   .point_gradient = point_gradient},
                                  gradient);
  });
  return call.result;
}

inline py::dict solve_proximal(py::handle config, py::handle inputs, py::handle options,
                               py::handle point_tensor, py::handle scale_tensor, double tolerance,
                               Index max_iterations) {
  KernelCall call(config, inputs, options);
  const int iteration_limit = check_count("max_iterations", max_iterations, 0, max_step_count);
  const Pointer points = read_value_points(call, point_tensor);
  const Pointer scales = call.tensors.read("scales", scale_tensor, Shape{call.feature_count});
  if (scale_tensor.is_none())
    raise_value_error("scales must be a tensor; got None");
  const Pointer offset = call.allocate_result<"offset">(Shape{call.feature_count});
  const Pointer value = call.allocate_result<"value">(Shape());
  const Pointer residual = call.allocate_result<"residual">(Shape());
  call.run([&]<class T>(const KernelTable<T> &kernels, Host &host, const Network<T> &network) {
    kernels.solve_proximal(host, network,
                           {.row_count = call.row_count,
                            .points = points,
                            .scales = scales,
                            .tolerance = T(tolerance),
                            .max_iterations = iteration_limit,
                            .offset = offset,
                            .value = value,
                            .residual = residual});
  });
  return call.result;
}

} // namespace otflow::bindings
