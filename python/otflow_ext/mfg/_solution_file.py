"""Reads and writes the solution file. docs/file-formats.md describes its keys."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from otflow_ext._models.potential import Potential
from otflow_ext._serialization.container import read_container, write_container
from otflow_ext._serialization.schema import Schema
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.validation import check_positive
from otflow_ext.mfg._dilation import Dilation
from otflow_ext.mfg._evaluation import Estimate, SimulatedObjective
from otflow_ext.mfg._trainer import StepCheck
from otflow_ext.mfg._value_network import ValueNetwork

FORMAT = "otflow_ext.mfg.Solution"


class Status(NamedTuple):
    converged: bool | None  # None for format version 1, which has no status
    warnings: list[str]


class SolutionState(NamedTuple):
    """Everything that a solution file holds."""

    network: ValueNetwork
    initial: Distribution | None
    estimate: Estimate
    step_checks: list[StepCheck]
    status: Status
    simulation: SimulatedObjective | None = None  # None without diffusion


_ESTIMATE_SCHEMA = Schema(
    Estimate, {key: key for key in ("objective", "standard_error", "parts", "hjb_residual")}
)
_STEP_CHECK_SCHEMA = Schema(
    StepCheck, {key: key for key in ("iteration", "steps", "coarse", "fine")}
)
_STATUS_SCHEMA = Schema(Status, {"converged": "converged", "warnings": "warnings"})
_DILATION_SCHEMA = Schema(Dilation, {key: key for key in ("contraction", "spreading")})
_SIMULATION_SCHEMA = Schema(
    SimulatedObjective, {key: key for key in ("objective", "standard_error")}
)
_CENTER_KEY, _DRIFT_KEY = "centre", "drift"
_POTENTIAL_PREFIX, _DENSITY_PREFIX = "potential.", "log_density."
# The tensors of a `TimeQuadratic` follow a potential's prefix, so that a release without that term
# refuses the file instead of ignoring them.
_TIME_PREFIX = "time."
# The classes of `torch.distributions` that a file can hold, with their constructors' arguments.
_FAMILY_ARGUMENTS = {
    "Beta": ("concentration1", "concentration0"),
    "Categorical": ("logits",),
    "Gamma": ("concentration", "rate"),
    "Independent": ("base_distribution", "reinterpreted_batch_ndims"),
    "Laplace": ("loc", "scale"),
    "LogNormal": ("loc", "scale"),
    "MixtureSameFamily": ("mixture_distribution", "component_distribution"),
    "MultivariateNormal": ("loc", "scale_tril"),
    "Normal": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "Uniform": ("low", "high"),
}


def write_solution(path: AnyPath, state: SolutionState) -> None:
    """Write `state` to `path`, and warn if its initial density has an unsupported family."""
    network, unsupported_family = state.network, None
    tensors: dict[str, Tensor] = {}
    try:
        initial = _encode_distribution(state.initial, "initial", tensors)
    except LookupError as error:
        initial, tensors, unsupported_family = None, {}, str(error)
    tensors |= _encode_weights(network, _POTENTIAL_PREFIX)
    tensors[_CENTER_KEY] = network.center
    if network.drift is not None:
        tensors[_DRIFT_KEY] = network.drift
    header = {
        "scale": network.scale,
        "duration": network.duration,
        "transport_weight": network.transport_weight,
        "initial": initial,
        "estimate": _ESTIMATE_SCHEMA.to_dict(state.estimate),
        "audits": [*map(_STEP_CHECK_SCHEMA.to_list, state.step_checks)],
        "status": _STATUS_SCHEMA.to_dict(state.status),
    }
    if network.density_network is not None:
        assert state.simulation is not None
        tensors |= _encode_weights(network.density_network, _DENSITY_PREFIX)
        header["diffusion"] = network.diffusion
        header["dilation"] = _DILATION_SCHEMA.to_dict(network.dilation)
        header["simulation"] = _SIMULATION_SCHEMA.to_dict(state.simulation)
    write_container(path, FORMAT, {"solution": header}, tensors)
    if unsupported_family:
        warnings.warn(
            f"{path} was saved without the initial density, because the file cannot hold a "
            f"{unsupported_family}; log_density and trajectories need mfg.load(path, initial=...)",
            stacklevel=3,
        )


def read_solution(path: AnyPath) -> SolutionState:
    version, metadata, tensors = read_container(path, FORMAT, "the solution of a mean field game")
    header = metadata["solution"]
    potential, time_weights = _decode_weights(tensors, _POTENTIAL_PREFIX)
    center = _read_vector(tensors, _CENTER_KEY, potential)
    scale, duration, transport_weight = (
        check_positive(key, header[key]) for key in ("scale", "duration", "transport_weight")
    )
    network, simulation = ValueNetwork(potential, center, scale, duration, transport_weight), None
    if time_weights or "diffusion" in header:
        network.add_time_terms(_read_vector(tensors, _DRIFT_KEY, potential))
        _load_time_quadratic(network, time_weights)
    if "diffusion" in header:
        density_potential, time_weights = _decode_weights(tensors, _DENSITY_PREFIX)
        if density_potential.features != potential.features:
            raise InputValueError(f"{_DENSITY_PREFIX}A must have shape {tuple(potential.A.shape)}")
        diffusion = check_positive("diffusion", header["diffusion"])
        dilation = _DILATION_SCHEMA.from_dict(header["dilation"])
        check_positive("spreading", dilation.spreading)
        check_positive("1 + contraction", 1 + dilation.contraction)
        density_network = network.add_diffusion(diffusion, dilation, density_potential.to(center))
        _load_time_quadratic(density_network, time_weights)
        simulation = _SIMULATION_SCHEMA.from_dict(header["simulation"])
    return SolutionState(
        network,
        _decode_distribution(header["initial"], tensors),
        _ESTIMATE_SCHEMA.from_dict(header["estimate"]),
        [*map(_STEP_CHECK_SCHEMA.from_list, header["audits"])],
        _STATUS_SCHEMA.from_dict(header["status"]) if version > 1 else Status(None, []),
        simulation,
    )


def _encode_weights(network: ValueNetwork, prefix: str) -> dict[str, Tensor]:
    tensors = network.potential.state_dict(prefix=prefix)
    if network.time_quadratic is not None:
        tensors |= network.time_quadratic.state_dict(prefix=prefix + _TIME_PREFIX)
    return tensors


def _decode_weights(tensors: dict[str, Tensor], prefix: str) -> tuple[Potential, dict[str, Tensor]]:
    """Return the potential under `prefix`, and the tensors of its `TimeQuadratic`, if any."""
    weights = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
    time_keys = [key for key in weights if key.startswith(_TIME_PREFIX)]
    time_weights = {key.removeprefix(_TIME_PREFIX): weights.pop(key) for key in time_keys}
    return Potential.from_published(weights, quadratic="full"), time_weights


def _read_vector(tensors: dict[str, Tensor], key: str, potential: Potential) -> Tensor:
    if tensors[key].shape != (shape := (potential.features,)):
        raise InputValueError(f"{key} must have shape {shape}; got {tuple(tensors[key].shape)}")
    return tensors[key].to(potential.A)


def _load_time_quadratic(network: ValueNetwork, weights: dict[str, Tensor]) -> None:
    assert network.time_quadratic is not None
    try:
        network.time_quadratic.load_state_dict(weights)
    except RuntimeError as error:
        raise InputValueError(" ".join(str(error).split())) from error


def _encode_distribution(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Return a JSON tree whose strings are keys that this function adds to `tensors`.

    Raises `LookupError` with the name of an unsupported family.
    """
    if isinstance(value, Tensor):
        tensors[key] = value
        return key
    if value is None or isinstance(value, int):
        return value
    family = type(value).__name__
    if family not in _FAMILY_ARGUMENTS or type(value) is not getattr(torch.distributions, family):
        raise LookupError(family)
    tree = {"family": family}
    for name in _FAMILY_ARGUMENTS[family]:
        argument = getattr(value, "base_dist" if name == "base_distribution" else name)
        tree[name] = _encode_distribution(argument, f"{key}.{name}", tensors)
    return tree


def _decode_distribution(tree: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tensors[tree] if isinstance(tree, str) else tree
    names = _FAMILY_ARGUMENTS[tree["family"]]  # Only these keys of the file reach the constructor.
    arguments = {name: _decode_distribution(tree[name], tensors) for name in names}
    return getattr(torch.distributions, tree["family"])(**arguments)
