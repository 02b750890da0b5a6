"""The register spills of the built CUDA kernels for sm_90, from their disassembly. Needs no GPU."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from otflow_ext._ops.extension import kernels

TOOL_DIRECTORY = Path(sysconfig.get_path("platlib"), "nvidia/cu13/bin")
SPILL = "SpillRefill"  # nvdisasm's annotation of a spill's store or load

pytestmark = [
    pytest.mark.skipif("90" not in kernels.CUDA_ARCHITECTURES, reason="needs a build for sm_90"),
    pytest.mark.skipif(not (TOOL_DIRECTORY / "nvdisasm").exists(), reason="needs the dev extra"),
]


@pytest.fixture(scope="module")
def listings(tmp_path_factory):
    """The instructions of each float32 kernel, by its mangled name."""
    directory = tmp_path_factory.mktemp("cubins")
    command = [TOOL_DIRECTORY / "cuobjdump", "--extract-elf", "sm_90", kernels.__file__]
    subprocess.run(command, cwd=directory, check=True)
    text = "".join(
        subprocess.check_output([TOOL_DIRECTORY / "nvdisasm", "--print-code", path], text=True)
        for path in directory.iterdir()
    )
    _, *parts = re.split(r"^\.text\.(\w+):$", text, flags=re.MULTILINE)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return {name: code for name, code in pairs if re.search(r"Kernel\w+JobIf", name)}


def select_listings(listings, pattern):
    return [code for name, code in listings.items() if re.search(pattern, name)]


def find_product_loops(code):
    """Returns the body of each innermost loop that has a tensor-core instruction."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\.L_x_\d+):", code, re.M)}
    branches = re.finditer(r"BRA `\((\.L_x_\d+)\)", code)
    loops = [range(labels[match[1]], match.end()) for match in branches]
    loops = [loop for loop in loops if loop and "HMMA" in code[loop.start : loop.stop]]
    return [
        code[loop.start : loop.stop]
        for loop in loops
        if not any(other != loop and other[0] in loop and other[-1] in loop for other in loops)
    ]


def test_scalar_kernels_do_not_spill(listings):
    assert len(select_listings(listings, "otflow4cuda.*TiledKernel")) == 9
    assert not any(SPILL in code for code in select_listings(listings, "otflow4cuda"))


def test_no_kernel_has_static_shared_memory():
    """A launch may request all of a block's shared memory dynamically, which leaves none."""
    command = [TOOL_DIRECTORY / "cuobjdump", "--dump-resource-usage", kernels.__file__]
    sizes = re.findall(r"SHARED:(\d+)", subprocess.check_output(command, text=True))
    assert sizes
    assert set(sizes) <= {"0", "1024"}  # sm_90 counts the 1024 bytes that the system reserves.


def test_tensor_core_kernels_without_a_trace_do_not_spill(listings):
    selected = select_listings(listings, "cuda_mma.*JobIfLb0")
    assert [SPILL in code for code in selected] == [False] * 2


def test_no_tensor_core_kernel_spills_in_a_product(listings):
    selected = select_listings(listings, "cuda_mma.*TiledKernel")
    assert len(selected) == 11
    for loops in map(find_product_loops, selected):
        assert len(loops) >= 4
        assert not any(re.search(r"\b(LDL|STL)\b", loop) for loop in loops)
