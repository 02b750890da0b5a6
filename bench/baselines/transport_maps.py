"""The out-of-sample transport maps of POT and OTT-JAX."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np
import ot
import torch
from torch import Tensor

type Map = Callable[[Tensor], Tensor]

SINKHORN_ROW_COUNT = 10_000  # The kernel matrix takes 800 MB.
SINKHORN_REGULARIZATIONS = (0.03, 0.01, 0.003)  # as fractions of the mean cost
ENOT_BATCH_SIZE, ENOT_LEARNING_RATE = 512, 1e-3


def fit_linear_map(source: Tensor, target: Tensor) -> Map:
    model = ot.da.LinearTransport().fit(Xs=source.double().numpy(), Xt=target.double().numpy())
    return lambda x: torch.from_numpy(model.transform(Xs=x.double().numpy()))


def fit_exact_map(source: Tensor, target: Tensor) -> Map:
    """Exact discrete transport. A new row moves as its nearest source row does."""
    model = ot.da.EMDTransport(max_iter=10**7).fit(
        Xs=source.double().numpy(), Xt=target.double().numpy()
    )
    return lambda x: torch.from_numpy(model.transform(Xs=x.double().numpy()))


def iter_entropic_maps(source: Tensor, target: Tensor, seconds: float) -> Iterator[Map]:
    """Yields the barycentric map of Sinkhorn's potential for each of several regularizations."""
    source, target = (rows[:SINKHORN_ROW_COUNT].double() for rows in (source, target))
    costs = ot.dist(source, target)
    mean_cost = float(costs.mean())
    # These shifts leave the plan unchanged, and keep whole rows of the kernel from underflowing.
    shifts = costs.sub_(costs.amin(1, keepdim=True)).amin(0)
    costs.sub_(shifts)
    masses = [
        torch.full((len(rows),), 1 / len(rows), dtype=torch.float64) for rows in (source, target)
    ]
    start = time.perf_counter()
    costs @ masses[1], masses[0] @ costs
    iterations = seconds / len(SINKHORN_REGULARIZATIONS) / (time.perf_counter() - start)
    for fraction in SINKHORN_REGULARIZATIONS:
        epsilon = fraction * mean_cost
        # The threshold is a relative error of 0.1% in the marginal.
        _, log = ot.sinkhorn(
            *masses,
            costs,
            epsilon,
            numItermax=int(iterations) + 1,
            stopThr=1e-3 / len(target) ** 0.5,
            log=True,
            warn=False,
        )
        yield functools.partial(
            _apply_entropic_map, target, log["v"].log() + shifts / epsilon, epsilon
        )


def _apply_entropic_map(target: Tensor, log_scaling: Tensor, epsilon: float, x: Tensor) -> Tensor:
    chunks = x.double().split(1024)
    return torch.cat(
        [(log_scaling - ot.dist(c, target) / epsilon).softmax(1) @ target for c in chunks]
    )


def fit_enot_map(source: Tensor, target: Tensor, seconds: float, seed: int) -> Map:
    """OTT-JAX's expectile neural dual, with a cosine schedule. Compilation is not counted."""
    import jax
    import optax
    from ott.neural.methods.expectile_neural_dual import ExpectileNeuralDual

    generator = np.random.default_rng(seed)
    loaders = [
        (
            rows[generator.integers(len(rows), size=ENOT_BATCH_SIZE)]
            for rows in itertools.repeat(array)
        )
        for array in (source.numpy(), target.numpy())
    ]

    def create_solver(iterations: int) -> ExpectileNeuralDual:
        optimizer = optax.adam(
            optax.cosine_decay_schedule(ENOT_LEARNING_RATE, iterations), 0.9, 0.9
        )
        return ExpectileNeuralDual(
            source.shape[1],
            optimizer_f=optimizer,
            optimizer_g=optimizer,
            num_train_iters=iterations,
            valid_freq=10**9,
            rng=jax.random.key(seed),
        )

    def time_training(solver: ExpectileNeuralDual) -> float:
        start = time.perf_counter()
        solver(*loaders, *loaders)
        jax.block_until_ready(solver.state_f.params)
        return time.perf_counter() - start

    time_training(trial := create_solver(100))
    time_training(solver := create_solver(max(2, int(seconds / time_training(trial) * 100))))
    transport = solver.to_dual_potentials().transport
    return lambda x: torch.tensor(np.asarray(transport(x.numpy())))
