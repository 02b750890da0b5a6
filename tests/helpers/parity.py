"""Compares the kernels with the float64 reference, in values and in gradients."""

import contextlib
import copy
from unittest import mock

import torch

import otflow_ext as of
from otflow_ext._models import integrate
from otflow_ext._ops.extension import kernels
from support import (
    assert_all_close,
    compute_relative_error,
    compute_values_and_gradients,
    make_random_tensor,
    make_rows,
)

TRACES = ["gauss", "random", "rk4", None]


@contextlib.contextmanager
def record_result_fields(*kernel_names):
    """Yields a set, which receives the name of each result that the named kernels return."""
    fields = set()

    def wrap(kernel):
        def call(*arguments):
            result = kernel(*arguments)
            fields.update(result)
            return result

        return call

    wrappers = {name: wrap(getattr(kernels, name)) for name in kernel_names}
    with mock.patch.multiple(kernels, **wrappers):
        yield fields


def _sample_fixed_fractions(row_count, nodes, like):
    jitter = torch.rand(row_count, nodes, generator=torch.Generator().manual_seed(0))
    return ((jitter + torch.arange(nodes)) / nodes).to(like)


def compute_integral(potential, row_count, backend, steps=2, **keywords):
    def function(x, context):
        return of.integrate(potential, x, steps, context=context, backend=backend, **keywords)

    with mock.patch.object(integrate, "sample_stratified_fractions", _sample_fixed_fractions):
        return compute_values_and_gradients(function, potential, *make_rows(potential, row_count))


def assert_matches(potential, row_count, device, **keywords):
    expected = compute_integral(potential, row_count, "reference", **keywords)
    assert_all_close(
        compute_integral(potential.to(device), row_count, "fused", **keywords), expected
    )


def assert_matches_in_float32(potential, row_count, device, **keywords):
    exact = compute_integral(potential, row_count, "reference", **keywords)
    float32_potential = copy.deepcopy(potential).float()
    rounded = compute_integral(float32_potential, row_count, "reference", **keywords)
    fused = compute_integral(float32_potential.to(device), row_count, "fused", **keywords)
    for index, (actual, reference, expected) in enumerate(zip(fused, rounded, exact, strict=True)):
        allowed = (
            4 * compute_relative_error(reference, expected) + 8 * torch.finfo(torch.float32).eps
        )
        assert compute_relative_error(actual, expected) <= allowed, index


def assert_stages_match(potential, row_count, device, trace):
    def compute_results(potential, backend):
        def function(x, context):
            solution = integrate.solve_fixed_step(
                potential,
                x,
                context,
                steps=2,
                trace=trace,
                backend=backend,
                add_base_log_prob=True,
                return_costs=True,
                return_stages=True,
                return_laplacians=trace == "rk4",
            )
            return solution._replace(node_points=None, activation_cache=None)

        return compute_values_and_gradients(function, potential, *make_rows(potential, row_count))

    expected = compute_results(potential, "reference")
    assert_all_close(compute_results(potential.to(device), "fused"), expected)


def assert_derivatives_match(potential, row_count, device):
    def compute_results(potential, backend):
        def function(x, context, t):
            return potential.derivatives(x, t, context, backend=backend)

        t = make_random_tensor(row_count, seed=9).to(potential.A)
        return compute_values_and_gradients(
            function, potential, *make_rows(potential, row_count), t
        )

    expected = compute_results(potential, "reference")
    assert_all_close(compute_results(potential.to(device), "fused"), expected)


def assert_error_control_matches(flow, row_count, device, method="log_prob", scale=1):
    """With `steps=None`, the kernels make the reference's decisions and have its gradients."""
    results = []
    for backend, target in (("reference", "cpu"), ("fused", device)):
        flow.backend = backend
        x, context = make_rows(flow.to(target).potential, row_count)
        results.append(
            compute_values_and_gradients(getattr(flow, method), flow, scale * x, context)
        )
    expected, actual = results
    assert_all_close(actual, expected)


def assert_loss_matches(flow, row_count, device, **keywords):
    def compute_results(flow, backend):
        def function(x, context):
            return flow.loss(x, context, 2, likelihood_weight=7, hjb_weight=3, **keywords)

        flow.backend = backend
        with mock.patch.object(integrate, "sample_stratified_fractions", _sample_fixed_fractions):
            return compute_values_and_gradients(
                function, flow, *make_rows(flow.potential, row_count)
            )

    expected = compute_results(flow, "reference")
    assert_all_close(compute_results(flow.to(device), "fused"), expected)
