"""The layers of csrc include only their own headers and those of lower layers."""

import re

from support import REPOSITORY_ROOT

CSRC = REPOSITORY_ROOT / "csrc"
LAYERS = ["api.h", "common", "backends", "kernels", "solver", "transforms", "bindings"]
# The layers, and the headers in other layers, that are independent of the instruction set.
PORTABLE_LAYERS = ("transforms/", "bindings/")
PORTABLE_HEADERS = {"api.h", "common/thread_pool.h"}


def find_includes(pattern=r'"(.+)"'):
    """Return (source, header) for each #include in csrc whose argument matches `pattern`."""
    includes = [
        (path.relative_to(CSRC).as_posix(), header)
        for path in CSRC.rglob("*")
        if path.suffix in {".h", ".cpp", ".cu"}
        for header in re.findall(rf"#\s*include\s*{pattern}", path.read_text(encoding="utf-8"))
    ]
    assert includes
    return includes


def get_layer_index(path):
    return LAYERS.index(path.split("/")[0])


def test_includes_are_paths_from_the_csrc_root():
    for source, header in find_includes():
        assert ".." not in header and (CSRC / header).is_file(), f"{source} includes {header}"


def test_no_layer_includes_a_higher_layer():
    for source, header in find_includes():
        assert get_layer_index(header) <= get_layer_index(source), f"{source} includes {header}"


def test_kernels_and_solver_include_no_specific_backend():
    for source, header in find_includes(r'"(backends/\w+/.+)"'):
        assert source.startswith("backends/"), f"{source} includes {header}"


def test_bindings_include_no_target_specific_header():
    for source, header in find_includes():
        if source.startswith(PORTABLE_LAYERS) or source in PORTABLE_HEADERS:
            is_portable = header.startswith(PORTABLE_LAYERS) or header in PORTABLE_HEADERS
            assert is_portable, f"{source} includes {header}"


def test_only_bindings_include_python_headers():
    for source, header in find_includes(r"<(pybind11/.+|Python\.h)>"):
        assert source.startswith("bindings/"), f"{source} includes {header}"
