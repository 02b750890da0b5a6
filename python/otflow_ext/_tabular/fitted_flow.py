"""A flow in the units of a table, and its conversion to a model file's content."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otflow_ext._models.encoder import add_encoder_logdet
from otflow_ext._models.flow import OTFlow
from otflow_ext._models.model_file import ModelRecord, SolverSettings, write_model
from otflow_ext._models.potential import Potential
from otflow_ext._models.row_weights import (
    compute_weighted_mean,
    convert_row_weights,
    replace_zero_weight_rows,
)
from otflow_ext._tabular.batches import shuffle_rows
from otflow_ext._tabular.embedding.module import ContextEmbedding
from otflow_ext._tabular.fit_metadata import DATA_DTYPES, FitMetadata
from otflow_ext._tabular.missing.importance import ImportanceSampler
from otflow_ext._tabular.missing.imputation import impute_table
from otflow_ext._tabular.table_schema import TableSchema
from otflow_ext._tabular.transforms.column_selection import ColumnSelection
from otflow_ext._tabular.transforms.conditioned_encoder import ConditionedEncoder
from otflow_ext._tabular.transforms.context_network import ContextNetwork
from otflow_ext._tabular.transforms.encoder import TableEncoder
from otflow_ext._tabular.transforms.fused import flatten_rows
from otflow_ext._tabular.transforms.learned_transform import LearnedTransform
from otflow_ext._tabular.transforms.standardizer import Standardizer
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.formatting import format_names
from otflow_ext._utils.torch_compat import can_read_values, record_metadata
from otflow_ext._utils.validation import check_count

_MAX_REDRAWS = 20
_SHARED_ATTRIBUTES = {
    *("potential", "tolerance", "max_steps", "backend"),  # with `latent_flow`
    *("columns", "context_columns", "layout", "scale", "context_scale", "warp"),  # with `encoder`
    "conditioner",
}


class FittedFlow(OTFlow):
    """The result of `fit`: an `OTFlow` whose densities and samples are in the data's units.

    `encoder` maps a row to the input of `latent_flow`, a plain `OTFlow` that maps it to noise. The
    noise has no dimensions for constant or linearly dependent columns. A row that is out of bounds,
    or that contradicts such a column, has a log-density of −∞.

    The methods take tensors and arrays of any real dtype, and data frames, whose columns are
    matched by name.

    In a tensor or an array, a text column holds codes and a blank is NaN.

    Attributes:
        columns, context_columns: The column names, which for an array are "0", "1" and so on.
        notes: Messages about how `fit` treated the rows and columns.
        history: The validation records, and the NLL of a Gaussian for comparison.
        training_steps: The fixed step count that training ended with.
    """

    latent_flow: OTFlow
    embedding: ContextEmbedding | None  # applied by `EmbeddedFlow` and the trainer, and saved here
    from_potential: Any = OTFlow.from_potential  # A potential alone defines a plain flow.

    def __init__(self, potential: Potential, selection: ColumnSelection, fit: FitMetadata) -> None:
        with torch.device("meta"):
            super().__init__(1, 1)
        self.potential, self.description = potential, fit.table
        # `layout`, `scale`, `context_scale` and `warp` are saved keys. The code reads these
        # submodules through `encoder`.
        self.layout, self.scale = selection, Standardizer(potential.features, fit.is_bounded)
        self._create_conditional_transforms(fit.knot_count)
        self.columns, self.context_columns = fit.columns, fit.context_columns
        self.notes, self.history, self.training_steps = fit.notes, fit.history, fit.training_steps
        self.data_dtype = DATA_DTYPES[fit.data_dtype_name]
        self.embedding = None
        self._build_components()

    def _create_conditional_transforms(self, knot_count: int) -> None:
        features, context_count = (
            self.potential.features,
            len(self.description.context_schema.names),
        )
        self.context_scale = Standardizer(context_count)
        self.warp = LearnedTransform(features, context_count, knot_count)
        if width := self.description.network_width:
            bound_count = 2 * len(self.description.sharp_bound_columns)
            self.conditioner = ContextNetwork(context_count, features, width, bound_count)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _SHARED_ATTRIBUTES and hasattr(self, "encoder"):
            self._build_components()

    def _build_components(self) -> None:
        """Replace `latent_flow` and `encoder`, which a shallow copy of this flow may share.

        Neither is registered, so each tensor has one name, which is its key in `state_dict`.
        """
        vars(self)["latent_flow"] = OTFlow.from_potential(
            self.potential, tolerance=self.tolerance, max_steps=self.max_steps, backend=self.backend
        )
        self.encoder = self._create_encoder(
            *(self.columns, self.context_columns),
            *(self.layout, self.scale, self.context_scale, self.warp),
            *(self.backend, self.schema, self.context_schema, self.numeric_only),
        )

    def _create_encoder(self, *arguments: Any) -> TableEncoder:
        if (network := self._get_context_network()) is not None:
            return ConditionedEncoder(*arguments, network=network)
        return TableEncoder(*arguments)

    def _get_context_network(self) -> ContextNetwork | None:
        return self.conditioner if self.description.has_context_network else None

    @property
    def schema(self) -> TableSchema:
        return self.description.schema.rename_columns(self.columns)

    @property
    def context_schema(self) -> TableSchema:
        return self.description.context_schema.rename_columns(self.context_columns)

    @property
    def numeric_only(self) -> bool:
        """Whether the model is that of `fit(numeric_only=True)`, as in every version 1 file."""
        return self.description.numeric_only

    @property
    def categories(self) -> dict[str, list[str]]:
        """The labels of each text column, in the order of their codes."""
        return self.schema.get_labels()

    @property
    def context_categories(self) -> dict[str, list[str]]:
        """`categories`, for the context."""
        return self.context_schema.get_labels()

    @property
    def discrete_columns(self) -> list[str]:
        """The names of the columns that are modelled as categories, numeric ones included."""
        selected, fields = self.layout.selected_indices.tolist(), self.description.fields
        positions = [i for field in fields if field.kind != "continuous" for i in field.columns]
        return [self.columns[selected[position]] for position in sorted(positions)]

    @property
    def unseen_log_prob(self) -> float:
        """The log-probability of a category, or of a blank, that its column never had."""
        return -math.log(self.history.training_rows + self.history.validation_rows + 1)

    def split_rows(self, row_count: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the indices of the training rows and of the validation rows of the fitted table.

        The result is None if `fit` did not use `row_count` rows, if they had unequal weights, or if
        the file has no seed.
        """
        history, seed = self.history, self.description.seed
        if seed is None or row_count != history.training_rows + history.validation_rows:
            return None
        indices, _ = shuffle_rows(row_count, seed)
        return indices[history.validation_rows :], indices[: history.validation_rows]

    def sample(
        self,
        shape: Sequence[int] = (),
        context: Tensor | None = None,
        steps: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`OTFlow.sample`, rounded to the columns' grids and within their observed signs."""
        x, selection = super().sample(shape, context, steps, generator), self.layout
        can_violate = selection.has_dependent_columns() and selection.sample_limits is not None
        if not (can_violate and can_read_values(x)):
            return x
        # A dependent column cannot be reflected without breaking its formula.
        _, contexts = self.encoder.convert_rows(x, context, "x", x.shape[-1])
        for _ in range(_MAX_REDRAWS):
            if not (count := int((is_negative := selection.violates_dependent_signs(x)).sum())):
                break
            if self.context_columns:
                x[is_negative] = super().sample((), contexts[is_negative], steps, generator)
            else:
                x[is_negative] = super().sample((count,), None, steps, generator)
        return x

    def sample_frame(
        self, n: int, context: Any = None, *, generator: torch.Generator | None = None
    ) -> Any:
        """Return a data frame of `n` samples, with the table's labels, dtypes and blanks.

        With `context`, there are `n` consecutive samples for each of its rows.
        """
        x = self.sample((check_count("n", n, 0, 2**63 - 1),), context, generator=generator)
        rows = x.movedim(0, -2).flatten(0, -2)
        return self.schema.decode_matrix(rows.double().numpy(force=True))

    def impute(
        self,
        data: Any,
        context: Any = None,
        *,
        method: str = "draw",
        candidates: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Return a copy of `data` with its blanks filled, given the other values of each row.

        Args:
            data: A data frame, an array or a tensor. Columns that the model lacks are copied.
            method: "draw" for a sample, or "mean" for the conditional mean of each number and the
                most probable level of each category.
            candidates: The number of completions of each row that the model weights. The
                default is 128, or at least two for each level of the largest category.
            generator: The source of a draw's randomness.
        """
        sampler = self._create_sampler(self.training_steps)
        return impute_table(sampler, data, context, method, candidates, generator)

    def log_prob_missing(self, x: Any, context: Any = None) -> Tensor:
        """Return the log-probability that exactly the blank cells of each row are blank.

        Its sum with `log_prob` is the log-density of the whole row, blanks included.
        """
        x, _ = self.encoder.convert_data(x, context)
        return self.unseen_log_prob * x.isnan().double().sum(-1)

    def loss(
        self,
        x: Tensor,
        context: Tensor | None = None,
        steps: int | None = None,
        likelihood_weight: float = 100.0,
        hjb_weight: float = 15.0,
        *,
        trace: str = "random",
        nodes: int | None = None,
        weights: Any = None,
    ) -> Tensor:
        """`OTFlow.loss`, by default with `training_steps`. It adds no dequantization noise."""
        x, context = self.encoder.convert_data(x, context)
        if weights is not None:
            weights = convert_row_weights(weights, x.shape[:-1], "weights")
            x, context = (replace_zero_weight_rows(flatten_rows(t), weights) for t in (x, context))
        y, context, logdet = self.encoder.encode_rows(x, context, self.potential.A.dtype)
        steps = self.training_steps if steps is None else steps
        loss = self.latent_flow.loss(
            y,
            context,
            steps,
            likelihood_weight,
            hjb_weight,
            trace=trace,
            nodes=nodes,
            weights=weights,
        )
        return loss - likelihood_weight * compute_weighted_mean(logdet, weights)

    @torch.no_grad()
    def calibrate_steps(
        self, x: Tensor, context: Tensor | None = None, *, sampling: bool = False
    ) -> int:
        """`OTFlow.calibrate_steps`, ignoring rows with missing values or with zero density."""
        y, context, logdet = self.encoder.encode(x, context, self.potential.A.dtype)
        is_valid = logdet.isfinite()
        context = None if context is None else context[is_valid]
        return self.latent_flow.calibrate_steps(y[is_valid], context, sampling=sampling)

    def save(self, path: AnyPath) -> None:
        """`OTFlow.save`, including the encoder, the column names, the notes and the history."""
        write_model(path, pack_fitted_flow(self))

    def _get_encoder(self) -> TableEncoder:
        return self.encoder

    def _solve(
        self,
        start: Tensor,
        context: Tensor | None,
        steps: int | None,
        to_noise: bool,
        return_logdet: bool = True,
        add_base_log_prob: bool = False,
    ) -> Any:
        if not to_noise:
            x, logdet = self._map_to_data(start, context, steps, return_logdet)
            return x.to(self.data_dtype), logdet.to(self.data_dtype) if return_logdet else None
        x, context = self.encoder.convert_data(start, context)
        z, logdet = self._map_to_noise(x, context, steps, add_base_log_prob)
        if add_base_log_prob and not self.description.numeric_only:
            logdet = self._integrate_blanks(x, context, steps, logdet)
        return z, logdet.float() if x.dtype == torch.float32 else logdet

    def _map_to_noise(
        self, x: Tensor, context: Tensor, steps: int | None, add_base_log_prob: bool
    ) -> tuple[Any, Tensor]:
        """`_solve` for the results of `convert_data`."""
        y, latent_context, encoder_logdet = self.encoder.encode_rows(
            x, context, self.potential.A.dtype
        )
        z, logdet = self.latent_flow._solve(y, latent_context, steps, True, True, add_base_log_prob)
        return z, add_encoder_logdet(logdet, encoder_logdet)

    def _map_to_data(
        self, z: Any, context: Any, steps: int | None, return_logdet: bool
    ) -> tuple[Tensor, Any]:
        encoder, dtype = self.encoder, self.potential.A.dtype
        z, context = encoder.convert_rows(z, context, "z", self.potential.features)
        latent_context, decode = encoder.prepare_decode(context, dtype)
        y, logdet = self.latent_flow._solve(
            z.to(dtype), latent_context, steps, False, return_logdet
        )
        x, decoder_logdet = decode(y)
        return x, logdet + decoder_logdet if return_logdet else None

    def _integrate_blanks(
        self, x: Tensor, context: Tensor, steps: int | None, log_prob: Tensor
    ) -> Tensor:
        """Replace the NaN scores that blanks and unseen categories cause."""
        if not (can_read_values(log_prob) and (is_nan := log_prob.isnan()).any()):
            return log_prob
        sampler, x = self._create_sampler(steps), x.double()
        is_incomplete = is_nan.clone()
        is_incomplete[is_nan] = sampler.find_incomplete_rows(x[is_nan], context[is_nan])
        if not is_incomplete.any():
            return log_prob
        rows = x[is_incomplete], context[is_incomplete]
        estimates = sampler.estimate_log_prob(*rows, self.unseen_log_prob)
        return log_prob.masked_scatter(is_incomplete, estimates)

    def _create_sampler(self, steps: int | None) -> ImportanceSampler:
        return ImportanceSampler(
            self.encoder, lambda x, c: self._map_to_noise(x, c, steps, True)[1]
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        record_metadata(destination, prefix, columns=[[*self.columns], [*self.context_columns]])
        if levels := self.description.list_levels():
            record_metadata(destination, prefix, levels=levels)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *arguments: Any
    ) -> None:
        """Check the column order and the levels, which the tensors depend on."""
        if metadata.get("levels", levels := self.description.list_levels()) != levels:
            raise RuntimeError("the state_dict has other categories or point masses than the model")
        keys = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
        has_network = any(key.endswith("conditioner.output") for key in keys)
        if "layout.kept" in keys and self.description.has_context_network and not has_network:
            raise RuntimeError(
                "the state_dict has no context network; load it into the result of "
                "fit(..., context_network=False)"
            )
        own_groups = self.columns, self.context_columns
        for saved, own in zip(metadata.get("columns", own_groups), own_groups, strict=True):
            shared = set(saved) & set(own)
            if any(a != b and {a, b} & shared for a, b in zip(saved, own, strict=False)):
                raise RuntimeError(
                    f"the state_dict has the columns {format_names(saved)}, but the model has "
                    f"{format_names(own)}; their order must be the same"
                )
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)


def get_encoder_tensors(flow: FittedFlow) -> dict[str, Tensor]:
    return {key: t for key, t in flow.state_dict().items() if not key.startswith("potential.")}


def pack_fitted_flow(flow: FittedFlow, run_id: str | None = None) -> ModelRecord:
    """Return the content of the model file of `flow`. Only a checkpoint has a `run_id`."""
    metadata = FitMetadata(
        columns=flow.columns,
        context_columns=flow.context_columns,
        notes=flow.notes,
        history=flow.history,
        training_steps=flow.training_steps,
        data_dtype_name=str(flow.data_dtype).removeprefix("torch."),
        is_bounded=flow.encoder.standardizer.is_bounded,
        knot_count=flow.encoder.learned_transform.radial.knots.shape[1],
        table=flow.description,
    )
    settings = SolverSettings(flow.tolerance, flow.max_steps)
    return ModelRecord(
        flow.potential, settings, metadata.to_dict(), get_encoder_tensors(flow), run_id
    )
