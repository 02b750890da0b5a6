"""Scores and imputations of rows with blanks, against the model's own complete density."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch

import otflow_ext as of
from tables import SMALL_FIT_SETTINGS, make_banana_rows, make_customer_frame

FRAME = make_customer_frame().assign(age=lambda frame: frame["age"].fillna(frame["age"].bfill()))
FRAME = FRAME.dropna(subset="age").drop(columns="seats")
GRID = torch.arange(-8, 16, 0.02, dtype=torch.float64)


@pytest.fixture(scope="module")
def clean_flow():
    return of.fit(make_banana_rows(2000), iterations=150, **SMALL_FIT_SETTINGS)


@pytest.fixture(scope="module")
def mixed_flow():
    return of.fit(FRAME, iterations=100, **SMALL_FIT_SETTINGS)


@torch.no_grad()
def score_grid(flow, x):
    """Returns the log-density of each row of `x`, with each value of `GRID` in its blank."""
    return flow.log_prob(torch.where(x.isnan(), GRID[:, None, None], x), steps=4)


def test_blank_in_a_clean_column_is_integrated_out(clean_flow):
    x = torch.tensor([[-1.5, math.nan], [0.3, math.nan], [math.nan, 0.2], [math.nan, 2.5]]).double()
    expected = score_grid(clean_flow, x).logsumexp(0) + math.log(0.02)
    torch.testing.assert_close(clean_flow.log_prob(x), expected, atol=0.05, rtol=0)
    assert clean_flow.log_prob([math.nan, math.nan]).item() == pytest.approx(0, abs=0.15)


def test_score_with_a_blank_is_deterministic_and_differentiable(clean_flow):
    x = torch.tensor([[0.5, math.nan], [0.5, 1]], dtype=torch.float64, requires_grad=True)
    scores = clean_flow.log_prob(x)
    (gradient,) = torch.autograd.grad(scores[0], x)
    neighbors = torch.tensor([[0.501, math.nan], [0.499, math.nan]], dtype=torch.float64)
    higher, lower = score_grid(clean_flow, neighbors).logsumexp(0).tolist()
    assert gradient[0].tolist() == pytest.approx([(higher - lower) / 0.002, 0], abs=0.1)
    assert torch.equal(scores, clean_flow.log_prob(x))


def test_infinite_value_still_scores_nan(clean_flow):
    assert clean_flow.log_prob([[math.inf, math.nan], [math.inf, 0]]).isnan().all()


def test_blank_category_is_summed_out(mixed_flow):
    rows = FRAME[:20]
    scores = torch.stack([mixed_flow.log_prob(rows.assign(plan=p)) for p in {*FRAME["plan"]}])
    actual = mixed_flow.log_prob(rows.assign(plan=None))
    torch.testing.assert_close(actual, scores.logsumexp(0), atol=1e-3, rtol=0)


def test_blank_category_with_many_levels_is_summed_exactly():
    codes = np.arange(2000) % 150
    x = np.c_[codes, codes + np.random.default_rng(0).normal(0, 0.05, 2000)]
    flow = of.fit(x, iterations=1, hidden=4, column_types={0: "category"})
    scores = flow.log_prob(np.c_[np.arange(150), np.full(150, 77.1)])
    assert flow.log_prob([math.nan, 77.1]).item() == pytest.approx(scores.logsumexp(0).item(), 1e-4)


def test_blank_in_a_one_hot_group_sums_the_possible_levels(mixed_flow):
    rows = FRAME[FRAME["east"] == 1][:10]
    scores = torch.stack(
        [mixed_flow.log_prob(rows), mixed_flow.log_prob(rows.assign(east=0, north=1))]
    )
    actual = mixed_flow.log_prob(rows.assign(east=math.nan, north=math.nan))
    torch.testing.assert_close(actual, scores.logsumexp(0), atol=0.05, rtol=0)
    torch.testing.assert_close(mixed_flow.log_prob(rows.assign(west=math.nan)), scores[0])


def test_unseen_category_is_reported_and_scored_as_a_blank_with_a_penalty(mixed_flow, caplog):
    rows = FRAME[:5]
    for name, value, distance in (("plan", "gold", 0), ("is_active", 7, 6)):
        expected = mixed_flow.log_prob(rows.assign(**{name: None})) - math.log(len(FRAME) + 1)
        expected = expected - distance * math.log(2)
        torch.testing.assert_close(mixed_flow.log_prob(rows.assign(**{name: value})), expected)
    assert caplog.messages[-2:] == [
        "column 'plan' has categories unseen in training: 'gold'",
        "column 'is_active' has categories unseen in training: 7.0",
    ]


def test_formula_determines_its_only_blank():
    x = make_banana_rows(300)
    x = np.c_[x, x.sum(1)]
    flow, incomplete = of.fit(x, iterations=1, hidden=4), np.where(np.eye(3), np.nan, x[:3])
    torch.testing.assert_close(flow.log_prob(incomplete), flow.log_prob(x[:3]), atol=1e-4, rtol=0)
    np.testing.assert_allclose(flow.impute(incomplete), x[:3])


@pytest.mark.parametrize("has_masses", [False, True])
def test_given_result_of_a_formula_constrains_two_blanks(has_masses):
    terms = np.random.default_rng(0).normal(size=(2000, 2))
    terms = terms.clip(0) if has_masses else terms
    flow = of.fit(np.c_[terms, terms.sum(1)], iterations=1, hidden=4)
    incomplete = np.c_[np.full((3, 2), np.nan), [0.5, 1.5, 3]]
    for method in ("draw", "mean"):
        assert flow.impute(incomplete, method=method) @ [1, 1, -1] == pytest.approx(0, abs=1e-9)
    if not has_masses:
        totals = torch.distributions.Normal(terms.sum(1).mean(), terms.sum(1).std())
        expected = totals.log_prob(torch.tensor(incomplete[:, 2]))
        torch.testing.assert_close(flow.log_prob(incomplete), expected, atol=0.1, rtol=0)


def test_draws_and_means_follow_the_conditional_density(clean_flow):
    x = torch.tensor([[1.2, math.nan], [math.nan, 2.5]], dtype=torch.float64)
    weights = score_grid(clean_flow, x).softmax(0)
    means, squares = GRID @ weights, GRID.square() @ weights
    draws = clean_flow.impute(x.expand(300, 2, 2), generator=torch.Generator().manual_seed(0))
    draws = draws[:, x.isnan()]
    torch.testing.assert_close(draws.square().mean(0), squares, atol=0, rtol=0.1)
    actual = clean_flow.impute(x, method="mean")[x.isnan()]
    torch.testing.assert_close(actual, means, atol=0.15, rtol=0)


@pytest.mark.parametrize("method", ["draw", "mean"])
def test_imputed_frame_keeps_every_other_cell_and_dtype(mixed_flow, method):
    frame = FRAME[:40].astype({"plan": "category", "is_active": "boolean", "age": "float32"})
    frame = frame.assign(note=[None, "text"] * 20).set_axis([7] * 40).iloc[:, ::-1]
    is_blank = np.random.default_rng(0).random(frame.shape) < 0.3
    incomplete = frame.mask(is_blank)
    original, filled = copy.deepcopy(incomplete), mixed_flow.impute(incomplete, method=method)
    pd.testing.assert_frame_equal(incomplete, original)
    pd.testing.assert_frame_equal(filled.mask(incomplete.isna()), incomplete)
    assert filled.drop(columns="note").notna().all(axis=None)
    assert (filled[["east", "north", "west"]].sum(axis=1) == 1).all() and filled["spend"].min() >= 0


def test_most_probable_category_fills_an_empty_column(mixed_flow):
    filled = mixed_flow.impute(FRAME[:200].assign(plan=math.nan), method="mean")
    assert (filled["plan"] == FRAME["plan"][:200]).mean() > 0.65
    assert mixed_flow.impute(FRAME.assign(plan=None).iloc[0])["plan"] in {*FRAME["plan"]}
    assert mixed_flow.impute({**FRAME.iloc[0], "age": None})["age"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "median"}, "method must be one of"),
        ({"candidates": 0}, "candidates"),
        ({"data": [[math.inf, math.nan]]}, "infinite value"),
    ],
)
def test_invalid_imputation_is_rejected(clean_flow, arguments, message):
    with pytest.raises(ValueError, match=message):
        clean_flow.impute(**{"data": [[0, math.nan]]} | arguments)
