"""Maximizes the Kantorovich dual in a potential on one of two sets, with cross-validation.

The *gain* of φ is E[min_p ½|p − q|² + φ(p)] − E[φ(p)], which is 0 for the linear map. Its shortfall
from the maximum is about half the squared error of the map, so held-out rows can rank potentials.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._training.optimizer import apply_gradients_on_device, update_ema
from otflow_ext._training.soap import Soap
from otflow_ext._transport.dual_potential import DualPotential
from otflow_ext._transport.folds import Fold, FoldedCloud
from otflow_ext._transport.parametrization import PotentialParameters
from otflow_ext._transport.point_cloud import Estimate

_TRAINING_RULE = 0.004, 50  # the tolerance and the iteration limit of a c-transform
_CONVEXITY_WEIGHT = 2
_VALIDATION_GROWTH, _MIN_VALIDATION_INTERVAL = 0.1, 15
# A plateau lasts at least these two, and as long as the training before it.
_MIN_PLATEAU_ITERATIONS, _MIN_PLATEAU_EPOCHS = 200, 10


class TrainingSettings(NamedTuple):
    hidden: int
    layers: int
    batch_size: int
    learning_rate: float
    backend: str


class Validation(NamedTuple):
    """The potentials of all folds at one iteration, each evaluated on the rows that it held out."""

    iteration: int
    potentials: list[DualPotential]
    gain: Estimate
    terms: list[Tensor]  # for each set, the terms of `gain` at its held-out rows


class _FoldTrainer:
    def __init__(
        self, folds: list[Fold], scales: Tensor, columns: Tensor, settings: TrainingSettings
    ) -> None:
        self._folds, self._scales, self._settings = folds, scales, settings
        self._parameters = PotentialParameters(scales, columns, settings.hidden, settings.layers)
        self._averages = [tensor.detach().clone() for tensor in self._parameters.tensors]
        self._optimizer = Soap([{"params": self._parameters.tensors}], weight_decay=0)

    def run_iteration(self, iteration: int, learning_rate: float) -> None:
        parameters, optimizer = self._parameters, self._optimizer
        p, q = (fold.sample_rows(self._settings.batch_size) for fold in self._folds)
        optimizer.zero_grad()
        _compute_loss(self._create_potential(parameters.tensors), p, q).backward()
        parameters.normalize_gradients()
        bias_correction = optimizer.get_bias_correction()
        apply_gradients_on_device(optimizer, learning_rate, bias_correction, math.inf)
        optimizer.finish_step()
        update_ema(self._averages, parameters.tensors, iteration)

    def get_averaged_potential(self) -> DualPotential:
        return self._create_potential(self._averages)

    def _create_potential(self, tensors: list[Tensor]) -> DualPotential:
        weights = self._parameters.compute_weights(tensors)
        return DualPotential(weights, self._scales, self._settings.backend)


def _compute_loss(potential: DualPotential, p: Tensor, q: Tensor) -> Tensor:
    """Returns a loss with the gradient of −gain, plus a penalty on the chords of ½|p|² + φ.

    Without that penalty, barriers grow between clusters, and the c-transform stays in local minima.
    """
    # By the envelope theorem, the minimizers are constants in the gradient.
    minimizers = q + potential.minimize(q, *_TRAINING_RULE).offset
    fractions = torch.rand_like(p[:, 0])
    points = torch.cat([p, minimizers, minimizers.lerp(p, fractions[:, None])])
    at_rows, at_minimizers, between = potential.evaluate(points)[0].chunk(3)
    slack = fractions * (1 - fractions) / 2 * (p - minimizers).square().sum(1)
    excess = between - at_minimizers.lerp(at_rows, fractions) - slack
    loss = (at_rows - at_minimizers + _CONVEXITY_WEIGHT * excess.relu()).mean()
    return loss + _compute_inverse_penalty(potential, p[: len(p) // 4 + 1])


def _compute_inverse_penalty(potential: DualPotential, p: Tensor) -> Tensor:
    """Separates the images of a row and of the other point, if any, that the inverse finds for it.

    Chords between random rows miss a small region of negative curvature.
    """
    errors, is_large = potential.compute_round_trip_errors(p)
    at_rows, at_others = potential.evaluate(torch.cat([p, p + errors]))[1].chunk(2)
    return ((at_rows - at_others) * errors * is_large[:, None]).sum(1).mean()


class Trainer:
    """Trains one potential on the first of `sets` for each fold, in lockstep.

    `scales` and `columns` are as in `PotentialParameters`.

    Attributes:
        selected: The latest validation that is within a standard error of the highest gain, or
            None before the first finite one.
        is_finished: Whether the gain has stopped rising, and the learning rate has since decayed.
    """

    def __init__(
        self, sets: list[FoldedCloud], scales: Tensor, columns: Tensor, settings: TrainingSettings
    ) -> None:
        self._sets, self._settings = sets, settings
        self._folds = [
            _FoldTrainer([folded.folds[fold] for folded in sets], scales, columns, settings)
            for fold in range(len(sets[0].folds))
        ]
        self.selected: Validation | None = None
        self.is_finished, self._iteration, self._validated_iteration = False, 0, 0
        self._best: Validation | None = None
        self._last_iteration = math.inf
        epoch_iterations = min(s.cloud.effective_row_count for s in sets) / settings.batch_size
        self._min_plateau_iterations = max(
            _MIN_PLATEAU_ITERATIONS, _MIN_PLATEAU_EPOCHS * epoch_iterations
        )

    def run_iteration(self, learning_rate_factor: float) -> None:
        self._iteration += 1
        # After a plateau, the rate falls to 0 over the second half of the iterations.
        learning_rate_factor *= min(1, 2 * (1 - self._iteration / self._last_iteration))
        for fold in self._folds:
            fold.run_iteration(self._iteration, self._settings.learning_rate * learning_rate_factor)
        self.is_finished = self._iteration >= self._last_iteration
        interval = max(_MIN_VALIDATION_INTERVAL, _VALIDATION_GROWTH * self._validated_iteration)
        if self._iteration >= self._validated_iteration + interval:
            self.validate()

    @torch.no_grad()
    def validate(self) -> None:
        if self._validated_iteration == self._iteration:
            return
        self._validated_iteration = self._iteration
        potentials = [fold.get_averaged_potential() for fold in self._folds]
        fold_terms = [
            potential.compute_gain_terms(
                *(folded.folds[fold].held_out.rows for folded in self._sets)
            )
            for fold, potential in enumerate(potentials)
        ]
        terms = [torch.cat(parts) for parts in zip(*fold_terms, strict=True)]
        validation = Validation(self._iteration, potentials, self._estimate_sum(terms), terms)
        if math.isfinite(validation.gain.mean + validation.gain.variance):
            if self._best is None or validation.gain.mean > self._best.gain.mean:
                self._best = validation
            loss = self._estimate_sum(list(map(torch.sub, self._best.terms, terms)))
            if loss.mean <= loss.standard_error:
                self.selected = validation
        self._check_plateau(validation.gain.mean)

    def _check_plateau(self, gain: float) -> None:
        best_iteration = self._best.iteration if self._best else 0
        if self._iteration < best_iteration + max(self._min_plateau_iterations, best_iteration):
            return
        self._last_iteration = min(self._last_iteration, 2 * self._iteration)
        # A lower rate does not undo overfitting or divergence.
        if self._best is None or not gain > max(
            0, self._best.gain.mean - 2 * self._best.gain.standard_error
        ):
            self.is_finished = True

    def _estimate_sum(self, terms: list[Tensor]) -> Estimate:
        first, second = (
            folded.estimate_held_out_mean(values)
            for folded, values in zip(self._sets, terms, strict=True)
        )
        return Estimate(first.mean + second.mean, first.variance + second.variance)
