"""Detection of constant and linearly dependent columns."""

import numpy as np
import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular.preprocessing.columns import preprocess_table
from otflow_ext._tabular.preprocessing.dependence import find_dependent_columns
from tables import SMALL_FIT_SETTINGS, make_banana_rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dependent_columns_do_not_change_the_density(dtype):
    x = make_banana_rows(400).astype(dtype)
    wide = np.column_stack([x, x[:, 0], np.full(400, 0.1, dtype), 1.8 * x[:, 1] + x[:, 0] + 32])
    narrow_flow, wide_flow = (
        of.fit(rows, iterations=25, **SMALL_FIT_SETTINGS) for rows in (x, wide)
    )
    torch.testing.assert_close(wide_flow.log_prob(wide), narrow_flow.log_prob(x))


def test_one_outlier_does_not_make_columns_appear_dependent():
    x = make_banana_rows(400)
    x[0] = 1e15
    assert preprocess_table(x, None, None).x.shape[1] == 2


def test_formulas_use_earlier_columns_and_the_context():
    context, free = np.random.default_rng(0).normal(size=(2, 100, 1))
    x = np.hstack([free, 2 * free - context + 5, np.full_like(free, 7)])
    formulas = find_dependent_columns(x, context, np.zeros(4, bool), [0, 1, 2], [0])
    assert formulas.selected_indices.tolist() == [0]
    assert formulas.slopes[:, 1:].T.tolist() == [[-1, 2, 0, 0], [0, 0, 0, 0]]
    assert formulas.offsets[1:].tolist() == pytest.approx([5, 7])
