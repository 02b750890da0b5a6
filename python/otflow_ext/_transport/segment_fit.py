"""Fits the map between two sets: chooses the potential's side, trains it, and checks the result."""

import math
from typing import NamedTuple

import torch

from otflow_ext._training.loop import TrainingLoop
from otflow_ext._transport.coordinates import balance_coordinates
from otflow_ext._transport.distance import GainTerms, estimate_distance
from otflow_ext._transport.dual_potential import DualPotential
from otflow_ext._transport.folds import FoldedCloud, count_folds
from otflow_ext._transport.marginals import find_mismatched_columns
from otflow_ext._transport.mismatch import MAX_COMPARED_ROWS, MismatchEstimator
from otflow_ext._transport.parametrization import average_potentials
from otflow_ext._transport.point_cloud import Estimate, PointCloud, concatenate_clouds
from otflow_ext._transport.report import TransportReport
from otflow_ext._transport.segment import Segment
from otflow_ext._transport.trainer import Trainer, TrainingSettings, Validation

# Both sides are trained until the first of these two limits.
_PILOT_FRACTION, _MAX_PILOT_ITERATIONS = 0.25, 600
# The standard errors that count as significant. The mismatch has a skewed distribution.
_GAIN_Z_SCORE, _MISMATCH_Z_SCORE = 2, 3
_NEGLIGIBLE_MISMATCH = 0.02
_FINAL_WORK_RATIO = 3  # the time of `create_segment` over that of choosing the side


class _Candidate(NamedTuple):
    validation: Validation
    is_reversed: bool
    mapped_folds: list[PointCloud]  # the images of the held-out source rows
    mismatch: Estimate


def _get_margin(mismatch: Estimate) -> float:
    """Returns the largest difference from `mismatch` that is negligible or could be noise."""
    return _NEGLIGIBLE_MISMATCH + _MISMATCH_Z_SCORE * mismatch.standard_error


class SegmentFit:
    """The fit of one `Segment`. `source` and `target` are in float64, in the user's units."""

    def __init__(self, source: PointCloud, target: PointCloud, settings: TrainingSettings) -> None:
        self._clouds, self._coordinates = (source, target), balance_coordinates(source, target)
        fold_count = count_folds(min(len(source.rows), len(target.rows)))
        scales = self._coordinates.scales
        self._sets = [
            FoldedCloud(cloud._replace(rows=affine.encode(cloud.rows)), fold_count, scales)
            for cloud, affine in zip(self._clouds, self._coordinates[:2], strict=True)
        ]
        self._linear_folds, self._target_folds = (
            self._decode_folds([fold.held_out for fold in folded.folds]) for folded in self._sets
        )
        self._mismatch_estimator = MismatchEstimator(target, self._target_folds)
        self._linear_mismatch = self._mismatch_estimator.estimate(self._linear_folds)
        self._trainers = {  # by whether the potential is on the target
            is_reversed: Trainer(
                self._order_sets(is_reversed),
                scales.float(),
                self._coordinates.compute_column_directions(is_reversed).float(),
                settings,
            )
            for is_reversed in (False, True)
        }

    def train(self, loop: TrainingLoop) -> None:
        for iteration in loop:
            for trainer in self._trainers.values():
                trainer.run_iteration(loop.learning_rate_factor)
            is_finished = any(trainer.is_finished for trainer in self._trainers.values())
            is_pilot_over = (
                loop.spent_fraction > _PILOT_FRACTION or iteration >= _MAX_PILOT_ITERATIONS
            )
            if len(self._trainers) > 1 and (is_finished or is_pilot_over):
                start_seconds, candidate = loop.measure_seconds(), self._select_candidate()
                loop.reserved_seconds = _FINAL_WORK_RATIO * (loop.measure_seconds() - start_seconds)
                del self._trainers[candidate is None or not candidate.is_reversed]
            if all(trainer.is_finished for trainer in self._trainers.values()):
                return

    @torch.no_grad()
    def create_segment(self, iteration_count: int) -> Segment:
        """Returns the linear map, unless the held-out rows show that a potential is better."""
        candidate, mismatch, mapped_folds = (
            self._select_candidate(),
            self._linear_mismatch,
            self._linear_folds,
        )
        potential, is_reversed, non_invertible_fraction = None, False, 0.0
        gain_terms: GainTerms = [], []
        if candidate is not None and self._is_better_than_linear(candidate):
            validation, is_reversed, mapped_folds, mismatch = candidate
            weights = average_potentials([fold.weights for fold in validation.potentials])
            potential = validation.potentials[0]._replace(weights=weights)
            gain_terms = self._list_gain_terms(candidate, potential)
            cloud = self._sets[is_reversed].held_out.select_rows(slice(MAX_COMPARED_ROWS))
            _, is_large = potential.compute_round_trip_errors(cloud.rows)
            non_invertible_fraction = float(cloud.probabilities @ is_large.double())
        distance = estimate_distance(self._clouds, self._coordinates, gain_terms)
        columns = find_mismatched_columns(
            *map(concatenate_clouds, (mapped_folds, self._target_folds))
        )
        report = TransportReport(
            squared_distance=max(0.0, distance.mean),
            standard_error=distance.standard_error,
            mismatch=mismatch.mean,
            mismatch_standard_error=mismatch.standard_error,
            linear_mismatch=self._linear_mismatch.mean,
            mismatched_columns=columns,
            non_invertible_fraction=non_invertible_fraction,
            is_linear=potential is None,
            converged=mismatch.mean <= _get_margin(mismatch) and not columns,
            iterations=iteration_count,
        )
        return Segment(*self._coordinates[:2], potential, is_reversed, report)

    def _order_sets(self, is_reversed: bool) -> list[FoldedCloud]:
        return self._sets[::-1] if is_reversed else self._sets

    def _is_better_than_linear(self, candidate: _Candidate) -> bool:
        gain, linear = candidate.validation.gain, self._linear_mismatch
        return (
            gain.mean > _GAIN_Z_SCORE * gain.standard_error
            and candidate.mismatch.mean <= linear.mean + _MISMATCH_Z_SCORE * linear.standard_error
        )

    @torch.no_grad()
    def _select_candidate(self) -> _Candidate | None:
        """Prefers a significantly lower mismatch, and otherwise the higher gain.

        The gain hardly notices rows that land between the target's clusters.
        """
        candidates = []
        for is_reversed, trainer in self._trainers.items():
            trainer.validate()
            if (validation := trainer.selected) is not None:
                mapped_folds = self._map_folds(validation.potentials, is_reversed)
                mismatch = self._mismatch_estimator.estimate(mapped_folds)
                if math.isfinite(mismatch.mean):
                    candidates.append(_Candidate(validation, is_reversed, mapped_folds, mismatch))
        limit = min((c.mismatch.mean + _get_margin(c.mismatch) for c in candidates), default=0)
        matching = (candidate for candidate in candidates if candidate.mismatch.mean <= limit)
        return max(matching, key=lambda candidate: candidate.validation.gain.mean, default=None)

    def _map_folds(self, potentials: list[DualPotential], is_reversed: bool) -> list[PointCloud]:
        mapped_folds = []
        for fold, potential in zip(self._sets[0].folds, potentials, strict=True):
            rows, weights = fold.held_out.select_rows(slice(MAX_COMPARED_ROWS))
            mapped_folds.append(
                PointCloud(rows + potential.estimate_offset(rows, is_reversed), weights)
            )
        return self._decode_folds(mapped_folds)

    def _decode_folds(self, folds: list[PointCloud]) -> list[PointCloud]:
        """Converts balanced coordinates to the target's units."""
        decode = self._coordinates.target.decode
        return [PointCloud(decode(rows.double()), weights) for rows, weights in folds]

    def _list_gain_terms(self, candidate: _Candidate, potential: DualPotential) -> GainTerms:
        """Returns the held-out gain of `candidate`, and the gain of `potential` on random rows."""
        sets = self._order_sets(candidate.is_reversed)
        indices = [
            folded.cloud.shuffle_indices()[: 4 * len(folded.held_out_indices)] for folded in sets
        ]
        fitted_terms = potential.compute_gain_terms(
            *(folded.cloud.rows[i] for folded, i in zip(sets, indices, strict=True))
        )
        first, second = (
            [
                (sets[side].held_out_indices, candidate.validation.terms[side]),
                (indices[side], fitted_terms[side]),
            ]
            for side in range(2)
        )
        return (second, first) if candidate.is_reversed else (first, second)
