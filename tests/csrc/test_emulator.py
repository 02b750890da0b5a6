"""The CUDA emulator, together with the sanitizers, detects faults injected into a small kernel."""

import functools
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support import REPOSITORY_ROOT

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

SOURCE = Path(__file__).with_name("injected_faults.cpp")
ASAN_EXIT_CODE, TSAN_EXIT_CODE = 41, 42
SANITIZER_ENVIRONMENT = {
    "ASAN_OPTIONS": f"exitcode={ASAN_EXIT_CODE}",
    "TSAN_OPTIONS": f"halt_on_error=1:exitcode={TSAN_EXIT_CODE}",
}


@pytest.fixture(scope="module")
def run_with_fault(tmp_path_factory):
    @functools.cache
    def build_program(sanitizer):
        program = tmp_path_factory.mktemp(sanitizer) / SOURCE.stem
        flags = ["-std=c++20", "-O1", f"-I{REPOSITORY_ROOT}/csrc", f"-fsanitize={sanitizer}"]
        definitions = ["-DOTFLOW_THREAD_BLOCKS", "-DOTFLOW_TARGET=emulated"]
        subprocess.run(["g++", *flags, *definitions, SOURCE, "-o", program], check=True)
        return program

    return lambda sanitizer, fault: subprocess.run(
        [build_program(sanitizer), fault], capture_output=True, text=True, env=SANITIZER_ENVIRONMENT
    )


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_correct_kernel_runs_without_a_report(run_with_fault, sanitizer):
    process = run_with_fault(sanitizer, "none")
    assert process.returncode == 0, process.stderr
    assert "Sanitizer" not in process.stderr


# The size of the heap block tells shared memory (256 floats) from the output (512 floats).
@pytest.mark.parametrize(
    ("fault", "block_bytes"),
    [("race", 1024), ("race-across-shuffle", 1024), ("race-between-blocks", 2048)],
)
def test_thread_sanitizer_reports_race(run_with_fault, fault, block_bytes):
    process = run_with_fault("thread", fault)
    assert process.returncode == TSAN_EXIT_CODE, process.stderr
    assert "WARNING: ThreadSanitizer: data race" in process.stderr
    assert f"Location is heap block of size {block_bytes} " in process.stderr


def test_address_sanitizer_reports_shared_memory_overflow(run_with_fault):
    process = run_with_fault("address", "overflow")
    assert process.returncode == ASAN_EXIT_CODE, process.stderr
    assert "ERROR: AddressSanitizer: heap-buffer-overflow" in process.stderr
    assert "WRITE of size 4" in process.stderr
    assert re.search(r"0 bytes (after|to the right of) 1024-byte region", process.stderr)


def test_emulator_aborts_on_divergent_barrier(run_with_fault):
    process = run_with_fault("address", "divergent-barrier")
    assert process.returncode == -signal.SIGABRT, process.stderr
    assert "divergent barrier: 1 of 256 threads have exited" in process.stderr


def test_emulator_aborts_on_divergent_warp_instruction(run_with_fault):
    process = run_with_fault("address", "divergent-warp")
    assert process.returncode == -signal.SIGABRT, process.stderr
    assert "divergent warp instruction: threads 0 and 7 differ" in process.stderr
