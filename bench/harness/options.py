"""The command line of `python -m bench`."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.baselines.implementations import BASELINES
from bench.harness.datasets import DATASET_FILES
from bench.harness.mixed_tables import MIXED_TABLE_FILES, find_table_file
from bench.harness.shapes import SHAPES
from bench.harness.simulators import TASKS
from bench.suites import CUDA_SUITES, FULL_SUITES, QUICK_SUITES, SUITES

DESCRIPTION = """Each suite runs in its own process and updates SUITE.json after every measurement.
The report is then made from all JSON files in the output directory. See docs/benchmarks.md."""
QUICK_SHAPES = ["toy", "miniboone"]
FULL_SHAPES = ["toy", "gas", "miniboone", "bsds300", "mnist"]
# The suites that train the models of `harness.models`, and the data sets that have their settings.
TRAINING_SUITES = {"time_to_nll", "model_costs", "trace_training"}
TRAINING_DATASETS = {"power", "hepmass", "miniboone"}
# The suites that read the authors' checkpoints. Without --data, three of them use small models.
CACHED_MODEL_SUITES = {"default_calls", "solver_accuracy", "rounding"}
CHECKPOINT_SUITES = {*CACHED_MODEL_SUITES, "error_control"}
NEURAL_SYNTHESIZERS = ("TVAE", "CTGAN")  # classes of the optional package ctgan
SYNTHESIZERS = ("fit", "copula", *NEURAL_SYNTHESIZERS)
TRANSPORT_METHODS = ("fit_transport", "linear", "sinkhorn", "enot")
ESTIMATORS = ("fit", "two_fits", "otflow", "npe", "fmpe")


@dataclass
class Options:
    """The parsed arguments; `_build_parser` describes each."""

    suites: list[str]
    full: bool
    report: bool
    update: list[Path]
    device: str
    output_directory: Path
    data_directory: Path | None
    checkpoint_directory: Path | None
    cache_directory: Path
    baseline_python: Path | None
    datasets: list[str] | None
    shapes: list[str]
    baselines: list[str]
    time_scale: float
    seed: int
    mixed_tables: list[str]
    synthesizers: list[str]
    tasks: list[str]
    estimators: list[str]
    transport_methods: list[str]
    dimensions: list[int]
    method: str
    solve_seconds: float | None

    @property
    def timing_seconds(self) -> float:
        """The minimum time spent on timing one job."""
        return self.time_scale * (0.3 if self.full else 0.1)

    @property
    def training_datasets(self) -> list[str]:
        return self.datasets or ["power", "miniboone"]

    @property
    def fit_quality_datasets(self) -> list[str]:
        return self.datasets or ["magic", "housing", "wine", "power", "hepmass", "bsds"]


def _parse_positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number; got {text}")
    return float(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=DESCRIPTION)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    add("--full", action="store_true", help="use the suites and budgets of docs/benchmarks.md")
    add("--report", action="store_true", help="measure nothing; rebuild the tables and plots")
    add("--update", nargs="+", type=Path, default=[], metavar="PAGE", help="replace its tables")
    add("--device", default="cpu", choices=["cpu", "cuda"])
    for flag, destination, description in (
        ("--output", "output_directory", "for results; by default build/bench/MODE-DEVICE"),
        ("--data", "data_directory", "of the real tables; by default they are synthetic"),
        ("--checkpoints", "checkpoint_directory", "of the OT-Flow authors' .pth files"),
    ):
        add(flag, dest=destination, type=Path, metavar="DIRECTORY", help=description)
    add("--datasets", nargs="+", choices=list(DATASET_FILES), help="for the suites that train")
    add("--shapes", nargs="+", choices=list(SHAPES), help="for implementations and tensor_cores")
    add("--baselines", nargs="*", choices=list(BASELINES), default=list(BASELINES))
    add("--time-scale", type=_parse_positive_number, default=1.0, help="multiplies time budgets")
    add("--seed", type=int, default=0, help="for training, and for the sizes of entry_points")
    add = parser.add_argument_group("default_calls, solver_accuracy and rounding").add_argument
    add(
        "--cache",
        dest="cache_directory",
        type=Path,
        default=Path("build/bench/models"),
        metavar="DIRECTORY",
        help="for trained models and their exact values; by default %(default)s",
    )
    add("--baseline-python", type=Path, metavar="PATH", help="of an installation to compare with")
    add = parser.add_argument_group("synthesis; it keeps other cases' saved results").add_argument
    add("--mixed-tables", nargs="+", choices=MIXED_TABLE_FILES, default=list(MIXED_TABLE_FILES))
    add("--synthesizers", nargs="+", choices=SYNTHESIZERS, default=["fit", "copula", "TVAE"])
    add = parser.add_argument_group("posteriors; it keeps other cases' saved results").add_argument
    add("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    add("--estimators", nargs="+", choices=ESTIMATORS, default=list(ESTIMATORS))
    add = parser.add_argument_group("transport; it keeps other cases' saved results").add_argument
    add(
        "--transport-methods",
        nargs="+",
        choices=TRANSPORT_METHODS,
        default=[*TRANSPORT_METHODS[:3]],
        help="enot needs the package ott-jax[neural]",
    )
    add = parser.add_argument_group("mfg_accuracy").add_argument
    add("--dimensions", nargs="+", type=int, default=[2, 10, 50, 100])
    add("--method", default="stochastic", help="passed to mfg.solve")
    add("--solve-seconds", type=_parse_positive_number, help="the time limit of each solve")
    return parser


def _select_default_suites(options: Options) -> list[str]:
    return [
        suite
        for suite in (FULL_SUITES if options.full else QUICK_SUITES)
        if options.device == "cpu" or suite in CUDA_SUITES
        if suite not in CHECKPOINT_SUITES or options.checkpoint_directory
    ]


def _list_input_files(options: Options) -> list[Path]:
    datasets, paths = [], []
    if options.data_directory and TRAINING_SUITES.intersection(options.suites):
        datasets += options.training_datasets
    if options.data_directory and {"fit_quality", "imputation"}.intersection(options.suites):
        datasets += options.fit_quality_datasets
    if options.data_directory and "synthesis" in options.suites:
        paths += [find_table_file(options.data_directory, name) for name in options.mixed_tables]
    if options.data_directory and "fit_device" in options.suites:
        datasets.append("magic")
    if options.data_directory and CACHED_MODEL_SUITES.intersection(options.suites):
        datasets += DATASET_FILES
    if options.data_directory and "solver_accuracy" in options.suites:
        paths.append(options.checkpoint_directory / "swissroll.pth")
    if options.data_directory and CHECKPOINT_SUITES.intersection(options.suites):
        datasets.append("miniboone")
        paths.append(options.data_directory / "mnist.npz")
        paths += [options.checkpoint_directory / name for name in ("mnist.pth", "miniboone.pth")]
    return [options.data_directory / DATASET_FILES[name] for name in datasets] + paths


def _find_run_error(options: Options) -> str | None:
    """Returns the reason why the suites cannot run with `options`, or None."""
    suites, is_cuda = set(options.suites), options.device == "cuda"
    if is_cuda and (cpu_suites := suites.difference(CUDA_SUITES)):
        return f"the suite {min(cpu_suites)} runs on the CPU only"
    if is_cuda and not torch.cuda.is_available():
        return "--device is cuda, but torch finds no GPU"
    if suites & TRAINING_SUITES and not TRAINING_DATASETS.issuperset(options.training_datasets):
        choices = ", ".join(sorted(TRAINING_DATASETS))
        return f"--datasets must be among {choices} for {min(suites & TRAINING_SUITES)}"
    if not options.data_directory and (data_suites := suites & {"fit_quality", "error_control"}):
        return f"the suite {min(data_suites)} needs --data; see docs/benchmarks.md#data"
    if options.data_directory and not options.checkpoint_directory and suites & CHECKPOINT_SUITES:
        suite = min(suites & CHECKPOINT_SUITES)
        return f"the suite {suite} needs --checkpoints; see docs/benchmarks.md#data"
    if options.baseline_python and not options.baseline_python.is_file():
        return f"--baseline-python: there is no file {options.baseline_python}"
    if missing_paths := {str(path) for path in _list_input_files(options) if not path.is_file()}:
        return f"missing files: {', '.join(sorted(missing_paths))}; see docs/benchmarks.md#data"
    uses_compiler = "implementations" in suites and "compiled" in options.baselines
    if uses_compiler and not is_cuda and " " in torch.__file__:
        return (
            f"torch.compile cannot link against {Path(torch.__file__).parent}, whose path has a "
            "space; install elsewhere, or pass --baselines eager jax"
        )
    return None


def parse_options(arguments: list[str] | None = None) -> Options:
    """Parses `arguments`, fills in the defaults, and exits if the suites could not run."""
    parser = _build_parser()
    options = Options(**vars(parser.parse_args(arguments)))
    if unknown_suites := set(options.suites).difference(SUITES):
        parser.error(f"there is no suite {min(unknown_suites)!r}; choose from {', '.join(SUITES)}")
    selected_suites = options.suites or _select_default_suites(options)
    options.suites = [suite for suite in SUITES if suite in selected_suites]
    options.shapes = options.shapes or (FULL_SHAPES if options.full else QUICK_SHAPES)
    if not options.output_directory:
        mode = "full" if options.full else "quick"
        options.output_directory = Path("build/bench", f"{mode}-{options.device}")
    if missing_pages := [path for path in options.update if not path.is_file()]:
        parser.error(f"--update: there is no file {missing_pages[0]}")
    if not options.report and (message := _find_run_error(options)):
        parser.error(message)
    return options
