"""OT-Flow for PyTorch: continuous normalizing flows with an exact trace, on fused kernels."""

from importlib import metadata as _metadata
from typing import TYPE_CHECKING

from otflow_ext import mfg
from otflow_ext._io.load_model import load
from otflow_ext._io.onnx_export import export_onnx
from otflow_ext._models.flow import OTFlow
from otflow_ext._models.integrate import integrate
from otflow_ext._models.mmd import mmd
from otflow_ext._models.potential import Potential
from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._tabular.embedding.flow import EmbeddedFlow
from otflow_ext._tabular.fit import fit
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._training.step_controller import StepController
from otflow_ext._transport.fit import fit_transport
from otflow_ext._transport.transport import Transport
from otflow_ext._utils.errors import InputError
from otflow_ext._variational.fit import fit_log_density
from otflow_ext._variational.flow import VariationalFlow

__all__ = [
    "ConvergenceWarning",
    "EmbeddedFlow",
    "FittedFlow",
    "InputError",
    "OTFlow",
    "Potential",
    "StepController",
    "Transport",
    "VariationalFlow",
    "export_onnx",
    "fit",
    "fit_log_density",
    "fit_transport",
    "integrate",
    "load",
    "mfg",
    "mmd",
]

if TYPE_CHECKING:
    __version__: str
else:

    def __getattr__(name: str) -> str:
        """`__version__` is read on access, because finding the metadata searches `sys.path`."""
        if name == "__version__":
            return _metadata.version("otflow-ext")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
