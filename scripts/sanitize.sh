#!/usr/bin/env bash
# Runs the kernels' tests on a sanitized build that includes the emulated CUDA kernels.
# Usage: sanitize.sh address|thread [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
sanitizer=$1
shift
python=${PYTHON:-python}
build_directory=build/$sanitizer cpu_flags=""

if [[ $sanitizer == address ]]; then
  sanitize_flags=address,undefined runtime=libasan.so
  # The CPU targets share their source, so only one is built, with AVX2 if the processor has it.
  grep -qw avx2 /proc/cpuinfo && cpu_flags="-mavx2 -mfma"
  # The tests of accuracy and of the reference alone are slow here, and reach no other kernel code.
  test_arguments=(tests/ops/test_{parity,launch_plans,tensor_cores,bad_input,error_control,mask,value}.py
    tests/tabular/test_fused.py --numprocesses=2
    -k "not (the_tolerance or reference] or reference_solves or below_rounding or calibrated)")
else
  sanitize_flags=thread runtime=libtsan.so
  test_arguments=(tests/ops/test_{launch_plans,tensor_cores,value}.py --target emulated)
fi

cmake -S . -B "$build_directory" -G Ninja --log-level=WARNING -DOTFLOW_CUDA=OFF \
  -DOTFLOW_EMULATOR=ON -DOTFLOW_WERROR=ON -DOTFLOW_SANITIZE=$sanitize_flags \
  -DOTFLOW_AVX2=OFF -DOTFLOW_AVX512=OFF -DCMAKE_CXX_FLAGS="$cpu_flags" \
  -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" \
  -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)"
# Ninja cannot join the job server of an older make, and would print an error.
MAKEFLAGS="" cmake --build "$build_directory"

# Python is not instrumented, so preload the sanitizer runtime, and libstdc++, whose exceptions it
# intercepts. Leak detection is off because Python and torch never free some memory. ThreadSanitizer
# gets one OpenMP thread because it cannot see OpenMP's synchronization.
[[ $sanitizer == thread ]] && export OMP_NUM_THREADS=1
export OMP_WAIT_POLICY=passive
OTFLOW_TEST_KERNELS=$(echo "$PWD/$build_directory"/_kernels*.so) \
  ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 \
  LD_PRELOAD="$(c++ -print-file-name=$runtime) $(c++ -print-file-name=libstdc++.so)" \
  "$python" -m pytest -q --capture=sys "${test_arguments[@]}" "$@"
