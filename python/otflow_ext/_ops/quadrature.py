"""Quadrature nodes along a path, as ascending fractions of its time interval."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from otflow_ext._utils.torch_compat import call_outside_modes, constant_while_compiling

# Computing a Gauss rule takes cubic time, so longer rules are composed of panels of this size.
MAX_PANEL_NODES = 128


class QuadratureRule(NamedTuple):
    fractions: list[float]
    weights: list[float]


@functools.lru_cache(maxsize=256)
def _compute_gauss_rule(nodes: int) -> QuadratureRule:
    if nodes <= MAX_PANEL_NODES:
        roots, weights = np.polynomial.legendre.leggauss(nodes)
        return QuadratureRule(((roots + 1) / 2).tolist(), (weights / 2).tolist())
    rule = QuadratureRule([], [])
    panel_count = -(-nodes // MAX_PANEL_NODES)
    for index in range(panel_count):
        offset, size = len(rule.fractions), (nodes + index) // panel_count
        panel = _compute_gauss_rule(size)
        rule.fractions.extend((offset + size * fraction) / nodes for fraction in panel.fractions)
        rule.weights.extend(size * weight / nodes for weight in panel.weights)
    return rule


@constant_while_compiling
def get_gauss_rule(nodes: int) -> QuadratureRule:
    """Return the Gauss-Legendre rule on [0, 1]; above `MAX_PANEL_NODES` it is composite."""
    return _compute_gauss_rule(nodes)


@functools.cache
def get_rule_tensor(nodes: int, is_gauss: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the fractions and weights of the Gauss rule, or equal weights, as shape (2, nodes).

    Entries are never evicted, because a CUDA graph may hold their addresses.
    """
    rule = get_gauss_rule(nodes) if is_gauss else [[1 / nodes] * nodes] * 2
    create = functools.partial(torch.tensor, rule, dtype=dtype, device=device)
    return create() if device.type == "cpu" else call_outside_modes(create)


def sample_stratified_fractions(
    row_count: int, nodes: int, like: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Draw one uniform sample from each of `nodes` equal parts of [0, 1], for each row.

    The result has shape (row_count, nodes), and the dtype and device of `like`.
    """
    # torch.compile cannot trace `generator=None` together with a symbolic shape.
    keywords: dict[str, Any] = {} if generator is None else {"generator": generator}
    jitter = torch.rand((row_count, nodes), dtype=like.dtype, device=like.device, **keywords)
    return stratify_fractions(jitter)


def stratify_fractions(jitter: Tensor) -> Tensor:
    """Map column i of `jitter`, uniform samples of shape (rows, nodes), to part i of [0, 1]."""
    nodes = jitter.shape[-1]
    return (jitter + torch.arange(nodes, dtype=jitter.dtype, device=jitter.device)) / nodes
