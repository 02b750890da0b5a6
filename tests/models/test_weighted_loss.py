"""`loss(..., weights=)`, of plain and fitted flows."""

import math

import numpy as np
import pytest
import torch

import otflow_ext as of
from tables import make_banana_rows, make_customer_frame

COUNTS = torch.tensor([2, 0, 1, 5, 0, 3])


@pytest.fixture(scope="module", params=["fused", "reference", "fitted", "mixed"])
def case(request):
    """A flow, and six rows with their context."""
    torch.manual_seed(0)
    x, context = torch.tensor(make_banana_rows(100)), torch.randn(100, 3, dtype=torch.float64)
    if request.param == "mixed":
        flow = of.fit(make_customer_frame(100), context, iterations=1, hidden=4)
        x = flow.sample((), context)
    elif request.param == "fitted":
        flow = of.fit(x, context, iterations=1, hidden=4)
    else:
        flow = of.OTFlow(2, hidden=4, context=3, backend=request.param)
    with torch.no_grad():
        for parameter in flow.parameters():
            parameter.normal_(std=0.1)
    return flow.double(), x[:6], context[:6]


def compute_loss_and_gradients(flow, x, context, **keywords):
    loss = flow.loss(x, context, 2, trace="gauss", **keywords)
    return loss, torch.autograd.grad(loss, [*flow.parameters()], materialize_grads=True)


@pytest.mark.parametrize("scale", [1, 1e-300, 3e307])
def test_weights_equal_repeated_rows_at_any_scale(case, scale):
    flow, *rows = case
    expected = compute_loss_and_gradients(flow, *(t.repeat_interleave(COUNTS, 0) for t in rows))
    actual = compute_loss_and_gradients(flow, *rows, weights=COUNTS.numpy() * scale)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def test_zero_weight_rows_may_be_non_finite(case):
    flow, *rows = case
    expected = compute_loss_and_gradients(flow, *rows, weights=COUNTS)
    x, context = (tensor.clone() for tensor in rows)
    x[1], context[4] = math.inf, math.nan
    actual = compute_loss_and_gradients(flow, x, context, weights=COUNTS)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_weights_have_the_broadcast_batch_shape(case):
    flow, x, context = case
    actual = flow.loss(x.view(2, 3, -1), context[:3], trace="gauss", weights=COUNTS.view(2, 3))
    expected = flow.loss(x, context[:3].repeat(2, 1), trace="gauss", weights=COUNTS.tolist())
    torch.testing.assert_close(actual, expected)


def test_loss_is_differentiable_in_the_weights(case):
    flow, *rows = case
    weights = (COUNTS.double() + 0.5).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda w: flow.loss(*rows, 2, trace="gauss", weights=w), weights, fast_mode=True
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -2, 1], "must be non-negative; got -2 at index 1"),
        ([1, 1, math.nan], "must be finite; got nan at index 2"),
        ([math.inf, 1, 1], "must be finite; got inf at index 0"),
        ([0, 0, 0], "must have a positive value; all 3 are zero"),
        ([1, 1], r"must have shape \(3,\), with one value for each row; got \(2,\)"),
        (np.ones((3, 1)), r"must have shape \(3,\)"),
        (["a", "b", "c"], "must hold real numbers"),
    ],
)
def test_invalid_weights_are_an_error_in_loss_and_fit(weights, message):
    for function in (of.OTFlow(2, hidden=4).loss, of.fit):
        with pytest.raises((ValueError, TypeError), match=f"^weights {message}"):
            function(torch.zeros(3, 2), weights=weights)


def test_traced_loss_is_nan_for_a_negative_weight():
    flow, x = of.OTFlow(2, hidden=4), torch.randn(6, 2)

    def compute_loss(weights):
        return flow.loss(x, steps=2, trace="gauss", weights=weights)

    compiled = torch.compile(compute_loss, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(COUNTS), compute_loss(COUNTS))
    assert compiled(COUNTS - 1).isnan()
