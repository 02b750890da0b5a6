"""The whitening of a Gaussian's marginals, against the covariance's submatrices."""

import pytest
import torch

from otflow_ext._tabular.transforms.masked_whitening import MaskedSpan
from support import make_random_tensor


def make_span(width, row_count=12):
    """The first row is free and the second is masked in every coordinate. Some are isolated."""
    matrix = torch.eye(width, dtype=torch.float64) + make_random_tensor(width, width) / width
    scale, u = make_random_tensor(2, row_count, width).unbind()
    is_masked = make_random_tensor(row_count, width) > 0
    is_masked[0], is_masked[1] = False, True
    scale = (scale / 3).exp()
    is_isolated = torch.arange(width) % 4 == 1
    matrix = torch.where(is_isolated | is_isolated[:, None], matrix.diagonal().diag(), matrix)
    span = MaskedSpan.create(matrix, scale, is_masked, [*range(width)], is_isolated)
    return span, matrix * scale[:, None], u, is_masked


@pytest.mark.parametrize("width", [1, 5, 180])
def test_result_has_the_density_of_the_marginal(width):
    span, matrices, u, is_masked = make_span(width)
    y = span.reflect(span.project((u[:, None] @ matrices)[:, 0]))
    logdets = torch.stack([matrix.slogdet()[1] for matrix in matrices]) - span.compute_logdet()
    assert y[is_masked].abs().max() < 1e-10
    for row, matrix in enumerate(matrices):
        is_free = ~is_masked[row]
        covariance, free = (matrix @ matrix.T).inverse()[is_free][:, is_free], u[row, is_free]
        expected = free @ covariance.inverse() @ free, -covariance.logdet() / 2
        torch.testing.assert_close((y[row].square().sum(), logdets[row]), expected)


def test_unreflect_inverts_reflect():
    span, _, u, _ = make_span(5)
    torch.testing.assert_close(span.unreflect(span.reflect(span.project(u))), span.project(u))


def test_zero_noise_gives_the_conditional_mean():
    span, matrices, u, is_masked = make_span(5)
    completed = u + span.draw_offsets((u[:, None] @ matrices)[:, 0], torch.zeros_like(u))
    gradients = (completed[:, None] @ matrices @ matrices.mT)[:, 0]
    assert torch.equal(completed[~is_masked], u[~is_masked])
    assert gradients[is_masked].abs().max() < 1e-10
