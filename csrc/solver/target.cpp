// Compiled once for each target, with the target's compiler flags and namespace.
#include "solver/solver.h"

namespace otflow::OTFLOW_TARGET {

#ifdef OTFLOW_TENSOR_CORES
KernelTable<float> get_kernel_table() { return make_kernel_table<float>(); }
#else
Target get_target() { return {make_kernel_table<float>(), make_kernel_table<double>()}; }
#endif

} // namespace otflow::OTFLOW_TARGET
