// The module `otflow_ext._kernels`; python/otflow_ext/_kernels.pyi documents its interface.
#include "bindings/adaptive_step.h"
#include "bindings/fixed_step.h"
#include "bindings/value.h"

#include <map>
#include <pybind11/stl.h>

namespace otflow {

namespace bindings {
void define_transforms(py::module_ &module);
}

namespace baseline {
Target get_target();
}
namespace avx2 {
Target get_target();
}
namespace avx512 {
Target get_target();
}
namespace cuda {
Target get_target();
}
namespace emulated {
Target get_target();
}
namespace cuda_mma {
KernelTable<float> get_kernel_table();
}
namespace emulated_mma {
KernelTable<float> get_kernel_table();
}

static std::map<std::string, std::optional<Target>> get_targets() {
  std::map<std::string, std::optional<Target>> targets{{"baseline", baseline::get_target()}};
#ifdef OTFLOW_HAS_AVX2
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  targets["avx2"] = has_avx2 ? std::optional(avx2::get_target()) : std::nullopt;
#endif
#ifdef OTFLOW_HAS_AVX512
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
  targets["avx512"] = has_avx512 ? std::optional(avx512::get_target()) : std::nullopt;
#endif
#ifdef OTFLOW_HAS_EMULATED
  targets["emulated"] = targets["emulated_mma"] = emulated::get_target();
  targets["emulated_mma"]->tensor_cores = emulated_mma::get_kernel_table();
#endif
#ifdef OTFLOW_HAS_CUDA
  targets["cuda"] = cuda::get_target();
#endif
#ifdef OTFLOW_HAS_CUDA_MMA
  targets["cuda_mma"] = targets["cuda"];
  targets["cuda_mma"]->tensor_cores = cuda_mma::get_kernel_table();
#endif
  return targets;
}

} // namespace otflow

PYBIND11_MODULE(_kernels, module) {
  using namespace otflow;
  using namespace otflow::bindings;
  TensorExchange::initialize();
  py::class_<Target>(module, "Target", py::module_local());
  module.def("get_targets", get_targets);
  define_transforms(module);

  module.def("solve", solve);
  module.def("solve_adjoint", [](py::handle config, py::handle inputs, py::handle options,
                                 py::handle tape, py::handle cotangents) {
    return solve_adjoint(config, inputs, options, tape, cotangents, /*return_values=*/false);
  });
  module.def("solve_values_and_adjoint", [](py::handle config, py::handle inputs,
                                            py::handle options, py::handle cotangents) {
    return solve_adjoint(config, inputs, options, py::none(), cotangents, /*return_values=*/true);
  });
  module.def("compute_derivatives", compute_derivatives);
  module.def("compute_derivatives_adjoint", compute_derivatives_adjoint);
  module.def("compute_value", compute_value);
  module.def("compute_value_adjoint", compute_value_adjoint);
  module.def("solve_proximal", solve_proximal);
  module.def("solve_adaptive", solve_adaptive);
  module.def("solve_adaptive_adjoint", solve_adaptive_adjoint);
  module.def("check_inputs",
             [](py::handle inputs, bool is_factored) { CheckedInputs(inputs, is_factored); });
  module.def("get_row_shapes", get_row_shapes);

  module.attr("HAS_OPENMP") = bool(OTFLOW_THREADED);
  module.attr("CUDA_ARCHITECTURES") = OTFLOW_CUDA_ARCHITECTURES;
}
