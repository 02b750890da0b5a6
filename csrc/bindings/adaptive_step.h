// The solve with error control, and its adjoint. _kernels.pyi documents each function.
#pragma once

#include "bindings/kernel_call.h"

namespace otflow::bindings {

// Reads and checks `AdaptiveStepOptions`.
inline AdaptiveScheme read_adaptive_scheme(py::handle options) {
  return {.t0 = get_field<"t0", double>(options),
          .t1 = get_field<"t1", double>(options),
          .tolerance = get_field<"tolerance", double>(options),

          .max_steps =
              check_count("max_steps", get_field<"max_steps", Index>(options), 1, max_step_count),
          .has_trace = get_field<"trace", std::string>(options) != "none",
          .add_base_log_prob = get_field<"add_base_log_prob", bool>(options)};
}

inline Shape get_schedule_shape(const KernelCall &call, Index panel_capacity) {
  return {check_count("the panel capacity", panel_capacity, 0, max_step_count),
          schedule_position_offset + call.feature_count};
}

inline py::dict solve_adaptive(py::handle config, py::handle inputs, py::handle options,
                               Index panel_capacity) {
  const AdaptiveScheme scheme = read_adaptive_scheme(options);
  KernelCall call(config, inputs, options);
  call.prepare_qr_factor(scheme.has_trace ? typical_adaptive_traces : 0);
  const Pointer z = call.allocate_result<"z">(Shape{call.feature_count});
  const Pointer logdet =
      call.allocate_result<"logdet">(scheme.has_trace ? std::optional(Shape()) : std::nullopt);
  const Pointer steps = call.allocate_result<"steps">(Shape());
  const Pointer schedule = call.allocate_result<"schedule">(
      panel_capacity ? std::optional(get_schedule_shape(call, panel_capacity)) : std::nullopt);
  call.run([&](const auto &kernels, Host &host, const auto &network) {
    kernels.solve_adaptive(host, network,
                           {.scheme = scheme,
                            .row_count = call.row_count,
                            .x = call.x,
                            .context = call.context,
                            .z = z,
                            .logdet = logdet,
                            .steps = steps,
                            .panel_capacity = int(panel_capacity),
                            .schedule = schedule});
  });
  return call.result;
}

inline py::dict solve_adaptive_adjoint(py::handle config, py::handle inputs, py::handle options,
                                       py::handle tape, py::handle cotangents) {
  const AdaptiveScheme scheme = read_adaptive_scheme(options);
  KernelCall call(config, inputs, options);
  const py::object schedule_tensor = get_field<"schedule">(tape);
  const Index panel_capacity = schedule_tensor.is_none() ? 0 : get_size(schedule_tensor, 1);
  const Pointer schedule =
      call.read_field<"schedule">(tape, get_schedule_shape(call, panel_capacity));
  const Pointer steps = call.read_field<"steps">(tape, Shape());
  if (get_field<"steps">(tape).is_none())
    raise_value_error("the tape of a solve with error control must include its steps");
  const Pointer z_cotangent = call.read_field<"z">(cotangents, Shape{call.feature_count});
  const Pointer logdet_cotangent = call.read_field<"logdet">(
      cotangents, scheme.has_trace ? std::optional(Shape()) : std::nullopt);
  call.prepare_qr_factor(logdet_cotangent.address ? typical_adaptive_traces : 0);
  const Pointer x_gradient = call.allocate_result<"position_gradient">(Shape{call.feature_count});
  const Pointer context_gradient = call.allocate_context_gradient();
  call.run_adjoint([&](const auto &kernels, Host &host, const auto &network, const auto &gradient) {
    kernels.solve_adaptive_adjoint(host, network,
                                   {.scheme = scheme,
                                    .row_count = call.row_count,
                                    .context = call.context,
                                    .steps = steps,
                                    .panel_capacity = int(panel_capacity),
                                    .schedule = schedule,
                                    .z_cotangent = z_cotangent,
                                    .logdet_cotangent = logdet_cotangent,
                                    .x_gradient = x_gradient,
                                    .context_gradient = context_gradient},
                                   gradient);
  });
  return call.result;
}

} // namespace otflow::bindings
