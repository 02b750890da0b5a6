"""The scheme of `otflow_eager` under jax.jit, with the whole solve in one program."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from torch import Tensor

Weights = dict[str, Array]
# A GPU would otherwise round the products to TF32, which torch does not by default.
jax.config.update("jax_default_matmul_precision", "highest")


def allow_tf32() -> None:
    jax.config.update("jax_default_matmul_precision", "tensorfloat32")


def _compute_derivatives(
    weights: Weights, z: Array, t: Array, with_trace: bool
) -> tuple[Array, Any]:
    depth = (len(weights) - 4) // 2
    matrices = [weights[f"N.layers.{i}.weight"] for i in range(depth)]
    h, low_rank = 1 / (depth - 1), weights["A"]
    s = u = jnp.pad(z, ((0, 0), (0, 1)), constant_values=t)
    tanhs = []
    for i, matrix in enumerate(matrices):
        a = u @ matrix.T + weights[f"N.layers.{i}.bias"]
        tanhs.append(jnp.tanh(a))
        u = u + h * jnp.logaddexp(a, -a) if i else jnp.logaddexp(a, -a)
    cotangents = [weights["w.weight"]]
    for i in range(depth - 1, 0, -1):
        cotangents.insert(0, cotangents[0] + h * (tanhs[i] * cotangents[0]) @ matrices[i])
    gradient = (
        (tanhs[0] * cotangents[0]) @ matrices[0] + s @ low_rank.T @ low_rank + weights["c.weight"]
    )
    if not with_trace:
        return gradient, 0.0
    spatial_weights = matrices[0][:, :-1].T
    laplacian = ((1 - tanhs[0] ** 2) * cotangents[0]) @ (spatial_weights**2).sum(0)
    jacobian = tanhs[0][:, None] * spatial_weights
    for i in range(1, depth):
        product = jacobian @ matrices[i].T
        laplacian += h * ((product**2).sum(1) * (1 - tanhs[i] ** 2) * cotangents[i]).sum(1)
        jacobian += h * tanhs[i][:, None] * product
    return gradient, laplacian + (low_rank[:, :-1] ** 2).sum()


def _integrate_rk4(weights: Weights, x: Array, steps: int, to_noise: bool) -> tuple[Array, ...]:
    """Returns the end point, the log-density and the two costs. XLA removes unused outputs."""
    t0, dt = (0, 1 / steps) if to_noise else (1, -1 / steps)

    # Recomputing a step in the backward pass is faster than storing its Jacobians, on the CPU.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def take_step(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        z, logdet, transport, hjb = state
        start, slope = z, 0.0
        for stage_offset, stage_weight in ((0, dt / 6), (0.5, dt / 3), (0.5, dt / 3), (1, dt / 6)):
            point, t = start - stage_offset * dt * slope, t0 + (index + stage_offset) * dt
            gradient, laplacian = _compute_derivatives(weights, point, t, with_trace=to_noise)
            slope = gradient[:, :-1]
            kinetic = (slope**2).sum(1) / 2
            z, logdet = z - stage_weight * slope, logdet - stage_weight * laplacian
            transport += stage_weight * kinetic
            hjb += stage_weight * jnp.abs(gradient[:, -1] - kinetic)
        return z, logdet, transport, hjb

    z, logdet, *costs = jax.lax.fori_loop(0, steps, take_step, (x, *[jnp.zeros_like(x[:, 0])] * 3))
    return z, logdet - ((z**2).sum(1) + z.shape[1] * math.log(2 * math.pi)) / 2, *costs


def _compute_loss(weights: Weights, x: Array, steps: int) -> Array:
    _, log_prob, transport, hjb = _integrate_rk4(weights, x, steps, to_noise=True)
    return (transport - 100 * log_prob + 15 * hjb).mean()


def convert_to_jax(tensor: Tensor) -> Array:
    return jax.device_put(tensor.detach().cpu().numpy(), jax.devices(tensor.device.type)[0])


def compile_task(task: str, weights: dict[str, Tensor], steps: int) -> Callable[[Any], Any]:
    """Returns a function of rows: log-densities ("score"), samples ("sample") or gradients."""
    arrays = {name: convert_to_jax(tensor) for name, tensor in weights.items()}
    if task == "train":
        run_task = functools.partial(
            jax.jit(jax.grad(functools.partial(_compute_loss, steps=steps))), arrays
        )
    else:
        # In inference the weights are constants, which XLA may fold.
        is_scoring = task == "score"

        @jax.jit
        def run_task(x: Array) -> Array:
            z, log_prob, _, _ = _integrate_rk4(arrays, x, steps, is_scoring)
            return log_prob if is_scoring else z

    return lambda x: jax.block_until_ready(run_task(x))
