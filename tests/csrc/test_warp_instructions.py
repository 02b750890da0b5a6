"""The emulator's mma.m16n8k16 has CUTLASS's register layouts, and an H100's truncation."""

import ctypes
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from support import REPOSITORY_ROOT, make_random_tensor

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

# The shapes and strides of MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>, in CUTLASS's
# include/cute/atom/mma_traits_sm80.hpp. Each maps (lane, value) to an index in a column-major
# matrix: M × K for A, N × K for B, and M × N for C.
A_LAYOUT = (4, 8, 2, 2, 2), (32, 1, 16, 8, 128)
B_LAYOUT = (4, 8, 2, 2), (16, 1, 8, 64)
C_LAYOUT = (4, 8, 2, 2), (32, 1, 16, 8)


def gather_registers(matrix, layout):
    """Returns the values of each lane, in register order."""
    shape, strides = layout
    indices = np.tensordot(strides, np.indices(shape), 1).reshape(32, -1, order="F")
    return np.asarray(matrix, np.float32).flatten(order="F")[indices]


def gather_result(matrix):
    return np.hstack([gather_registers(half, C_LAYOUT) for half in np.hsplit(matrix, 2)])


@pytest.fixture(scope="module")
def run_mma(tmp_path_factory):
    path = tmp_path_factory.mktemp("warp") / "library.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{REPOSITORY_ROOT}/csrc"]
    definitions = ["-DOTFLOW_THREAD_BLOCKS", "-DOTFLOW_TARGET=emulated"]
    source = Path(__file__).with_name("warp_instructions.cpp")
    subprocess.run(["g++", *flags, *definitions, source, "-o", path], check=True)
    function = ctypes.CDLL(path).run_emulated_mma
    function.argtypes = [ctypes.c_bool, *3 * [np.ctypeslib.ndpointer(np.float32, flags="C")]]

    def run(left, right, addend, dtype=torch.float16):
        """Returns the registers of addend + left @ right, for matrices of 16 × 16."""
        right = np.hstack([gather_registers(half.T, B_LAYOUT) for half in np.hsplit(right, 2)])
        registers = gather_result(addend), gather_registers(left, A_LAYOUT), right
        sums, *operands = map(np.ascontiguousarray, registers)
        function(dtype == torch.float16, sums, *operands)
        return sums

    return run


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_product_has_the_layouts_and_rounded_operands(run_mma, dtype):
    matrices = make_random_tensor(3, 16, 16, dtype=torch.float32)
    left, right = matrices[:2].to(dtype).double()
    expected = gather_result((left @ right + matrices[2]).numpy())
    np.testing.assert_allclose(run_mma(*matrices.numpy(), dtype), expected, rtol=0, atol=4e-6)


@pytest.mark.parametrize(
    ("addend", "product", "count", "expected"),
    [
        (1, 2**-25, 16, 1 + 2**-21),  # The sum keeps two bits more than float32...
        (1, 2**-26, 16, 1),  # ...and drops smaller terms before it adds them.
        (1, 2**-25, 7, 1 + 2**-23),  # It is rounded toward zero,
        (-1, -(2**-25), 7, -1 - 2**-23),  # with either sign.
        (1, math.inf, 1, math.inf),
        (1, math.nan, 1, math.nan),
    ],
)
def test_sum_is_truncated(run_mma, addend, product, count, expected):
    left = np.zeros((16, 16))
    left[:, :count] = product * 2**13
    sums = run_mma(left, np.full((16, 16), 2.0**-13), np.full((16, 16), addend))
    np.testing.assert_array_equal(sums, np.float32(expected))
