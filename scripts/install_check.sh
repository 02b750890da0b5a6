#!/usr/bin/env bash
# Builds the sdist of the committed tree and a wheel from it, installs the wheel in a new
# environment, and runs the demo, the kernel tests and an ONNX export outside the checkout.
# Usage: install_check.sh PYTHON
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
# CI runs this concurrently with other builds. Ninja cannot join the job server of an older make.
export OMP_WAIT_POLICY=passive MAKEFLAGS=""

run_quietly() { "$@" >log 2>&1 || { cat log; exit 1; }; }

git clone --quiet "$checkout" source
"$1" -m venv venv
"$1" -m venv build-venv
run_quietly build-venv/bin/pip install build
run_quietly build-venv/bin/python -m build --sdist --outdir dist source
# The development build already covers the other targets, which take most of the time.
run_quietly venv/bin/pip wheel --verbose --no-deps --wheel-dir dist \
  --config-settings=cmake.define.OTFLOW_{CUDA,AVX2,AVX512}=OFF dist/*.tar.gz
if grep -iE '(collecting|downloading|installed).*torch' log; then
  echo "the build must not need torch" >&2
  exit 1
fi

# Without extras first: the command must need only the required dependencies.
run_quietly venv/bin/pip install --no-compile dist/*.whl
venv/bin/python --version
venv/bin/otflow --version
venv/bin/otflow info
run_quietly venv/bin/otflow demo --iterations 50
test -s otflow-demo.png

run_quietly venv/bin/pip install --no-compile "$(echo dist/*.whl)[onnx]" \
  pytest pytest-timeout hypothesis
venv/bin/python -m pytest -q -rs source/tests/ops/test_{parity,launch_plans,golden,invariants}.py \
  source/tests/io/test_onnx_export.py
