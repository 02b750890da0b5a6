"""Runs every code block of README.md and docs/, and every module's doctests.

The blocks of a page run in order, in one namespace and one temporary directory. Python blocks and
`otflow` commands run with capped training budgets. Commands that install, build or benchmark are
checked against what they invoke. A block or a command that nothing here checks is a failure.
"""

import doctest
import functools
import importlib
import inspect
import pkgutil
import re
import shlex
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
import typer.main
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import otflow_ext as of
from bench.harness.options import parse_options
from documented_inputs import HAS_H5PY, write_inputs
from otflow_ext._cli.app import app
from support import REPOSITORY_ROOT

ROOT = REPOSITORY_ROOT
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULE_NAMES = [module.name for module in pkgutil.walk_packages(of.__path__, "otflow_ext.")]
MAX_ITERATIONS = 5

pytestmark = pytest.mark.filterwarnings(
    "ignore::otflow_ext.ConvergenceWarning", "ignore:the splits of"
)


def find_code_blocks(markdown):
    """Returns (line number, language, source) of each fenced or indented block."""
    return [
        (token.map[0] + 1, token.info.strip(), token.content)
        for token in MarkdownIt().parse(markdown)
        if token.type in ("fence", "code_block")
    ]


def cap_iterations(function):
    @functools.wraps(function)
    def call_capped(*arguments, **keywords):
        inspect.signature(function).bind(*arguments, **keywords)
        iterations = min(keywords.get("iterations") or MAX_ITERATIONS, MAX_ITERATIONS)
        return function(*arguments, **keywords | {"iterations": iterations})

    return call_capped


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def capped_training(monkeypatch):
    """Caps each training function in every module that has imported it."""
    modules = [of, *map(importlib.import_module, MODULE_NAMES)]
    for function in (of.fit, of.fit_log_density, of.fit_transport, of.mfg.solve):
        capped = cap_iterations(function)
        for module in modules:
            if vars(module).get(function.__name__) is function:
                monkeypatch.setattr(module, function.__name__, capped)


def run_otflow(arguments):
    command = typer.main.get_command(app)
    for argument in arguments:
        command = getattr(command, "commands", {}).get(argument, command)
    if not torch.cuda.is_available():
        arguments = ["cpu" if argument == "cuda" else argument for argument in arguments]
    if arguments[:2] == ["experiment", "tables"] and len(arguments) == 3 and not HAS_H5PY:
        arguments = [*arguments, "power", "gas", "hepmass", "miniboone"]
    if any(parameter.name == "iterations" for parameter in command.params):
        arguments = [*arguments, "--iterations", str(MAX_ITERATIONS)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    if "--output" in arguments:
        assert Path(arguments[arguments.index("--output") + 1]).exists()


def check_torchrun(arguments):
    """Parses the launcher's options, and runs an `otflow` command in this process alone."""
    from torch.distributed.run import parse_args

    options = parse_args(arguments)
    if options.no_python:
        run_command([options.training_script, *options.training_script_args])
    else:
        assert options.training_script.endswith(".py")  # the user's own script


def check_make(arguments):
    makefile = (ROOT / "Makefile").read_text()
    targets = re.findall(r"^([\w-]+):(?!=)", makefile, re.MULTILINE)
    for argument in arguments:
        name, is_assignment, value = argument.partition("=")
        if not is_assignment:
            assert name in targets, f"the Makefile has no target {name!r}"
            continue
        assert f"$({name})" in makefile, f"the Makefile does not read {name}"
        if name == "BENCH":
            check_benchmark_arguments(shlex.split(value))
        elif name == "BUILD_FLAGS":
            check_pip(["install", *shlex.split(value)])


def check_benchmark_arguments(arguments):
    with mock.patch.object(Path, "is_file", return_value=True):  # the tables of --data
        parse_options(["cpu" if argument == "cuda" else argument for argument in arguments])


def check_pip(arguments):
    from pip._internal.commands import create_command

    options, requirements = create_command(arguments[0]).parse_args(arguments[1:])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dependency_names = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    for requirement in [*requirements, *options.editables]:
        name, extras = re.match(r"([\w.-]+)(?:\[(.*)\])?", requirement).groups()
        assert name in {".", project["name"], *dependency_names}, f"{name} is not a dependency"
        for extra in extras.split(",") if extras else ():
            assert extra in project["optional-dependencies"], f"there is no extra {extra!r}"
    for setting in options.config_settings or ():
        variable = setting.removeprefix("cmake.define.")
        assert variable in (ROOT / "CMakeLists.txt").read_text(), f"CMake does not read {setting}"


def check_python(arguments):
    match arguments:
        case ["-m", "pip", *pip_arguments]:
            check_pip(pip_arguments)
        case ["-m", "bench", *benchmark_arguments]:
            check_benchmark_arguments(benchmark_arguments)
        case [script]:  # test_examples.py runs these.
            assert (ROOT / script).is_file(), f"there is no script {script}"
            assert script.startswith("examples/"), f"no test runs {script}"
        case _:
            raise AssertionError(f"no test checks the command python {shlex.join(arguments)}")


COMMANDS = {
    "otflow": run_otflow,
    "torchrun": check_torchrun,
    "make": check_make,
    "pip": check_pip,
    "python": check_python,
}


def run_command(words):
    assert words[0] in COMMANDS, f"no test checks the command {shlex.join(words)!r}"
    COMMANDS[words[0]](words[1:])


def run_block(language, source, namespace):
    write_inputs(source)
    if language == "python":
        exec(compile(source, "<code block>", "exec"), namespace)
    elif language == "sh":
        for line in source.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                run_command(words)
    else:
        is_formula = "=" in source and not source.isascii()
        is_diagram = language == "text" and "│" in source
        assert is_diagram or (not language and is_formula), (
            "no test checks this block; mark it python or sh"
        )


@pytest.mark.usefixtures("working_directory", "capped_training")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page.read_text())], ids=lambda p: p.name
)
def test_code_blocks_run(page):
    namespace = {"__name__": "__main__"}
    for line_number, language, source in find_code_blocks(page.read_text()):
        try:
            run_block(language, source, namespace)
        except (Exception, SystemExit) as error:
            raise AssertionError(f"the block at {page.name}:{line_number} failed") from error


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    ("markdown", "message"),
    [
        ("```python\nimport otflow_ext\notflow_ext.absent\n```", "absent"),
        ("```sh\notflow info --absent\n```", "--absent"),
        ("```sh\nmake absent\n```", "no target 'absent'"),
        ("```sh\nmake test ABSENT=1\n```", "does not read ABSENT"),
        ("```sh\npip install '.[absent]'\n```", "no extra 'absent'"),
        ("```sh\npip install . -C cmake.define.ABSENT=ON\n```", "does not read"),
        ("```sh\npython examples/absent.py\n```", "no script examples/absent.py"),
        ("```sh\npython -m bench absent\n```", "2"),
        ("```sh\nmake bench BENCH=--absent\n```", "2"),
        ("```sh\nabsent --help\n```", "no test checks the command"),
        ("```ruby\nputs 1\n```", "no test checks this block"),
        ("- item\n\n      x = otflow_ext.absent()", "no test checks this block"),
    ],
)
def test_invalid_block_fails(markdown, message):
    ((_, language, source),) = find_code_blocks(markdown)
    with pytest.raises((AssertionError, AttributeError, SystemExit), match=message):
        run_block(language, source, {})


@pytest.mark.usefixtures("working_directory")
def test_doctests_pass():
    modules = [of, *map(importlib.import_module, MODULE_NAMES)]
    results = [doctest.testmod(module) for module in modules]
    example_count = sum(
        len(re.findall(r"^\s*>>> ", path.read_text(), re.MULTILINE))
        for path in Path(of.__file__).parent.rglob("*.py")
    )
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) == example_count
