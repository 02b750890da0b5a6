"""A `FittedFlow` whose rows have categories, point masses or blanks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from otflow_ext._ops.reference import compute_normal_log_prob
from otflow_ext._tabular.discrete.fields import ABSENT
from otflow_ext._tabular.discrete.model import DiscreteModel
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.transforms.context_network import ContextNetwork
from otflow_ext._tabular.transforms.learned_transform import LearnedTransform
from otflow_ext._tabular.transforms.mixed_encoder import MixedEncoder
from otflow_ext._tabular.transforms.standardizer import Standardizer


class MixedFlow(FittedFlow):
    """The density p(discrete part) · p(free coordinates | discrete part).

    The noise has a column for each coordinate, then one for each discrete variable, which the
    variable's distribution function maps to a level. That map is not a bijection. `forward` returns
    one noise row that generates `x`, and the log-determinants of `forward` and `inverse` are
    defined so that the change-of-variables formula gives `log_prob`.
    """

    encoder: MixedEncoder

    def _create_conditional_transforms(self, knot_count: int) -> None:
        discrete = DiscreteModel(self.description)
        self.context_scale = Standardizer(discrete.numeric_context_count)
        sizes = self.potential.features, discrete.feature_count, knot_count
        self.warp = LearnedTransform(*sizes, discrete.layout.isolated_coordinates)
        self.discrete = discrete

    def _create_encoder(self, *arguments: Any) -> MixedEncoder:
        return MixedEncoder(*arguments, discrete=self.discrete)

    def _get_context_network(self) -> ContextNetwork | None:
        conditioner = self.discrete.conditioner
        return conditioner if isinstance(conditioner, ContextNetwork) else None

    @property
    def noise_features(self) -> int:
        return self.potential.features + self.discrete.variable_count

    def log_prob_missing(self, x: Any, context: Any = None) -> Tensor:
        def score_chunk(x: Tensor, context: Tensor) -> tuple[Tensor]:
            x = self.layout.solve_formulas(x.double(), context)
            codes, is_unseen = self.encoder.encode_codes(x)
            is_blank = (codes == ABSENT) & ~is_unseen
            new_counts = (is_blank & ~self.discrete.layout.has_blanks).double().sum(-1)
            codes = torch.where(is_unseen, 0, codes)
            log_prob, _ = self.discrete.compute_log_probs(codes, self._get_features(codes, context))
            return (log_prob + self.unseen_log_prob * new_counts,)

        return self.encoder.map_rows(score_chunk, *self.encoder.convert_data(x, context))[0]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        has_discrete_part = any(key.startswith(f"{prefix}discrete.") for key in state_dict)
        if f"{prefix}layout.kept" in state_dict and not has_discrete_part:
            raise RuntimeError(
                "the state_dict has no categories, point masses or blanks; load it into the result "
                "of fit(..., numeric_only=True)"
            )
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _get_features(self, codes: Tensor, context: Tensor) -> Tensor:
        return self.discrete.compute_features(codes, self.encoder.compute_context_features(context))

    def _map_to_noise(
        self, x: Tensor, context: Tensor, steps: int | None, add_base_log_prob: bool
    ) -> tuple[Any, Tensor]:
        z, logdet = super()._map_to_noise(x, context, steps, add_base_log_prob)
        if add_base_log_prob:
            return None, logdet
        codes, _ = self.encoder.encode_codes(self.layout.solve_formulas(x.double(), context))
        noise = self.discrete.compute_noise(codes, self._get_features(codes, context))
        masked_counts = (~self.discrete.layout.find_free_coordinates(codes)).double().sum(-1)
        logdet = logdet + masked_counts * math.log(2 * math.pi) / 2 - compute_normal_log_prob(noise)
        return torch.cat([z, noise.to(z)], -1), logdet

    def _map_to_data(
        self, z: Any, context: Any, steps: int | None, return_logdet: bool
    ) -> tuple[Tensor, Any]:
        encoder, dtype = self.encoder, self.potential.A.dtype
        rows = encoder.convert_rows(z, context, "z", self.noise_features)
        coefficients = encoder.get_coefficients(rows[0])
        coefficients.get_inverse_matrix()  # A recomputed chunk must repeat the same operations.

        def generate_chunk(z: Tensor, context: Tensor) -> Sequence[Tensor]:
            start, noise = z.to(dtype).tensor_split([self.potential.features], -1)
            state = encoder.generate_state(noise, context, coefficients)
            start, latent_context = start * state.is_free, state.latent_context.to(dtype)
            y, logdet = self.latent_flow._solve(start, latent_context, steps, False, return_logdet)
            x, decoder_logdet = encoder.decode_state(y, context, state, coefficients)
            x = torch.where(context.isinf().any(-1, True), math.nan, x)
            if not return_logdet:
                return (x,)
            _, level_log_prob = self.discrete.compute_log_probs(state.codes, state.features)
            is_unused = torch.cat([~state.is_free, torch.ones_like(noise, dtype=torch.bool)], -1)
            unused_log_prob = compute_normal_log_prob(z, is_unused.to(z))
            return x, logdet + decoder_logdet + unused_log_prob - level_log_prob

        x, *logdets = encoder.map_rows(generate_chunk, *rows)
        return x, logdets[0] if return_logdet else None
