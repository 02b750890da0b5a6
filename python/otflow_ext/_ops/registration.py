"""Combines a kernel, its adjoint and its reference into one differentiable operator.

Eager calls go through an `autograd.Function`, which has the least overhead. Compilers and tracers
see `torch.ops.otflow_ext.*`. The reference handles what the adjoint cannot: `torch.func`, forward
mode, second derivatives and ONNX export.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from otflow_ext._ops import schema
from otflow_ext._ops.types import Gradients, Inputs, Shape, TapeLevel
from otflow_ext._utils.autograd import recompute_gradients
from otflow_ext._utils.torch_compat import (
    disable_autocast,
    has_storage,
    is_traced,
    needs_reference,
    requires_gradient,
)

_LIBRARY = torch.library.Library("otflow_ext", "DEF")


def flatten_inputs(inputs: Inputs | Gradients) -> list[Tensor | None]:
    """Return the tensors of `inputs` as the flat list that autograd needs."""
    return [inputs.x, inputs.context, inputs.times, *inputs.weights]


def unflatten_inputs(tensors: Sequence[Any]) -> Inputs:
    """Invert `flatten_inputs`."""
    x, context, times, *weights = tensors
    return Inputs(x, context, times, weights)


def needs_reference_backward(cotangents: Sequence[Tensor | None], traced: bool = False) -> bool:
    """Return whether a backward pass must use plain torch instead of an adjoint kernel."""
    # Cotangents that `vmap` has batched have no storage.
    is_batched = not traced and any(t is not None and not has_storage(t) for t in cotangents)
    return torch.is_grad_enabled() or is_batched or needs_reference()


def _replace_none(tensors: Sequence[Tensor | None], like: Tensor) -> list[Tensor]:
    """Replace None, which a torch operator cannot return, with an empty boolean tensor."""
    return [like.new_empty(0, dtype=torch.bool) if t is None else t for t in tensors]


def _restore_none(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Invert `_replace_none`."""
    return [None if t is None or t.dtype == torch.bool else t for t in tensors]


class Operator[Options, Result: tuple[Any, ...]](abc.ABC):
    """A differentiable function of `Inputs` and `Options`. Each instance registers itself."""

    name: ClassVar[str]
    options_type: Any
    result_type: Any
    schema_fields: ClassVar[Mapping[str, str]]  # from the schema's names to the fields of `Options`
    tape_fields: ClassVar[tuple[str, ...]]  # the fields of `Result` that `backward` reads
    tags: ClassVar[tuple[torch.Tag, ...]] = ()

    @abc.abstractmethod
    def forward(self, inputs: Inputs, options: Options, level: TapeLevel) -> Result:
        """Run the kernel, and save at most `level` for `backward`."""

    @abc.abstractmethod
    def backward(
        self, inputs: Inputs, options: Options, tape: Result, cotangents: Result
    ) -> Gradients:
        """Run the adjoint kernel. `tape` has only `tape_fields`; a cotangent of None is zero."""

    @abc.abstractmethod
    def compute_reference(self, inputs: Inputs, options: Options, tape: Result | None) -> Result:
        """Compute the differentiable fields of the result in plain torch."""

    @abc.abstractmethod
    def get_shapes(self, inputs: Inputs, options: Options, level: TapeLevel) -> Mapping[str, Shape]:
        """Return the shape of each tensor that `forward` returns; the row count may be symbolic."""

    def __init__(self) -> None:
        # A traced call would give any other field its default.
        encoded_fields = {*self.schema_fields.values(), "masked"}
        assert set(self.options_type._fields) - {"return_z"} <= encoded_fields
        self._torch_ops = _TorchOps(self, masked=False), _TorchOps(self, masked=True)

    def apply(self, inputs: Inputs, options: Options, fused: bool = True) -> Result:
        """Evaluate the operator, on the kernels if `fused` and torch's current modes allow it."""
        if not fused or needs_reference():
            return self._run_reference(inputs, options, None)
        # Testing grad mode first skips building the list in inference.
        needs_tape = torch.is_grad_enabled() and requires_gradient(flatten_inputs(inputs))
        if not is_traced(inputs.x):
            if not needs_tape:
                return self.forward(inputs, options, TapeLevel.NONE)
            return self.result_type(*_EagerFunction.apply(self, options, *flatten_inputs(inputs)))
        # No activation cache: its use depends on the row count, which may be symbolic here.
        needs_tape = needs_tape and not torch.compiler.is_exporting()
        level = TapeLevel.POSITIONS if needs_tape else TapeLevel.NONE
        arguments = schema.encode_options(options, self.schema_fields)
        outputs = self._get_torch_ops(options).forward_op(*inputs, level.value, *arguments)
        return self.result_type(*_restore_none(outputs))

    def save_for_backward(self, ctx: Any, inputs: Inputs, options: Options, result: Result) -> None:
        """Store in the autograd context `ctx` what `compute_gradients` reads."""
        ctx.set_materialize_grads(False)
        tape = [getattr(result, field) for field in self.tape_fields]
        ctx.save_for_backward(*tape, *flatten_inputs(inputs))
        ctx.operator, ctx.options = self, options

    def compute_gradients(
        self, ctx: Any, cotangents: Sequence[Tensor | None], traced: bool
    ) -> Sequence[Tensor | None]:
        """Return the gradients of the flattened inputs of the call that `ctx` saved."""
        saved = ctx.saved_tensors  # Under activation checkpointing this can be read only once.
        tape, tensors = saved[: len(self.tape_fields)], saved[len(self.tape_fields) :]
        inputs, options = unflatten_inputs(tensors), ctx.options
        if needs_reference_backward(cotangents, traced):
            return recompute_gradients(
                lambda views: self._run_reference(
                    unflatten_inputs(views), options, self._make_tape(tape)
                ),
                tensors,
                cotangents,
            )
        if not traced:
            return self.run_backward(inputs, options, tape, cotangents)
        arguments = schema.encode_options(options, self.schema_fields)
        backward_op = self._get_torch_ops(options).backward_op
        gradients = backward_op(*inputs, list(tape), list(cotangents), *arguments)
        return [
            gradient if tensor is not None and tensor.requires_grad else None
            for gradient, tensor in zip(_restore_none(gradients), tensors, strict=True)
        ]

    def run_backward(
        self,
        inputs: Inputs,
        options: Options,
        tape: Sequence[Tensor | None],
        cotangents: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """Call `backward` with flat lists, and return the gradients of the flattened inputs."""
        named_cotangents = self.result_type(*cotangents)
        return flatten_inputs(
            self.backward(inputs, options, self._make_tape(tape), named_cotangents)
        )

    def _run_reference(self, inputs: Inputs, options: Options, tape: Result | None) -> Result:
        with disable_autocast(inputs.x):
            return self.compute_reference(inputs, options, tape)

    def _get_torch_ops(self, options: Any) -> "_TorchOps":
        return self._torch_ops[1 if options.masked else 0]

    def _make_tape(self, tensors: Sequence[Tensor | None]) -> Result:
        # torch.compile's disk cache outlives an upgrade, so a graph may pass only the first fields.
        saved = dict(zip(self.tape_fields, tensors, strict=False))
        return self.result_type(*map(saved.get, self.result_type._fields))


class _TorchOps:
    """The forward and backward entries of `torch.ops.otflow_ext` for one value of `masked`."""

    def __init__(self, operator: Operator[Any, Any], masked: bool) -> None:
        self.operator, self.masked = operator, masked
        name = operator.name + (schema.MASKED_SUFFIX if masked else "")
        self.forward_op = self._define(
            name, schema.FORWARD_SCHEMA, self._run_forward_op, self._fake_forward_op
        )
        self.backward_op = self._define(
            f"{name}_backward",
            schema.BACKWARD_SCHEMA,
            self._run_backward_op,
            self._fake_backward_op,
        )
        torch.library.register_autograd(
            self.forward_op, self._differentiate_op, setup_context=self._set_up_op, lib=_LIBRARY
        )

    def _define(
        self, name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]
    ) -> Any:
        _LIBRARY.define(name + signature, tags=self.operator.tags)
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"otflow_ext::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.otflow_ext, name).default

    def _decode_options(self, arguments: Sequence[Any]) -> Any:
        fields = schema.decode_options(arguments, self.operator.schema_fields)
        return self.operator.options_type(**fields, masked=self.masked)

    def _decode_forward(self, arguments: Sequence[Any]) -> tuple[Inputs, Any, TapeLevel]:
        x, context, times, weights, level, *options = arguments
        return Inputs(x, context, times, weights), self._decode_options(options), TapeLevel(level)

    def _run_forward_op(self, *arguments: Any) -> list[Tensor]:
        inputs, options, level = self._decode_forward(arguments)
        return _replace_none(self.operator.forward(inputs, options, level), inputs.x)

    def _fake_forward_op(self, *arguments: Any) -> list[Tensor]:
        inputs, options, level = self._decode_forward(arguments)
        shapes_by_field = self.operator.get_shapes(inputs, options, level)
        shapes = map(shapes_by_field.get, self.operator.result_type._fields)
        return _replace_none([s if s is None else inputs.x.new_empty(s) for s in shapes], inputs.x)

    def _run_backward_op(self, *arguments: Any) -> list[Tensor]:
        x, context, times, weights, tape, cotangents, *options = arguments
        inputs = Inputs(x, context, times, weights)
        gradients = self.operator.run_backward(
            inputs, self._decode_options(options), _restore_none(tape), _restore_none(cotangents)
        )
        return _replace_none(gradients, x)

    def _fake_backward_op(self, *arguments: Any) -> list[Tensor]:
        x, context, times, weights, *_ = arguments
        # The times of `derivatives` have a gradient, and the 2-D fractions of random nodes do not.
        inputs = Inputs(x, context, None if times is None or times.ndim == 2 else times, weights)
        return _replace_none(
            [t if t is None else x.new_empty(t.shape) for t in flatten_inputs(inputs)], x
        )

    def _set_up_op(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        named_inputs, options, _ = self._decode_forward(inputs)
        result = self.operator.result_type(*_restore_none(output))
        self.operator.save_for_backward(ctx, named_inputs, options, result)

    def _differentiate_op(self, ctx: Any, cotangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
        gradients = unflatten_inputs(self.operator.compute_gradients(ctx, cotangents, traced=True))
        option_count = len(schema.encode_options(ctx.options, self.operator.schema_fields))
        return *gradients, None, *[None] * option_count


class _EagerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator[Any, Any], options: Any, *tensors: Any) -> Any:
        inputs = unflatten_inputs(tensors)
        result = operator.forward(inputs, options, TapeLevel.ACTIVATIONS)
        operator.save_for_backward(ctx, inputs, options, result)
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return None, None, *ctx.operator.compute_gradients(ctx, cotangents, traced=False)
