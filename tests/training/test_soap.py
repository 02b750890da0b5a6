"""SOAP, against a statement of the algorithm with explicit Kronecker products."""

import copy
import math

import numpy as np
import pytest
import torch

from otflow_ext._training.optimizer import step_optimizer
from otflow_ext._training.soap import Soap

LEARNING_RATE, WEIGHT_DECAY, FREQUENCY = 0.05, 0.3, 4


def compute_expected_weight(weight, gradients, is_preconditioned=True):
    """Runs AdamW on the flattened matrix `weight`, in the basis kron(Q_L, Q_R)."""

    def compute_gram_matrices(gradient):
        return [gradient @ gradient.T, gradient.T @ gradient]

    factors = [0.01 * gram for gram in compute_gram_matrices(gradients[0])]
    bases = [np.linalg.eigh(factor).eigenvectors[:, ::-1] for factor in factors]
    first_moment, second_moment = np.zeros(weight.size), np.zeros(weight.size)
    for count, gradient in enumerate(gradients[1:], 1):
        basis = np.kron(*bases) if is_preconditioned else np.eye(weight.size)
        first_moment = 0.95 * first_moment + 0.05 * gradient.ravel()
        second_moment = 0.99 * second_moment + 0.01 * (basis.T @ gradient.ravel()) ** 2
        direction = basis @ (basis.T @ first_moment / (np.sqrt(second_moment) + 1e-8))
        direction *= math.sqrt(1 - 0.99**count) / (1 - 0.95**count)
        weight = weight - LEARNING_RATE * direction.reshape(weight.shape)
        weight *= 1 - LEARNING_RATE * WEIGHT_DECAY
        grams = compute_gram_matrices(gradient)
        factors = [0.99 * factor + 0.01 * gram for factor, gram in zip(factors, grams, strict=True)]
        if is_preconditioned and count % FREQUENCY == 0:
            pairs = list(zip(factors, bases, strict=True))
            orders = [np.argsort(-np.diag(q.T @ factor @ q)) for factor, q in pairs]
            second_moment = second_moment.reshape(weight.shape)[np.ix_(*orders)].ravel()
            bases = [np.linalg.qr(f @ q[:, i]).Q for (f, q), i in zip(pairs, orders, strict=True)]
    return weight


def make_optimizer(weights, **options):
    groups = [{"params": weights, "lr": LEARNING_RATE}]
    return Soap(groups, WEIGHT_DECAY, precondition_frequency=FREQUENCY, **options)


def apply_gradients(optimizer, weight, gradients):
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()


def make_weight_and_gradients(shape, dtype=torch.float64):
    tensors = torch.randn(15, *shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return tensors[0].clone(), tensors[1:]


# In these shapes, no factor of the first gradient has a repeated eigenvalue, so the bases are
# unique up to their signs.
@pytest.mark.parametrize("shape", [(4, 4), (4, 5), (5, 4), (1, 2), (2, 1), (1, 1), (2,), (1,)])
@pytest.mark.parametrize("precondition_1d", [False, True])
def test_updates_match_the_algorithm(shape, precondition_1d):
    weight, gradients = make_weight_and_gradients(shape)
    expected = compute_expected_weight(
        weight.numpy().reshape(shape[0], -1),
        gradients.numpy().reshape(len(gradients), shape[0], -1),
        is_preconditioned=precondition_1d or len(shape) == 2,
    )
    apply_gradients(make_optimizer([weight], precondition_1d=precondition_1d), weight, gradients)
    np.testing.assert_allclose(weight, expected.reshape(shape), rtol=0, atol=1e-10)


def test_minimizes_an_ill_conditioned_quadratic():
    weight = torch.ones(2, 2, requires_grad=True)
    matrix = torch.tensor([[10.0, 9.0], [9.0, 10.0]])
    optimizer = Soap([{"params": [weight]}], weight_decay=0)
    for iteration in range(200):
        loss = (matrix @ (weight - torch.eye(2))).square().sum()
        step_optimizer(optimizer, loss, 0.1 * (1 - iteration / 200))
    torch.testing.assert_close(weight, torch.eye(2), atol=0.01, rtol=0)


def test_zero_gradient_only_decays_and_missing_gradient_changes_nothing():
    weight, unused_weight = torch.ones(3, 4), torch.ones(2, 2)
    apply_gradients(make_optimizer([unused_weight, weight]), weight, torch.zeros(10, 3, 4))
    assert torch.equal(unused_weight, torch.ones(2, 2))
    torch.testing.assert_close(weight, torch.full((3, 4), (1 - LEARNING_RATE * WEIGHT_DECAY) ** 9))


@pytest.mark.parametrize("shape", [(20, 7), (1, 20), (20,)])
@pytest.mark.parametrize("saved_count", [0, 1, FREQUENCY + 1, FREQUENCY + 3])
def test_loaded_state_continues_exactly_and_shares_no_memory(shape, saved_count):
    weight, gradients = make_weight_and_gradients(shape, torch.float32)
    optimizer = make_optimizer([weight])
    apply_gradients(optimizer, weight, gradients[:saved_count])
    resumed_weight = copy.deepcopy(weight)
    resumed_optimizer = make_optimizer([resumed_weight])
    resumed_optimizer.load_state_dict(optimizer.state_dict())
    apply_gradients(optimizer, weight, gradients[saved_count:])
    apply_gradients(resumed_optimizer, resumed_weight, gradients[saved_count:])
    assert torch.equal(resumed_weight, weight)


@pytest.mark.parametrize("shape", [(4, 3), (1, 3), (3,)])
def test_state_of_pytorch_optimizer_keeps_its_first_moment(shape):
    """That library saves the first moment unrotated, and a basis for an axis of length 1 too."""
    weight, (first_moment, *_) = make_weight_and_gradients(shape)
    factors = [torch.eye(n, dtype=torch.float64) for n in shape] if len(shape) == 2 else [[]]
    bases = [-torch.linalg.qr(f + 1).Q if len(f) else [] for f in factors]
    state = {"exp_avg": first_moment, "exp_avg_sq": torch.ones(shape), "GG": factors, "Q": bases}
    optimizer = make_optimizer([weight])
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [{"step": 10**6}]})
    # With a uniform second moment and a zero gradient, the rotations cancel.
    expected = weight - LEARNING_RATE * 0.95 * first_moment / math.sqrt(0.99)
    apply_gradients(optimizer, weight, [torch.zeros_like(weight)])
    torch.testing.assert_close(weight, expected * (1 - LEARNING_RATE * WEIGHT_DECAY))
