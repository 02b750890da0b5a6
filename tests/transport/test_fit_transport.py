"""The accuracy and the guarantees of `fit_transport`, on pairs with a known map."""

import math
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import otflow_ext as of
from otflow_ext._transport import trainer
from otflow_ext._transport.folds import FoldedCloud
from otflow_ext._transport.point_cloud import PointCloud
from simulated_gpu import SyncDetector, needs_gpu

SMALL = {"hidden": 16, "batch_size": 128}
pytestmark = pytest.mark.filterwarnings("error")


def sample_normal(row_count, column_count=2):
    return torch.randn(row_count, column_count, dtype=torch.float64)


def bend(x):
    """The gradient of a convex function, and so an optimal map."""
    return x / 2 + (3 * x).tanh()


def compute_linear_map(source, target, x):
    def compute_root(matrix):
        values, vectors = torch.linalg.eigh(matrix)
        return vectors * values.sqrt() @ vectors.T

    root = compute_root(source.T.cov(correction=0))
    matrix = (
        root.inverse() @ compute_root(root @ target.T.cov(correction=0) @ root) @ root.inverse()
    )
    return (x - source.mean(0)) @ matrix + target.mean(0)


def compute_errors(actual, expected):
    """The unexplained fraction of each column's variance."""
    return (actual - expected).square().mean(0) / expected.var(0)


def fit_quietly(*sets, **keywords):
    with warnings.catch_warnings(action="ignore", category=of.ConvergenceWarning):
        return of.fit_transport(*sets, **keywords)


def test_map_and_distance_match_the_known_ones():
    source, target, x = sample_normal(10_000), bend(sample_normal(10_000)), sample_normal(100_000)
    transport = of.fit_transport(source, target, iterations=300, **SMALL)
    assert compute_errors(compute_linear_map(source, target, x), bend(x)).min() > 0.07
    assert compute_errors(transport.push_forward(x), bend(x)).max() < 0.007
    exact = float((bend(x) - x).square().sum(1).mean())
    assert abs(transport.squared_distance - exact) < 3 * transport.standard_error < 0.15 * exact
    assert transport.converged
    assert transport.mismatch < transport.reports[0].linear_mismatch / 10


def test_columns_of_very_different_units_are_all_accurate():
    units = torch.tensor([1e4, 10, 0.01], dtype=torch.float64)
    source, target, x = (
        sample_normal(10_000, 3),
        bend(sample_normal(10_000, 3)),
        sample_normal(2000, 3),
    )
    transport = of.fit_transport(
        source * units + 1e6, target * units, iterations=400, batch_size=128
    )
    assert compute_errors(transport.push_forward(x * units + 1e6), bend(x) * units).max() < 0.02


def test_separated_clusters_get_their_mass_and_few_rows_between_them():
    def split(x):
        return x / 4 + torch.where(x > 0.5, 3, -3) * torch.tensor([1, 0])

    transport = fit_quietly(
        sample_normal(10_000), split(sample_normal(10_000)), iterations=400, **SMALL
    )
    first = transport.push_forward(sample_normal(10_000))[:, 0]
    assert (first.abs() < 2).double().mean() < 0.03  # A potential on the source leaves 8%.
    assert abs((first > 0).double().mean() - 0.3085) < 0.03


def test_gaussian_sets_get_the_linear_map():
    source, target, x = (
        sample_normal(200, 5),
        sample_normal(200, 5) @ sample_normal(5, 5) + 1,
        sample_normal(9, 5),
    )
    transport = of.fit_transport(source, target, iterations=60, **SMALL)
    assert transport.reports[0].is_linear
    torch.testing.assert_close(transport.push_forward(x), compute_linear_map(source, target, x))


def test_two_hundred_rows_beat_the_linear_map():
    source, target, x = sample_normal(200), sample_normal(200).exp(), sample_normal(2000)
    transport = fit_quietly(source, target, iterations=100, **SMALL)
    linear_error = compute_errors(compute_linear_map(source, target, x), x.exp()).sum()
    assert compute_errors(transport.push_forward(x), x.exp()).sum() < 0.7 * linear_error


@pytest.mark.parametrize("learning_rate", [30, 1e12])
def test_diverged_training_returns_the_linear_map_with_a_warning(learning_rate):
    source, target, x = (
        sample_normal(10_000),
        sample_normal(10_000).sign() + sample_normal(10_000) / 9,
        sample_normal(9),
    )
    with pytest.warns(of.ConvergenceWarning, match="does not match the target"):
        transport = of.fit_transport(
            source, target, iterations=20, learning_rate=learning_rate, **SMALL
        )
    assert not transport.converged
    torch.testing.assert_close(transport.push_forward(x), compute_linear_map(source, target, x))


def test_weights_define_the_distributions():
    """Weights of exp(x) turn N(0, 1) into N(1, 1); a row of weight 0 is not read."""
    source, target = sample_normal(10_000, 1), sample_normal(10_000, 1)
    weights = target[:, 0].exp()
    target[0], weights[0] = math.nan, 0
    transport = of.fit_transport(source, target, weights=[None, weights], iterations=30, **SMALL)
    assert transport.push_forward([[0.0]]).item() == pytest.approx(1, abs=0.08)
    assert abs(transport.squared_distance - 1) < 3 * transport.standard_error < 0.2


def test_standard_error_matches_the_spread_of_the_distance():
    scores = []
    for _ in range(30):
        transport = fit_quietly(sample_normal(100, 8), 2 * sample_normal(100, 8), seconds=1e-9)
        scores.append((transport.squared_distance - 8) / transport.standard_error)
    assert abs(np.mean(scores)) < 0.6
    assert 0.6 < np.std(scores) < 1.4


def test_copies_of_a_row_are_held_out_together():
    rows = sample_normal(100).repeat(3, 1)
    folded = FoldedCloud(PointCloud(rows, torch.ones(300).double()), 5, torch.ones(2).double())
    originals = (folded.held_out_indices % 100).split(60)
    assert [len(indices.unique()) for indices in originals] == [20] * 5


@pytest.mark.parametrize("is_target_constant", [False, True])
def test_constant_column_does_not_amplify_new_rows(is_target_constant):
    source, target = sample_normal(100, 3), sample_normal(100, 3)
    source[:, 1] = 0.1
    target[:, 1] = 0.1 if is_target_constant else target[:, 1]
    transport = fit_quietly(source, target, iterations=2)
    assert transport.push_forward(sample_normal(50, 3)).abs().max() < 6


def test_more_columns_than_rows_give_a_bounded_map():
    transport = fit_quietly(sample_normal(30, 60), sample_normal(30, 60) + 1, iterations=2)
    x = sample_normal(100, 60)
    assert compute_errors(transport.push_forward(x), x + 1).mean() < 0.25
    assert "correlations are shrunk" in transport.notes[0]


def test_unmatched_columns_are_named_and_bound_the_distance():
    """With many columns, neither the mismatch nor the linear map sees the two modes of each."""
    with pytest.warns(of.ConvergenceWarning, match="column '0', '1'.* differs"):
        transport = of.fit_transport(
            sample_normal(2000, 32), sample_normal(2000, 32).sign(), seconds=1e-9
        )
    assert transport.mismatch < 0.02
    assert transport.squared_distance == pytest.approx(32 * (2 - math.sqrt(8 / math.pi)), rel=0.05)


def test_huge_column_does_not_disturb_the_others():
    units = torch.tensor([1e12, 10, 1, 1], dtype=torch.float64)
    source = sample_normal(200, 4) @ (torch.eye(4).double() + 0.4)
    target = source + 0.01 * sample_normal(200, 4)
    transport = fit_quietly(source * units, target * units, seconds=1e-9)
    assert (transport.push_forward(source * units) / units - source).abs().max() < 0.02


def test_repeated_rows_are_not_memorized():
    sets = [sample_normal(40, 3).repeat(10, 1) for _ in range(2)]
    assert fit_quietly(*sets, iterations=45, **SMALL).reports[0].is_linear


def test_dominant_outlier_is_named():
    source = sample_normal(100)
    source[7, 1] = 9999
    (note, *_) = fit_quietly(source, sample_normal(100), seconds=1e-9).notes
    assert note.startswith("source: the value 9999 has most of the variance of column '1'")


def test_point_masses_are_translated():
    transport = of.fit_transport(np.zeros((30, 2)), np.ones((40, 2)), iterations=2)
    assert transport.squared_distance == pytest.approx(2)
    assert transport.push_forward([0.0, 0.0]).tolist() == pytest.approx([1, 1])


def test_frames_are_matched_by_name_and_text_is_left_out():
    source = pd.DataFrame(sample_normal(100).numpy(), columns=["a", "b"]).assign(label="x")
    target = pd.DataFrame({"b": source.b + 10, "a": source.a})
    transport = of.fit_transport(source, target, iterations=1)
    assert (transport.columns, transport.notes) == (
        ["a", "b"],
        ["source: left out text or date columns: 'label'"],
    )
    assert transport.push_forward({"b": 1, "a": 2}).tolist() == pytest.approx([2, 11])


def test_seed_determines_the_result_and_leaves_the_global_generator_unchanged():
    sets, state = (sample_normal(10_000), sample_normal(10_000).exp()), torch.get_rng_state()
    with torch.inference_mode():
        first, second, other = (
            fit_quietly(*sets, iterations=15, seed=s, **SMALL) for s in (1, 1, 2)
        )
    assert first.reports == second.reports != other.reports
    assert torch.equal(state, torch.get_rng_state())


def test_reference_backend_trains_without_kernels(forbid_kernels):
    sets = sample_normal(10_000), sample_normal(10_000).exp()
    transport = fit_quietly(*sets, iterations=20, backend="reference", **SMALL)
    assert not transport.reports[0].is_linear
    torch.testing.assert_close(
        transport.pull_back(transport.push_forward(sets[0][:9])), sets[0][:9], atol=2e-3, rtol=0
    )


def test_interrupt_returns_every_segment():
    interrupt = mock.patch.object(trainer.Trainer, "run_iteration", side_effect=KeyboardInterrupt)
    with interrupt as run_iteration, pytest.warns(UserWarning, match="interrupted"):
        transport = of.fit_transport(*(sample_normal(100) for _ in range(3)))
    assert (run_iteration.call_count, len(transport.reports)) == (1, 2)


def test_iteration_does_not_synchronize():
    scales = torch.ones(2).double()
    sets = [
        FoldedCloud(PointCloud(sample_normal(100), torch.ones(100).double()), 1, scales)
        for _ in range(2)
    ]
    settings = trainer.TrainingSettings(8, 2, 16, 0.01, "auto")
    instance, operators = trainer.Trainer(sets, scales.float(), torch.eye(2), settings), []
    instance.run_iteration(1.0)  # It initializes the optimizer's bases.
    with SyncDetector(operators.append):
        instance.run_iteration(1.0)
    assert operators == []


@needs_gpu
def test_cuda_fit_matches_the_known_map():
    x = sample_normal(1000)
    transport = of.fit_transport(
        sample_normal(10_000), bend(sample_normal(10_000)), iterations=300, device="cuda"
    )
    assert compute_errors(transport.push_forward(x.cuda()).cpu(), bend(x)).max() < 0.007


ROWS = np.random.default_rng(0).normal(size=(30, 2))
FRAME = pd.DataFrame(ROWS, columns=["a", "b"])


@pytest.mark.parametrize(
    ("sets", "keywords", "message"),
    [
        ((ROWS, ROWS[:, :1]), {}, "target has 1 columns but source has 2"),
        (
            (FRAME, FRAME.rename(columns={"b": "c"})),
            {},
            "only one of source and target .* 'b', 'c'",
        ),
        ((FRAME, FRAME.assign(b="text")), {}, "only one of source and target .* 'b'"),
        ((ROWS[:19], ROWS), {}, "source needs at least 20 rows; got 19"),
        ((ROWS, ROWS[:0]), {}, "target needs at least 20 rows; got 0"),
        (
            (ROWS, FRAME.mask(ROWS[3, 1] == FRAME)),
            {},
            "target has .* in 1 of its 30 rows, in column 'b'",
        ),
        ((ROWS * 1e200, ROWS), {}, "above 1e\\+60"),
        ((np.zeros((30, 2049)),) * 2, {}, "the limit is 2048"),
        ((ROWS, ROWS), {"weights": np.ones(30)}, "for each of the 2 sets; got ndarray"),
        ((ROWS, ROWS), {"weights": [None, -np.ones(30)]}, "weights of target must be non-negative"),
        ((ROWS, ROWS), {"weights": [0.1 ** np.arange(30), None]}, "counted as"),
        ((ROWS, ROWS, ROWS), {"times": [0, 1]}, "each of the 3 sets"),
        ((ROWS, ROWS), {"times": [1, 1]}, "finite and increasing"),
        ((ROWS, ROWS, ROWS[:5]), {"times": [0, 1, 4]}, "the set at time 4 needs"),
        ((ROWS, ROWS), {"seconds": 0}, "seconds must be positive"),
    ],
)
def test_invalid_input_names_the_cause(sets, keywords, message):
    with pytest.raises(of.InputError, match=message):
        of.fit_transport(*sets, **keywords)
