"""The paths, the derivatives and the file of a fitted `Transport`."""

import copy
import math
import pickle
import warnings

import pytest
import torch

import otflow_ext as of
from otflow_ext._serialization.container import read_container, write_container
from otflow_ext._transport.dual_potential import DualPotential
from otflow_ext._transport.parametrization import average_potentials
from otflow_ext._transport.transport_file import FORMAT
from support import make_potential, make_random_tensor

X = make_random_tensor(20, 2)


@pytest.fixture(scope="module")
def transport():
    """Snapshots of N(0, I), exp(N(0, I) / 2) and a translation of it, at the times 1, 2 and 6."""
    first, second, third = (make_random_tensor(10_000, 2, seed=seed) for seed in range(3))
    sets = first, (second / 2).exp(), (third / 2).exp() + 4
    with warnings.catch_warnings(action="error"):
        result = of.fit_transport(*sets, times=[1, 2, 6], iterations=200, hidden=16, batch_size=128)
    assert [report.is_linear for report in result.reports] == [False, True]
    return result


def test_path_visits_every_snapshot(transport):
    torch.testing.assert_close(transport.push_forward(X, 1), X)
    torch.testing.assert_close(transport.push_forward(X, 2), (X / 2).exp(), atol=0.15, rtol=0)
    torch.testing.assert_close(transport.push_forward(X), (X / 2).exp() + 4, atol=0.15, rtol=0)


def test_path_is_straight_between_snapshots(transport):
    middle, end = transport.push_forward(X, 2), transport.push_forward(X)
    torch.testing.assert_close(transport.push_forward(X, 3), middle.lerp(end, 0.25))
    torch.testing.assert_close(transport.push_forward(middle, 3, start=2), middle.lerp(end, 0.25))


@pytest.mark.parametrize("t", [1, 1.5, 2, 5])
def test_pull_back_follows_the_same_paths(transport, t):
    actual = transport.pull_back(transport.push_forward(X), t)
    torch.testing.assert_close(actual, transport.push_forward(X, t), atol=2e-3, rtol=0)


def test_derivative_matches_finite_differences(transport):
    rows, function = X.clone().requires_grad_(), transport.push_forward
    direction, cotangent = (make_random_tensor(20, 2, seed=seed) for seed in (5, 6))
    (gradient,) = torch.autograd.grad(function(rows), rows, cotangent)
    difference = (function(X + 0.02 * direction) - function(X - 0.02 * direction)) / 0.04
    torch.testing.assert_close(
        (gradient * direction).sum(1), (difference * cotangent).sum(1), atol=0.02, rtol=0.02
    )


def test_round_trip_has_the_derivative_of_the_identity(transport):
    rows, cotangent = X.clone().requires_grad_(), make_random_tensor(20, 2, seed=5)
    (gradient,) = torch.autograd.grad(
        transport.pull_back(transport.push_forward(rows)), rows, cotangent
    )
    torch.testing.assert_close(gradient, cotangent, atol=0.005, rtol=0)


def test_shape_and_dtype_follow_the_input(transport):
    result = transport.push_forward(X.float().reshape(4, 5, 2))
    torch.testing.assert_close(result, transport.push_forward(X).float().reshape(4, 5, 2))
    assert transport.pull_back(X[:0].numpy()).shape == (0, 2)


@pytest.mark.parametrize("method", ["push_forward", "pull_back"])
def test_non_finite_row_is_nan(transport, method):
    rows = torch.tensor([[math.inf, 5], [5, 5]], requires_grad=True)
    result = getattr(transport, method)(rows)
    assert result.isnan().tolist() == [[True, True], [False, False]]
    result[1].sum().backward()
    assert rows.grad.isfinite().all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"t": 0.5}, "t must be between 1 and 6; got 0.5"),
        ({"t": 1.5, "start": 2}, "t must be between 2 and 6"),
        ({"start": 3}, r"start must be one of the times \(1.0, 2.0, 6.0\)"),
        ({"t": "1"}, "t must be a Python number"),
    ],
)
def test_invalid_time_is_an_error(transport, keywords, message):
    with pytest.raises(of.InputError, match=message):
        transport.push_forward(X, **keywords)


def test_copies_give_the_same_results(transport, tmp_path):
    transport.save(tmp_path / "map")
    for duplicate in (
        of.load(tmp_path / "map"),
        copy.deepcopy(transport),
        pickle.loads(pickle.dumps(transport)),
    ):
        assert repr(duplicate) == repr(transport)
        assert (duplicate.reports, duplicate.columns) == (transport.reports, transport.columns)
        assert torch.equal(duplicate.push_forward(X), transport.push_forward(X))
        assert torch.equal(duplicate.pull_back(X + 5), transport.pull_back(X + 5))


@pytest.mark.parametrize(
    ("new_metadata", "new_tensors", "message"),
    [
        ({"times": [0, 1]}, {}, "times must be increasing"),
        (
            {},
            {"1.target.mean": torch.zeros(3)},
            r"1.target.mean must be torch.float64 of shape \(2,\)",
        ),
        ({}, {"0.A": torch.zeros(2, 2)}, "0.A must be"),
    ],
)
def test_inconsistent_file_is_an_error(transport, tmp_path, new_metadata, new_tensors, message):
    transport.save(path := tmp_path / "map")
    _, metadata, tensors = read_container(path, FORMAT, "a map")
    write_container(path, FORMAT, metadata | new_metadata, tensors | new_tensors)
    with pytest.raises(of.InputError, match=message):
        of.load(path)


def test_average_of_potentials_has_their_mean_value():
    networks = [make_potential(2, 5, 3, quadratic="full").get_weights() for _ in range(2)]
    networks[1] = [weight * 0.7 for weight in networks[1]]
    first, second, mean = (
        DualPotential(weights, torch.ones(2), "auto").evaluate(X)[0]
        for weights in (*networks, average_potentials(networks))
    )
    torch.testing.assert_close(mean, (first + second) / 2)
