#!/usr/bin/env bash
# Builds, tests, sanitizes and times the CUDA kernels, offline, in at most 10 minutes. Correctness
# comes first, and each stage saves its results as it goes, so an interrupted run is still useful.
# Without a GPU it runs the stages that need none on the CPU. Logs go to $OUT, or build/gpu-check.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
build_directory=$PWD/build/gpu-check
log_directory=${OUT:-$build_directory}
mkdir -p "$build_directory" "$log_directory"
export PYTHONUNBUFFERED=1
deadline=$((SECONDS + 570)) summary=$log_directory/summary.log
: >"$summary"

# Usage: run_stage NAME TIMEOUT_SECONDS COMMAND...
# Logs the command's output to NAME.log and appends its status to the summary.
run_stage() {
  local name=$1 timeout=$2 start=$SECONDS status=passed
  shift 2
  ((timeout > deadline - SECONDS)) && timeout=$((deadline > SECONDS ? deadline - SECONDS : 1))
  timeout --kill-after=5 "$timeout" "$@" >"$log_directory/$name.log" 2>&1
  case $? in
    0) ;;
    124 | 137) status="TIMED OUT" ;;
    *) status=FAILED ;;
  esac
  [[ $status == passed ]] || tail -n 30 "$log_directory/$name.log"
  printf '%-12s %-12s %4d s\n' "$name" "$status" $((SECONDS - start)) | tee -a "$summary"
  [[ $status == passed ]]
}

print_capability='import torch; print("%d%d" % torch.cuda.get_device_capability())'
if architecture=$("$python" -c "$print_capability" 2>/dev/null); then
  device=cuda target=cuda shapes=(miniboone bsds300 power toy gas hepmass mnist deep)
else
  echo "No GPU found: running on the CPU. The CUDA kernels are compiled but not executed."
  device=cpu target=baseline architecture=90
fi

rm -rf "$build_directory/site" "$log_directory"/{speed,baselines}
run_stage build 240 "$python" -m pip install --verbose --no-build-isolation --no-deps --no-index \
  --target "$build_directory/site" --config-settings=build-dir="$build_directory/cmake" \
  --config-settings=cmake.define.OTFLOW_CUDA=ON \
  --config-settings=cmake.define.OTFLOW_AVX512=OFF \
  --config-settings=cmake.define.CMAKE_CUDA_FLAGS=-lineinfo \
  --config-settings=cmake.define.CMAKE_CUDA_ARCHITECTURES="$architecture-real" . || exit 1
export PYTHONPATH=$build_directory/site${PYTHONPATH:+:$PYTHONPATH}

# Nothing is timed in these stages, so they run concurrently.
pytest=(env OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive "$python" -m pytest -q --tb=short
  --target "$target")
run_stage info 60 "$python" "$build_directory/site/bin/otflow" info &
run_stage parity 150 "${pytest[@]}" tests/ops/test_{parity,launch_plans,golden,value}.py &
run_stage invariants 150 "${pytest[@]}" tests/ops/test_{invariants,bad_input,error_control}.py \
  -k "$target" &
if [[ $device == cuda ]]; then
  run_stage tensor-cores 150 "${pytest[@]}" tests/ops/test_tensor_cores.py &
  run_stage masks 150 "${pytest[@]}" tests/ops/test_mask.py &
  run_stage streams 150 "${pytest[@]}" tests/ops/test_cuda.py &
  run_stage workflows 150 "${pytest[@]}" tests/{tabular,training,transport} \
    tests/ops/test_matmul_precision.py -k cuda &
  run_stage graphs 150 "${pytest[@]}" tests/mfg/test_cuda_solve.py \
    tests/ops/test_error_control_capture.py -k cuda &
  # Without torch's caching allocator each tensor is a separate allocation, with checked bounds.
  sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1
    --kernel-name kernel_substring=otflow)
  run_stage memcheck 150 "${sanitizer[@]}" --tool memcheck "${pytest[@]}" \
    tests/ops/test_{launch_plans,tensor_cores,value}.py &
  run_stage racecheck 150 "${sanitizer[@]}" --tool racecheck "${pytest[@]}" \
    tests/ops/test_{launch_plans,tensor_cores}.py -k "every_trace or large_models or layouts" &
fi
wait

if [[ $device == cuda ]]; then
  bench=("$python" -m bench tensor_cores --device cuda --shapes "${shapes[@]}")
  run_stage speed 90 "${bench[@]}" --output "$log_directory/speed" --baselines
  run_stage fit 100 "$python" -m bench fit_device --device cuda --output "$log_directory/speed"
  # Last, because compiling the baselines for every shape may exceed the remaining time.
  run_stage baselines 400 "${bench[@]}" --output "$log_directory/baselines" --baselines compiled jax
  # The reports are built from the JSON results, which a stage writes even if it times out.
  for results in speed baselines; do "${bench[@]}" --report --output "$log_directory/$results"; done
fi

cat "$log_directory/info.log"
printf '\n'
cat "$summary"
! grep -qv passed "$summary"
