"""`fit(..., weights=)`."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular import parameter_groups
from otflow_ext._tabular.batches import BatchSampler
from otflow_ext._tabular.device_batches import DeviceBatchSampler
from otflow_ext._tabular.preprocessing import row_selection
from otflow_ext._tabular.preprocessing.columns import preprocess_table
from simulated_gpu import SyncDetector
from tables import (
    SMALL_FIT_SETTINGS,
    compute_banana_nll,
    compute_mean_nll,
    have_equal_weights,
    make_banana_rows,
    make_customer_frame,
)

QUICK_FIT = {"iterations": 26, "hidden": 4}
ROWS = make_banana_rows(300)
WEIGHTS = np.random.default_rng(1).lognormal(size=300)


def make_sampler(weights):
    """The context of each row is its index."""
    table = preprocess_table(ROWS, np.arange(300), None, weights=weights)
    return BatchSampler(table, seed=0, batch_size=50, validation_row_count=100)


def count_rows(*datasets):
    return np.bincount(torch.cat([d.context for d in datasets]).flatten().long(), minlength=300)


def test_heavy_tailed_importance_weights_recover_the_target():
    x = np.random.default_rng(0).normal(size=(20_000, 2)) * (3, 8)
    log_ratios = (x / (3, 8)) ** 2 @ (1, 1) - x[:, 0] ** 2 - 4 * (x[:, 1] - x[:, 0] ** 2) ** 2
    flow = of.fit(x, weights=np.exp(log_ratios / 2), iterations=150, **SMALL_FIT_SETTINGS)
    test_rows = make_banana_rows(2000)
    assert compute_mean_nll(flow, test_rows) < compute_banana_nll(test_rows) + 0.15
    assert flow.history.validation_nll == pytest.approx(compute_banana_nll(test_rows), abs=0.2)
    assert "an effective sample size of 785" in flow.notes[0]


def test_counts_give_the_fields_and_frequencies_of_repeated_rows():
    frame = make_customer_frame(600)
    counts = np.where(frame.plan == "free", 1, 5)
    weighted = of.fit(frame, weights=counts, iterations=1, hidden=4)
    repeated = of.fit(frame.loc[frame.index.repeat(counts)], iterations=1, hidden=4)
    assert weighted.description.fields == repeated.description.fields
    frequencies = [flow.discrete.network.one_hot.frequencies for flow in (weighted, repeated)]
    torch.testing.assert_close(*frequencies, atol=0.03, rtol=0)


def test_histogram_gives_the_fit_of_its_observations():
    column = np.random.default_rng(0).normal(size=2000).clip(0).round(2)
    values, counts = np.unique(column, return_counts=True)
    actual = of.fit(values, weights=counts, **QUICK_FIT)
    assert have_equal_weights(actual, of.fit(np.sort(column), **QUICK_FIT))
    assert actual.description.fields[0].values == [0]


def test_contingency_table_gives_the_fit_of_its_observations():
    frame = pd.DataFrame({"a": [*"xxyyy"], "b": [*"uvuvw"]})
    counts = np.array([200, 10, 20, 170, 0])
    actual = of.fit(frame, weights=counts, **QUICK_FIT)
    assert have_equal_weights(actual, of.fit(frame.loc[frame.index.repeat(counts)], **QUICK_FIT))
    assert actual.history.best


@pytest.mark.parametrize("counts", [[100, 100, 100], [10**7, 5 * 10**5, 3 * 10**7], [100, 50, 20]])
def test_short_frequency_table_has_its_frequencies(counts, monkeypatch):
    monkeypatch.setattr(row_selection, "_MAX_EXPANDED_ROW_COUNT", 1000)
    frame = pd.DataFrame({"a": [*"xyz"], "b": [*"ppq"]})
    table = preprocess_table(frame, None, None, numeric_only=False, weights=counts)
    frequencies = np.bincount(table.context[:, 0].astype(int)) / len(table.x)
    np.testing.assert_allclose(np.sort(frequencies), np.sort(counts) / sum(counts), atol=0.002)
    assert "frequencies of 3 rows" in table.notes[0]


def test_huge_frequencies_are_scaled_down_and_keep_every_cell(monkeypatch):
    monkeypatch.setattr(row_selection, "_MAX_EXPANDED_ROW_COUNT", 1000)
    table = preprocess_table(np.arange(3), None, None, weights=[6e6, 1, 2e6])
    assert np.bincount(table.x[:, 0].astype(int)).tolist() == [750, 1, 250]


@pytest.mark.parametrize(("zero_weight", "expected"), [(1.5, [0]), (1e-3, [])])
def test_point_mass_needs_weight_and_several_rows(zero_weight, expected):
    weights = np.where(ROWS[:, 0] < 0, zero_weight, 1)
    weights[ROWS[:, 0].argmax()] = 20
    frame = pd.DataFrame({"a": ROWS[:, 0].clip(0), "b": ROWS[:, 1] > 1})
    table = preprocess_table(frame, None, None, numeric_only=False, weights=weights)
    assert table.description.fields[0].values == expected


@pytest.mark.parametrize("blank_fraction", [0, 0.03])
def test_shrinkage_uses_the_effective_sample_size(blank_fraction):
    generator = np.random.default_rng(0)
    x, test_rows = np.split(generator.normal(size=(1300, 30)), [300])
    x[generator.random(x.shape) < blank_fraction] = np.nan
    flow = of.fit(x, weights=WEIGHTS**1.2, iterations=1, hidden=4)
    true_nll = (test_rows**2 + np.log(2 * np.pi)).sum(1).mean() / 2
    assert compute_mean_nll(flow, test_rows) < true_nll + 0.6


def test_scale_of_importance_weights_has_no_effect():
    flows = [of.fit(ROWS, weights=WEIGHTS * scale, **QUICK_FIT) for scale in (1, 1e-250, 1e250)]
    assert flows[0].history.best and all(have_equal_weights(flows[0], flow) for flow in flows)


def test_equal_weights_give_the_unweighted_fit():
    flow = of.fit(ROWS, weights=np.full(300, 7), **QUICK_FIT)
    assert have_equal_weights(flow, of.fit(ROWS, **QUICK_FIT))


def test_zero_weight_rows_and_dropped_rows_have_no_influence():
    frame, context, weights = make_customer_frame(300), ROWS.copy(), WEIGHTS.copy()
    expected = of.fit(frame[20:], context[20:], weights=weights[20:], **QUICK_FIT)
    frame.loc[:9, ["plan", "spend"]], weights[:10] = ("other", -1e200), 0
    context[10:20], weights[10:20] = np.inf, 1e6
    actual = of.fit(frame, context, weights=pd.Series(weights), **QUICK_FIT)
    assert have_equal_weights(actual, expected) and actual.categories == expected.categories


def test_too_few_effective_rows_are_an_error():
    with pytest.raises(ValueError, match=r"effective sample size of 1, .* at least 6"):
        of.fit(ROWS, weights=WEIGHTS**50)


@pytest.mark.parametrize("is_on_device", [False, True])
def test_epoch_draws_the_training_rows_in_proportion(is_on_device):
    source = sampler = make_sampler(WEIGHTS)
    if is_on_device:
        source = DeviceBatchSampler(sampler, torch.device("cpu"))
    epochs = [count_rows(*map(source.get_batch, range(i, i + 4))) for i in (0, 4)]
    weights = np.where(np.isin(range(300), sampler.validation_indices), 0, WEIGHTS)
    assert np.abs(epochs - 200 * weights / weights.sum()).max() < 1
    assert (epochs[0] != epochs[1]).any()


def test_weighted_epoch_does_not_read_the_device():
    source = DeviceBatchSampler(make_sampler(WEIGHTS), torch.device("cpu"))
    with SyncDetector():
        assert len(source.get_batch(4).x) == 50


def test_validation_draws_its_own_rows_in_proportion_and_omits_dominant_rows():
    weights = np.where(np.arange(300) % 30, WEIGHTS, 100)
    sampler = make_sampler(weights)
    assert (sampler.validation_indices % 30).all()
    weights[sampler.training_indices] = 0
    assert np.abs(count_rows(sampler.validation_set) - 300 * weights / weights.sum()).max() < 1
    expected_count = weights.sum() ** 2 / (weights**2).sum()
    assert sampler.effective_validation_count == pytest.approx(expected_count, rel=0.1)


def test_checkpoint_resumes_only_with_the_same_weights(tmp_path):
    settings = {"hidden": 4, "checkpoint": tmp_path / "model"}
    of.fit(ROWS, weights=WEIGHTS, iterations=2, **settings)
    flow = of.fit(ROWS, weights=WEIGHTS, iterations=4, **settings)
    assert [record.iteration for record in flow.history.records] == [0, 2, 4]
    assert of.load(tmp_path / "model").split_rows(300) is None
    with pytest.raises(ValueError, match="other data or settings"):
        of.fit(ROWS, weights=WEIGHTS[::-1], iterations=6, **settings)


def test_weight_decay_uses_the_effective_sample_size(monkeypatch):
    monkeypatch.setattr(
        parameter_groups, "Soap", optimizer := mock.Mock(wraps=parameter_groups.Soap)
    )
    for weights in (None, np.resize([1.5, 1e-9], 300)):
        of.fit(ROWS, weights=weights, iterations=1, hidden=4, batch_size=16, validation_rows=20)
    unweighted, weighted = (call.args[1] for call in optimizer.call_args_list)
    assert weighted == pytest.approx(2 * unweighted, rel=0.05)
