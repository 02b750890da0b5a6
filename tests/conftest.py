import gc
import importlib.util
import os
import signal
import sys

import pytest
import torch

# A sanitized build replaces the installed kernels; see scripts/sanitize.sh.
if kernels_path := os.environ.get("OTFLOW_TEST_KERNELS"):
    specification = importlib.util.spec_from_file_location("otflow_ext._kernels", kernels_path)
    sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(sys.modules[specification.name])

from otflow_ext._ops import backend, extension, memory_policy
from support import SHARED


def pytest_addoption(parser):
    parser.addoption("--target", help="test only this build, and its tensor-core variant")


def pytest_configure(config):
    # A shell starts background jobs with Ctrl-C ignored, and the tests of it would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # At the default threshold, garbage collection takes a tenth of the time of an ONNX export.
    gc.set_threshold(50_000)
    config.addinivalue_line("markers", "not_emulated: too slow for the CUDA emulator")
    if (target := config.getoption("target")) and not extension.TARGETS.get(target):
        raise pytest.UsageError(f"--target must be one of {list(extension.TARGETS)}; got {target}")
    if kernels_path and "emulated" not in extension.TARGETS:
        raise pytest.UsageError(f"{kernels_path} did not replace the installed kernels")


def pytest_generate_tests(metafunc):
    selected = metafunc.config.getoption("target")
    for fixture, is_mma in (("device", False), ("mma_device", True)):
        if fixture not in metafunc.fixturenames:
            continue
        names = [
            name
            for name, target in extension.TARGETS.items()
            if target and name.endswith("_mma") == is_mma
            if selected in (None, name.removesuffix("_mma"))
            if not ("emulated" in name and metafunc.definition.get_closest_marker("not_emulated"))
        ]
        metafunc.parametrize(fixture, names, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip(f"needs third parties' data and checkpoints in {SHARED}")


def select_target(name, monkeypatch):
    """Makes fused calls use the build `name`, and returns the device that it serves."""
    if not name.startswith("cuda"):
        monkeypatch.setattr(extension, "get_cpu_target_name", lambda: name)
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if name == "cuda_mma" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a CUDA device of sm_80 or later")
    statuses = {torch.cuda.current_device(): backend.CudaStatus(name)}
    monkeypatch.setattr(backend, "_cuda_statuses", statuses)
    return torch.device("cuda")


@pytest.fixture
def device(request, monkeypatch):
    """Runs a test once for each build of the kernels in full precision."""
    return select_target(request.param, monkeypatch)


@pytest.fixture
def mma_device(request, monkeypatch):
    """Runs a test once for each build that uses tensor cores."""
    return select_target(request.param, monkeypatch)


@pytest.fixture
def use_two_blocks_without_cache(monkeypatch):
    """Gives a small batch the CUDA launch plan of a large one."""
    monkeypatch.setenv("OTFLOW_CUDA_BLOCKS", "2")
    # The emulator's tensors are on the CPU, so unlike a GPU it would get an activation cache.
    monkeypatch.setattr(memory_policy, "MAX_CACHE_BYTES", 0)


@pytest.fixture
def forbid_kernels(monkeypatch):
    """Fails the test if it calls a CPU kernel."""
    monkeypatch.setattr(extension, "get_cpu_target_name", lambda: pytest.fail("a kernel ran"))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
