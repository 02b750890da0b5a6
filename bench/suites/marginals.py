"""The error of `log_prob` on rows with missing values, against the true marginal density."""

from collections.abc import Iterator

import numpy as np
import torch

import otflow_ext as of
from bench.harness.datasets import remove_cells
from bench.harness.known_marginals import DENSITIES
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table

FIT_SECONDS, MISSING_RATE = 20.0, 0.2
TRAINING_ROW_COUNT, TEST_ROW_COUNT = 20_000, 2000


def summarize_errors(errors: np.ndarray) -> dict[str, float]:
    """Summarizes true minus modeled log-densities, whose mean estimates the KL divergence."""
    return {
        "mean": errors.mean(),
        "mean_absolute": np.abs(errors).mean(),
        "percentile_99": np.percentile(np.abs(errors), 99),
    }


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    seconds = options.time_scale * FIT_SECONDS
    for name, density in DENSITIES.items():
        generator = np.random.default_rng(options.seed)
        train = density.sample_rows(generator, TRAINING_ROW_COUNT)
        complete = density.sample_rows(generator, TEST_ROW_COUNT)
        incomplete = remove_cells(complete, MISSING_RATE, options.seed + 1)
        is_missing = np.isnan(incomplete)
        tests = {
            "complete": complete,
            "incomplete": incomplete[is_missing.any(1) & ~is_missing.all(1)],
        }
        expected = {
            key: np.apply_along_axis(density.compute_log_marginal, 1, rows)
            for key, rows in tests.items()
        }
        for missing_rate in (MISSING_RATE, 0.0):
            table = remove_cells(train, missing_rate, options.seed)
            flow = of.fit(table, seconds=seconds, seed=options.seed, progress=False)
            result = {"density": name, "features": train.shape[1], "missing_rate": missing_rate}
            for key, rows in tests.items():
                with torch.no_grad():
                    actual = flow.log_prob(torch.from_numpy(rows)).numpy()
                result[key] = summarize_errors(expected[key] - actual)
            yield result


def _build_row(result: BenchmarkResult) -> Row:
    template = "{mean:+.3f}, {mean_absolute:.3f}, {percentile_99:.2f}"
    return {
        "density": f"{result['density']}, d = {result['features']}",
        "blank cells in training": f"{result['missing_rate']:.0%}",
        "error on complete rows": template.format(**result["complete"]),
        "error on rows with blanks": template.format(**result["incomplete"]),
    }


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    return [Table("marginals", [_build_row(result) for result in results])]
