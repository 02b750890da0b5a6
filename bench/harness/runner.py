"""Runs the selected suites, each in its own process, and then writes the report."""

import contextlib
import datetime
import importlib.metadata
import json
import logging
import multiprocessing
import os
import platform
import sys
import time
import warnings

import torch

from bench.harness.options import Options, parse_options
from bench.harness.report import get_result_path, load_runs, update_page, write_report
from bench.suites import import_suite

REPORTED_PACKAGES = (
    "otflow-ext",
    "torch",
    "sbi",
    "torchdiffeq",
    "zuko",
    "jax",
    "onnxruntime",
    "scikit-learn",
    "ctgan",
)


def describe_machine(device: str) -> dict[str, str | None]:
    versions = [f"Python {platform.python_version()}"]
    for package in REPORTED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        processor = torch.cpu.get_capabilities()["cpu_name"]
        instruction_set = torch.backends.cpu.get_cpu_capability()
        hardware = f"{processor}, {instruction_set}, threads: {torch.get_num_threads()}"
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": hardware,
        "versions": ", ".join(versions),
        "platform": platform.platform(),
        "ld_preload": os.environ.get("LD_PRELOAD"),
    }


def run_suite(name: str, options: Options) -> None:
    """Runs the suite `name` in this process, and rewrites its JSON file after every result."""
    start, path = time.perf_counter(), get_result_path(options.output_directory, name)
    options.output_directory.mkdir(parents=True, exist_ok=True)
    run = {"machine": describe_machine(options.device), "options": vars(options), "results": []}

    def save_run(is_finished: bool) -> None:
        progress = {"is_finished": is_finished, "seconds": time.perf_counter() - start}
        temporary_path = path.with_suffix(".partial")
        temporary_path.write_text(json.dumps(progress | run, indent=1, default=str))
        temporary_path.replace(path)

    torch.manual_seed(options.seed)
    for result in import_suite(name).run_benchmark(options):
        run["results"].append(result)
        save_run(is_finished=False)
        print(".", end="", file=sys.stderr, flush=True)
    save_run(is_finished=True)


def _run_child_process(name: str, options: Options) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX shares the GPU with torch.
    logging.disable(logging.WARNING)  # `fit` and the ONNX exporter log warnings on normal input.
    warnings.simplefilter("ignore", FutureWarning)
    run_suite(name, options)


def main(arguments: list[str] | None = None) -> None:
    options, failed_suites = parse_options(arguments), []
    for name in [] if options.report else options.suites:
        print(f"{name} ", end="", file=sys.stderr, flush=True)
        start = time.perf_counter()
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_run_child_process, args=(name, options))
        process.start()
        process.join()
        print(f" {time.perf_counter() - start:.0f} s", file=sys.stderr)
        if process.exitcode:
            failed_suites.append(name)
    if not load_runs(options.output_directory):
        sys.exit(f"There are no results in {options.output_directory}.")
    tables = write_report(options.output_directory)
    print((options.output_directory / "report.md").read_text(encoding="utf-8"))
    print(f"The results, report.md and the plots are in {options.output_directory}.")
    if failed_suites:
        sys.exit(f"These suites failed: {', '.join(failed_suites)}")
    for path in options.update:
        print(f"Tables replaced in {path}: {', '.join(update_page(path, tables)) or 'none'}")
