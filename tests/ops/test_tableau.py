"""The coefficients of error control satisfy the conditions that define them."""

import numpy as np
import pytest

from otflow_ext._ops import tableau

A = np.array([[*row, *[0] * (8 - len(row))] for row in tableau.COUPLING])
C = np.array(tableau.OFFSETS)
# For each order: the elementary weight and the density of each rooted tree.
TREES = {
    1: [(C**0, 1)],
    2: [(C, 2)],
    3: [(C**2, 3), (A @ C, 6)],
    4: [(C**3, 4), (C * (A @ C), 8), (A @ C**2, 12), (A @ A @ C, 24)],
    5: [
        *((C**4, 5), (C**2 * (A @ C), 10), ((A @ C) ** 2, 20)),
        *((C * (A @ C**2), 15), (C * (A @ A @ C), 30), (A @ C**3, 20)),
        *((A @ (C * (A @ C)), 40), (A @ A @ C**2, 60), (A @ A @ A @ C, 120)),
    ],
}


def test_offsets_are_the_row_sums():
    np.testing.assert_allclose(A.sum(1), C, atol=1e-14)


@pytest.mark.parametrize("order", TREES)
def test_weights_have_order_five(order):
    for weight, density in TREES[order]:
        assert weight @ tableau.WEIGHTS == pytest.approx(1 / density, abs=1e-14)


@pytest.mark.parametrize(("rule", "order"), [(0, 3), (1, 3), (2, 4), (3, 4)])
def test_null_rule_vanishes_up_to_its_order(rule, order):
    def compute_residual(tree_order):
        return max(abs(weight @ tableau.NULL_RULES[rule]) for weight, _ in TREES[tree_order])

    assert max(map(compute_residual, range(1, order + 1))) < 1e-14
    assert compute_residual(order + 1) > 1e-4


def test_null_rules_are_orthonormal():
    rules = np.array(tableau.NULL_RULES)
    np.testing.assert_allclose(rules @ rules.T, np.eye(4), atol=1e-14)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_quartic_term_cancels_the_hermite_error(order):
    for weight, density in TREES[order]:
        expected = (order == 4) / density
        assert weight @ tableau.QUARTIC_WEIGHTS == pytest.approx(expected, abs=1e-13)
