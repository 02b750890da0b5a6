"""The compiled extension, and the choice of its build for the CPU.

This is the only module that imports `_kernels`.
"""

import functools
import os

from otflow_ext import _kernels as kernels
from otflow_ext._utils.errors import InputValueError

__all__ = ["TARGETS", "get_cpu_target_name", "kernels"]

# Each build of the kernels by name; None if this processor lacks its instructions.
TARGETS = kernels.get_targets()


@functools.cache
def get_cpu_target_name() -> str:
    """Return `OTFLOW_CPU_TARGET`, or else the widest instruction set that this processor has."""
    usable = [name for name, target in TARGETS.items() if target and not name.startswith("cuda")]
    widest = next(name for name in ("avx512", "avx2", "baseline") if name in usable)
    name = os.environ.get("OTFLOW_CPU_TARGET") or widest
    if name not in usable:
        raise InputValueError(f"OTFLOW_CPU_TARGET must be one of {usable}; got {name!r}")
    return name
