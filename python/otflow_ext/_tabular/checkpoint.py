"""A checkpoint: a model file with the best weights so far, and a training state file."""

import hashlib
import io
import os
import pickle
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from otflow_ext._models.model_file import read_model, write_model
from otflow_ext._serialization.container import read_container, write_container
from otflow_ext._serialization.schema import Schema
from otflow_ext._tabular.default_sizes import FitSizes
from otflow_ext._tabular.fitted_flow import FittedFlow, pack_fitted_flow
from otflow_ext._tabular.flow_file import unpack_fitted_flow
from otflow_ext._tabular.preprocessing.columns import Table
from otflow_ext._tabular.training_state import TrainingState
from otflow_ext._utils.arrays import TEXT_NOTE
from otflow_ext._utils.atomic_write import AnyPath, check_writable
from otflow_ext._utils.errors import InputValueError, wrap_file_errors

STATE_FORMAT = "otflow_ext.TrainingState"

_VERSION_1_STATE_KEY = "training_state"  # a tensor in the model file, with `torch.save`'s bytes
_TENSOR_TAG = "$tensor"
_LEGACY_BATCH_SIZE = 256  # the default of the releases whose files have no "batch_size"

type Grids = dict[str, tuple[float, float]]  # (step, origin) by column name


class _StateFile(NamedTuple):
    run_id: str  # also in the model file, to pair the two
    fingerprint: str
    state: dict[str, Any]  # `TrainingState.to_dict`
    version_1_grids: Grids | None  # only for a fit that began in format version 1
    batch_size: int  # as in the fingerprint


_STATE_FILE_SCHEMA = Schema(
    _StateFile,
    {key: key for key in ("run_id", "fingerprint", "state", "version_1_grids", "batch_size")},
)


class Version1Columns(NamedTuple):
    """The columns of a fit that began in format version 1, which read `$5` and Decimal as text."""

    names: list[str]
    notes: list[str]

    def is_text(self, name: str) -> bool:
        """Whether the fit left `name` out as text. A note lists only the first few names."""
        return name not in self.names and any(
            note.startswith(TEXT_NOTE) and (repr(name) in note or note.endswith(" more"))
            for note in self.notes
        )


class SavedSettings(NamedTuple):
    """What a resumed fit takes from its checkpoint before it reads the table."""

    sizes: FitSizes
    numeric_only: bool
    has_context_network: bool
    sharp_bound_columns: list[int]
    version_1_columns: Version1Columns | None  # None if the fit began in a later format


def read_saved_settings(path: AnyPath) -> SavedSettings | None:
    """Returns None if there is no checkpoint at `path`."""
    if not os.path.isfile(path):
        return None
    flow, state_file = _read_checkpoint(path)
    columns = Version1Columns(flow.columns + flow.context_columns, flow.notes)
    return SavedSettings(
        FitSizes(flow.potential.hidden, state_file.batch_size),
        flow.numeric_only,
        flow.description.has_context_network,
        flow.description.sharp_bound_columns,
        None if state_file.version_1_grids is None else columns,
    )


def get_state_path(model_path: AnyPath) -> Path:
    return Path(f"{Path(model_path).resolve()}.training-state")


def compute_fingerprint(
    table: Table,
    seed: int,
    hidden: int,
    layers: int,
    batch_size: int,
    learning_rate: float,
    validation_rows: int,
) -> str:
    """Hashes the inputs of a fit. Checkpoints hold the digest, so its encoding must not change."""
    settings = seed, (hidden, layers), batch_size, learning_rate, validation_rows
    header = table.x.shape, table.names, table.context_names, settings
    digest = hashlib.sha256(repr(header).encode())
    if levels := table.description.list_levels():
        digest.update(repr(levels).encode())
    for matrix in (table.x, table.context, table.selection.bounds.numpy()):
        digest.update(np.ascontiguousarray(matrix).data if matrix.size else b"")
    if table.weights is not None:
        digest.update(table.weights.values.tobytes())
    if table.description.has_context_network:
        digest.update(b"context_network")
    if table.embedded_context is not None:
        digest.update(table.embedded_context.compute_digest())
    return digest.hexdigest()


class Checkpoint:
    """Reads and writes the two files of one fit. The constructor modifies neither."""

    def __init__(self, path: AnyPath, fingerprint: str, batch_size: int, resume: bool) -> None:
        self.path, self.state_path = path, get_state_path(path)
        self.fingerprint, self.batch_size = fingerprint, batch_size
        check_writable(path)
        check_writable(self.state_path)
        self.run_id = secrets.token_hex(16)
        self.state: TrainingState | None = None  # the saved state, and then the latest snapshot
        self.version_1_grids: Grids | None = None
        self.has_trained_model = False
        self.has_unrelated_file = os.path.exists(path) and not resume
        if os.path.exists(path) and resume:
            flow, state_file = _read_checkpoint(path)
            with wrap_file_errors("load", path):
                if state_file.fingerprint != fingerprint:
                    raise InputValueError(
                        "it is the checkpoint of a fit with other data or settings; remove it, "
                        "or choose another path"
                    )
                self.state = TrainingState.from_dict(state_file.state)
            self.run_id, self.version_1_grids = state_file.run_id, state_file.version_1_grids
            self.has_trained_model = flow.history.best > 0

    def write_files(self, flow: FittedFlow, *, is_finished: bool = False) -> bool:
        """Writes `flow` and `state`. Returns False, and writes neither, if that would lose data.

        An untrained `flow` never replaces trained weights of this fit. It replaces an unrelated
        file only if training `is_finished`.
        """
        is_trained = flow.history.best > 0
        is_protected = self.has_trained_model or (self.has_unrelated_file and not is_finished)
        if is_protected and not is_trained:
            return False
        # A crash between the writes must leave a pair that resumes. So the state is written first,
        # unless the existing state file belongs to an unrelated model that is still at `path`.
        if not self.has_unrelated_file:
            self._write_state()
        write_model(self.path, pack_fitted_flow(flow, self.run_id))
        if self.has_unrelated_file:
            self._write_state()
        self.has_trained_model, self.has_unrelated_file = is_trained, False
        return True

    def _write_state(self) -> None:
        assert self.state is not None
        tensors: dict[str, Tensor] = {}
        state = _extract_tensors(self.state.to_dict(), "state", tensors)
        metadata = _STATE_FILE_SCHEMA.to_dict(
            _StateFile(self.run_id, self.fingerprint, state, self.version_1_grids, self.batch_size)
        )
        write_container(self.state_path, STATE_FORMAT, metadata, tensors, mode_source=self.path)


def _read_checkpoint(path: AnyPath) -> tuple[FittedFlow, _StateFile]:
    """Returns the model at `path` and its training state, from either format version."""
    with wrap_file_errors("load", path, TypeError, ValueError):
        record = read_model(path)
        if record.run_id is None and _VERSION_1_STATE_KEY not in record.fit_tensors:
            raise InputValueError("it is a model, but has no training state to resume from")
        flow = unpack_fitted_flow(record)
        if record.run_id is not None:
            return flow, _read_state_file(get_state_path(path), record.run_id)
        return flow, _migrate_version_1_state(record.fit_tensors[_VERSION_1_STATE_KEY], flow)


def _read_state_file(state_path: Path, run_id: str) -> _StateFile:
    if not state_path.exists():
        raise InputValueError(f"its training state {state_path} is missing, so it cannot resume")
    with wrap_file_errors("load", state_path, TypeError, ValueError):
        container = read_container(state_path, STATE_FORMAT, "a training state")
        state_file = _decode_state_file(container.metadata)
    if state_file.run_id != run_id:
        raise InputValueError(f"the training state {state_path} belongs to another fit")
    return state_file._replace(state=_restore_tensors(state_file.state, container.tensors))


def _migrate_version_1_state(state_bytes: Tensor, flow: FittedFlow) -> _StateFile:
    """Decodes `state_bytes`, and adds a new run ID and the grids that `flow` was trained with."""
    try:
        saved = torch.load(io.BytesIO(state_bytes.numpy().tobytes()), "cpu", weights_only=True)
    except (RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise InputValueError("its training state is damaged") from error
    grids = flow.encoder.column_selection.get_grids(flow.columns)
    additions = {"run_id": secrets.token_hex(16), "version_1_grids": grids}
    return _decode_state_file(saved | additions)


def _decode_state_file(saved: dict[str, Any]) -> _StateFile:
    return _STATE_FILE_SCHEMA.from_dict({"batch_size": _LEGACY_BATCH_SIZE} | saved)


def _extract_tensors(tree: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Returns `tree` with each tensor replaced by a reference, and adds those to `tensors`."""
    if isinstance(tree, Tensor):
        # The stride order affects the rounding of matrix products, and resuming must be exact.
        order = sorted(range(tree.ndim), key=tree.stride, reverse=True)
        tensors[name] = tree.permute(order)
        return {_TENSOR_TAG: name, "order": order}
    if isinstance(tree, dict):
        return {key: _extract_tensors(item, f"{name}/{key}", tensors) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [_extract_tensors(item, f"{name}/{i}", tensors) for i, item in enumerate(tree)]
    return tree


def _restore_tensors(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """Inverts `_extract_tensors`."""
    if isinstance(tree, list):
        return [_restore_tensors(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if _TENSOR_TAG in tree:
        return tensors[tree[_TENSOR_TAG]].permute(np.argsort(tree["order"]).tolist())
    # JSON converts the parameter indices in the optimizer's state to strings.
    return {
        int(key) if key.isdigit() else key: _restore_tensors(item, tensors)
        for key, item in tree.items()
    }
