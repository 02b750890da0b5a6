"""The result of `fit(..., embedding=module)`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from otflow_ext._models.model_file import ModelRecord
from otflow_ext._tabular.embedding.module import ContextEmbedding, copy_module
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._utils.errors import InputValueError

_SETTINGS = ("tolerance", "max_steps", "backend", "training_steps")
_TENSOR_PREFIX = "embedding."
_DETACHED_METHODS = ("sample", "sample_frame", "impute", "calibrate_steps")


def _delegate_method(name: str) -> Callable[..., Any]:
    """Returns the method `name` of `FittedFlow`, with its argument `context` embedded first."""
    method = getattr(FittedFlow, name)
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call_method(self: "EmbeddedFlow", *arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(self, *arguments, **keywords)
        bound.apply_defaults()
        with torch.set_grad_enabled(torch.is_grad_enabled() and name not in _DETACHED_METHODS):
            bound.arguments["context"] = self.embed(bound.arguments["context"])
        return getattr(self.conditional_flow, name)(*bound.args[1:], **bound.kwargs)

    return call_method


class EmbeddedFlow(nn.Module):
    """A fitted flow whose context first passes through a trained copy of the user's module.

    It has the methods and the attributes of a `FittedFlow`. Their `context` has a batch shape,
    followed by the shape of one row of the training context.

    Attributes:
        embedding: The trained module.
        conditional_flow: The `FittedFlow` whose context is the result of `embed`.
    """

    def __init__(self, conditional_flow: FittedFlow) -> None:
        super().__init__()
        self.conditional_flow = conditional_flow

    @property
    def embedding(self) -> nn.Module:
        return self._get_wrapper().module

    def embed(self, context: Any) -> Tensor:
        """Return the standardized outputs of `embedding`, of shape (..., output count)."""
        return self._get_wrapper()(context)

    forward = _delegate_method("forward")
    inverse = _delegate_method("inverse")
    generate = _delegate_method("generate")
    log_prob = _delegate_method("log_prob")
    log_prob_missing = _delegate_method("log_prob_missing")
    sample = _delegate_method("sample")
    sample_frame = _delegate_method("sample_frame")
    rsample = _delegate_method("rsample")
    rsample_and_log_prob = _delegate_method("rsample_and_log_prob")
    impute = _delegate_method("impute")
    loss = _delegate_method("loss")
    distribution = _delegate_method("distribution")
    transform = _delegate_method("transform")
    calibrate_steps = _delegate_method("calibrate_steps")

    def __getattr__(self, name: str) -> Any:
        if name == "conditional_flow" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.conditional_flow, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            setattr(self.conditional_flow, name, value)
        else:
            super().__setattr__(name, value)

    def _get_wrapper(self) -> ContextEmbedding:
        assert self.conditional_flow.embedding is not None
        return self.conditional_flow.embedding


def wrap_flow(flow: FittedFlow) -> FittedFlow:
    """Returns the `EmbeddedFlow` of `flow`, typed as the class whose interface it has."""
    return cast(FittedFlow, EmbeddedFlow(flow).eval())


def attach_embedding(flow: FittedFlow, record: ModelRecord, module: Any) -> FittedFlow:
    """Returns `flow` with a copy of `module` that has the weights in `record`, its file."""
    input_shape = flow.description.embedded_shape
    assert input_shape is not None
    if module is None:
        raise InputValueError(
            "the model was fitted with an embedding, and a file holds only its weights; pass "
            "a module of the same architecture to Python's load(path, embedding=module)"
        )
    flow.embedding = ContextEmbedding(
        copy_module(module).cpu(), input_shape, len(flow.context_columns)
    )
    tensors = {
        key.removeprefix(_TENSOR_PREFIX): tensor
        for key, tensor in record.fit_tensors.items()
        if key.startswith(_TENSOR_PREFIX)
    }
    try:
        flow.embedding.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        raise InputValueError(f"embedding does not match the saved weights: {error}") from error
    return wrap_flow(flow)
