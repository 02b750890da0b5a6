"""Every public name has a reference entry in docs/.

An entry is a heading, the first cell of a table row, or the start of a list item that has the name
in backticks. The entries of a class's methods are on a page that has an entry for the class.
"""

import functools
import importlib
import inspect
import re

import pytest

from support import REPOSITORY_ROOT

MODULE_NAMES = ["otflow_ext", "otflow_ext.mfg", "otflow_ext.experiments", "otflow_ext.sklearn"]
MODULE_NAMES += ["otflow_ext.sbi"]
ENTRY_PATTERN = re.compile(r"^#+ .*|^\|[^|\n]*|^ *- (?:`[^`]*`(?:,| and| or)? ?)+", re.MULTILINE)
MEMBER_TYPES = (property, functools.cached_property, classmethod, staticmethod)


def find_entry_names(markdown):
    """Return the names that have an entry. `of.fit(data)` gives "of" and "fit", but not "data"."""
    entries = ENTRY_PATTERN.findall(re.sub(r"(?ms)^```.*?^```", "", markdown))
    paths = [path for entry in entries for path in re.findall(r"`([\w.]*)[^`]*`", entry)]
    return {name for path in paths for name in path.split(".")}


def find_public_methods(cls):
    """Return the methods and properties that the package adds to third-party base classes."""
    own_classes = [base for base in cls.__mro__ if base.__module__.startswith("otflow_ext")]
    other_classes = [base for base in cls.__mro__ if base not in own_classes]
    return {
        name
        for base in own_classes
        for name, member in vars(base).items()
        if (inspect.isfunction(member) or isinstance(member, MEMBER_TYPES))
        and not name.startswith("_")
        and not any(hasattr(other, name) for other in other_classes)
    }


def find_missing_entries(module, pages):
    missing = []
    for name in module.__all__:
        documented = set().union(*(names for names in pages if name in names))
        value = getattr(module, name)
        methods = find_public_methods(value) if inspect.isclass(value) else set()
        missing += [] if documented else [name]
        missing += [f"{name}.{method}" for method in sorted(methods - documented)]
    return missing


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_every_public_name_has_an_entry(module_name):
    paths = (REPOSITORY_ROOT / "docs").glob("*.md")
    pages = [find_entry_names(path.read_text()) for path in paths]
    assert find_missing_entries(importlib.import_module(module_name), pages) == []


def test_api_page_has_every_top_level_name():
    names = find_entry_names((REPOSITORY_ROOT / "docs/api.md").read_text())
    assert find_missing_entries(importlib.import_module("otflow_ext"), [names]) == []


def test_a_mention_is_not_an_entry():
    page = "## `OTFlow(fit)`\n\nSee `mmd`.\n\n| `flow.sample(shape)` | like `rsample` |\n"
    missing = find_missing_entries(importlib.import_module("otflow_ext"), [find_entry_names(page)])
    assert {"fit", "mmd", "OTFlow.rsample"} <= set(missing)
    assert not {"OTFlow", "OTFlow.sample"} & set(missing)
