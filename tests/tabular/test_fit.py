"""`fit` from end to end: the densities it learns, its arguments and distributed training."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import otflow_ext as of
from fit_on_ranks import fit_with_momentum
from otflow_ext._utils.errors import InputError
from support import REPOSITORY_ROOT
from tables import (
    SMALL_FIT_SETTINGS,
    compute_banana_nll,
    compute_mean_nll,
    have_equal_weights,
    make_banana_rows,
)


def compute_gaussian_nll(train, test):
    covariance = torch.from_numpy(np.atleast_2d(np.cov(train.T, bias=True)))
    normal = torch.distributions.MultivariateNormal(torch.from_numpy(train.mean(0)), covariance)
    return float(-normal.log_prob(torch.from_numpy(test)).mean())


def test_learns_a_curved_density():
    flow, test = (
        of.fit(make_banana_rows(3000), iterations=200, **SMALL_FIT_SETTINGS),
        make_banana_rows(3000, seed=1),
    )
    assert compute_mean_nll(flow, test) == pytest.approx(compute_banana_nll(test), abs=0.06)
    assert compute_gaussian_nll(make_banana_rows(3000), test) > compute_banana_nll(test) + 0.8


def test_recovers_a_conditional_density():
    def make_rows(seed):
        generator = np.random.default_rng(seed)
        c = generator.uniform(-2, 2, (4000, 1))
        deviation, z = 0.3 * np.exp(0.4 * c), generator.normal(size=c.shape)
        x, context = 50 + np.sin(2 * c) + deviation * z, 1e6 + 1000 * c
        return x, context, (z**2 / 2 + np.log(deviation * math.sqrt(2 * math.pi))).mean()

    flow = of.fit(*make_rows(0)[:2], iterations=300, **SMALL_FIT_SETTINGS)
    x, context, expected = make_rows(1)
    assert compute_mean_nll(flow, x, context) == pytest.approx(expected, abs=0.05)
    samples = flow.sample((2000,), [1e6 + 1000])
    assert samples.mean() == pytest.approx(50 + math.sin(2), abs=0.08)
    assert samples.std() == pytest.approx(0.3 * math.exp(0.4), rel=0.15)


@pytest.mark.parametrize("column_count", [1, 5, 30])
def test_200_gaussian_rows_score_like_the_gaussian(column_count):
    generator = np.random.default_rng(column_count)
    rows = generator.normal(size=(3200, column_count)) @ generator.normal(
        size=(column_count, column_count)
    )
    flow = of.fit(rows[:200], iterations=100, **SMALL_FIT_SETTINGS)
    assert compute_mean_nll(flow, rows[200:]) <= compute_gaussian_nll(rows[:200], rows[200:]) + 0.03


def test_affine_change_of_units_adds_its_logdet_to_the_nll():
    x, scale = make_banana_rows(500), np.array([100, 1e-7])
    transformed = x * scale + [1.7e9, 0]
    plain, raw = (of.fit(rows, iterations=25, **SMALL_FIT_SETTINGS) for rows in (x, transformed))
    assert compute_mean_nll(raw, transformed) == pytest.approx(
        compute_mean_nll(plain, x) + np.log(scale).sum(), abs=0.02
    )


def test_warns_when_preprocessing_exhausts_seconds(caplog):
    assert of.fit(make_banana_rows(100), seconds=1e-6, **SMALL_FIT_SETTINGS).history.best == 0
    assert "preparing took all of seconds=1e-06" in caplog.text


def test_seed_determines_the_result_and_the_global_generator_is_unchanged():
    before = torch.get_rng_state()
    first = of.fit(make_banana_rows(500), iterations=30, **SMALL_FIT_SETTINGS)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(5)
    with torch.inference_mode():
        again = of.fit(make_banana_rows(500), iterations=30, **SMALL_FIT_SETTINGS)
    assert have_equal_weights(first, again)
    assert not have_equal_weights(
        first, of.fit(make_banana_rows(500), seed=2**64 - 1, iterations=30, **SMALL_FIT_SETTINGS)
    )


@pytest.mark.usefixtures("forbid_kernels")
def test_reference_backend_trains_without_the_kernels():
    flow = of.fit(make_banana_rows(500), iterations=40, backend="reference", **SMALL_FIT_SETTINGS)
    assert flow.backend == "reference"
    assert (
        compute_mean_nll(flow, make_banana_rows(500, seed=1))
        < compute_gaussian_nll(make_banana_rows(500), make_banana_rows(500, seed=1)) - 0.3
    )


def test_progress_bar_reaches_100_percent(capsys):
    of.fit(make_banana_rows(300), iterations=5, progress=True, **SMALL_FIT_SETTINGS)
    output = capsys.readouterr().err
    assert "100%" in output and "iteration 5" in output


def test_two_gloo_ranks_match_one_process(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    script = REPOSITORY_ROOT / "tests/helpers/fit_on_ranks.py"
    subprocess.run([*launch, "--local-addr=127.0.0.1", script, tmp_path], check=True, timeout=300)
    # The threads of a group that outlives Python can abort the process.
    assert [(tmp_path / f"group{rank}").read_text() for rank in range(2)] == ["None", "None"]
    first, second = (of.load(tmp_path / f"rank{rank}") for rank in range(2))
    assert have_equal_weights(first, second)
    for rank in range(2):
        assert have_equal_weights(
            of.load(tmp_path / f"resumed{rank}"), of.load(tmp_path / "checkpoint")
        )
    whole_tables = [of.load(tmp_path / f"whole_table{rank}") for rank in range(2)]
    assert whole_tables[0].history.best and have_equal_weights(*whole_tables)
    queued = [of.load(tmp_path / f"queued{rank}") for rank in range(2)]
    assert queued[0].history.best and have_equal_weights(*queued)
    assert queued[0].history.records[1:] == queued[1].history.records[1:]
    two_ranks, one_rank = of.load(tmp_path / "momentum0"), fit_with_momentum()
    assert first.history.best and one_rank.history.best
    torch.testing.assert_close(two_ranks.state_dict(), one_rank.state_dict(), atol=1e-4, rtol=0)
    actual, expected = (
        [record._replace(seconds=0) for record in flow.history.records]
        for flow in (two_ranks, one_rank)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_learns_a_curved_density_on_cuda():
    on_gpu = of.fit(make_banana_rows(3000), iterations=200, device="cuda", **SMALL_FIT_SETTINGS)
    test = make_banana_rows(3000, seed=1)
    assert on_gpu.sample((2,)).is_cuda
    assert compute_mean_nll(on_gpu, test) == pytest.approx(compute_banana_nll(test), abs=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": np.zeros((3, 4, 5))}, r"shape \(rows, columns\)"),
        ({"data": [["a", "b"]]}, "real numbers"),
        ({"data": make_banana_rows(5)}, "at least 6 rows"),
        ({"data": np.ones((50, 2))}, "every column is constant"),
        ({"data": np.zeros((2, 3000))}, "at most 2048 columns"),
        ({"data": make_banana_rows(50) * 1e200}, "column '0' reaches"),
        ({"context": np.zeros(7)}, "50 rows but context has 7"),
        ({"seconds": 0}, "seconds must be positive"),
        ({"iterations": 2.5}, "iterations must be an integer"),
        ({"validation_rows": 50}, "validation_rows must be between"),
        ({"bounds": {"price": (0, 1)}}, "bounds name column 'price'"),
        ({"bounds": {0: (0, None)}}, "column '0' has .* values outside"),
        ({"bounds": {0: (9, -9)}}, "low < high"),
        ({"bounds": {0: 3}}, "two numbers or None"),
        ({"backend": "fast"}, "backend must be one of"),
        ({"device": "cuda:99"}, "torch finds"),
        ({"device": "cuda:first"}, "integer index"),
        ({"seed": 2**64}, "seed must be between"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        of.fit(**{"data": make_banana_rows(50)} | arguments)


def test_import_does_not_load_slow_libraries():
    slow_libraries = {"pandas", "pyarrow", "sklearn", "matplotlib"}
    check = f"import sys, otflow_ext._cli.app; assert not {slow_libraries} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
