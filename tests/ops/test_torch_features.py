"""Values and gradients under torch's compilers, transforms and modes."""

import copy
import functools
import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import otflow_ext as of
from otflow_ext._ops.adaptive_step import AdaptiveStepOperator
from otflow_ext._ops.derivatives import DerivativeOperator
from otflow_ext._ops.fixed_step import FixedStepOperator
from otflow_ext._ops.loss import LossOperator, compute_loss_and_log_prob
from otflow_ext._ops.reference import compute_normal_log_prob
from otflow_ext._ops.schema import encode_options
from otflow_ext._ops.types import (
    AdaptiveStepOptions,
    DerivativeOptions,
    FixedStepOptions,
    LossOptions,
)
from support import (
    assert_all_close,
    compute_values_and_gradients,
    make_flow,
    make_random_tensor,
    make_rows,
)

with_each_step_mode = pytest.mark.parametrize("steps", [None, 2])


class Scorer(torch.nn.Module):
    def __init__(self, steps, **keywords):
        super().__init__()
        self.flow, self.steps = make_flow(3, 6, 3, 2, **keywords), steps

    def forward(self, x, context):
        return self.flow.log_prob(x, context, self.steps)


def compute_results(function, model, row_count=5):
    return compute_values_and_gradients(
        function, model, *make_rows(model.flow.potential, row_count)
    )


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@with_each_step_mode
def test_compile_with_inductor(steps):
    model = Scorer(steps)
    compiled = torch.compile(model, fullgraph=True)
    for rows in (5, 9):
        assert_all_close(
            compute_results(compiled, model, rows), compute_results(model, model, rows)
        )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda flow, x, context: flow.loss(x, context),
        lambda flow, x, context: flow.inverse(x[None], context[:, None]),
        lambda flow, x, context: flow.rsample_and_log_prob((2,), context),
        lambda flow, x, context: flow.distribution(context).log_prob(x),
        lambda flow, x, context: flow.potential.derivatives(x, x[:, 0], context),
        lambda flow, x, context: of.integrate(flow.potential, x, 2, context=context, trace="rk4"),
        lambda flow, x, context: of.integrate(
            flow.potential, x, 1, 0, 1, context, backend="reference"
        ),
    ],
    ids=["loss", "inverse", "rsample", "distribution", "derivatives", "integrate", "reference"],
)
def test_every_entry_point_compiles_without_graph_break(call, dynamic):
    model = Scorer(None)

    def function(x, context):
        return call(model.flow, x, context)

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.manual_seed(0)
    actual = compute_results(compiled, model)
    torch.manual_seed(0)
    expected = compute_results(function, model)
    assert_all_close(actual, expected)


@with_each_step_mode
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(steps, strict, tmp_path):
    model, batch = Scorer(steps), {0: torch.export.Dim("batch")}
    example = make_rows(model.flow.potential, 4)
    program = torch.export.export(model, example, dynamic_shapes=(batch, batch), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    rows = make_rows(model.flow.potential, 7)
    actual, expected = exported(*rows), model(*rows)
    assert_all_close([actual], [expected])
    for name, parameter in exported.named_parameters():
        eager_gradient = torch.autograd.grad(
            expected.sum(), model.get_parameter(name), None, True, materialize_grads=True
        )
        assert_all_close(
            torch.autograd.grad(actual.sum(), parameter, None, True, materialize_grads=True),
            eager_gradient,
        )


@pytest.mark.parametrize(
    ("operator", "times", "level", "options"),
    [
        (
            FixedStepOperator,
            None,
            1,
            FixedStepOptions(True, 2, trace="gauss", nodes=3, return_costs=True),
        ),
        (
            FixedStepOperator,
            (4, 1),
            0,
            FixedStepOptions(True, 2, trace="random", nodes=1, add_base_log_prob=True),
        ),
        (
            FixedStepOperator,
            None,
            1,
            FixedStepOptions(True, trace="rk4", return_stages=True, return_laplacians=True),
        ),
        (
            AdaptiveStepOperator,
            None,
            0,
            AdaptiveStepOptions(True, 64, 0.01, 0.0, 1.0, "gauss", False),
        ),
        (DerivativeOperator, (4,), 0, DerivativeOptions(True)),
        (LossOperator, None, 1, LossOptions(True, 2, "rk4", 0, 3.0, 0.0)),
    ],
)
def test_opcheck(operator, times, level, options):
    potential = make_flow(3, 6, 2, 2).potential
    x, context = (rows.requires_grad_() for rows in make_rows(potential, 4))
    times = None if times is None else make_random_tensor(*times).sigmoid()
    options = encode_options(options, operator.schema_fields)
    arguments = (x, context, times, potential.get_weights(), level, *options)
    outcome = torch.library.opcheck(getattr(torch.ops.otflow_ext, operator.name).default, arguments)
    assert set(outcome.values()) == {"SUCCESS"}


@with_each_step_mode
def test_func_grad(steps):
    model = Scorer(steps)
    x, context = make_rows(model.flow.potential, 5)

    def compute_total(weights, x):
        return torch.func.functional_call(model, weights, (x, context)).sum()

    weights = dict(model.named_parameters())
    by_weight, by_x = torch.func.grad(compute_total, (0, 1))(weights, x)
    leaves = [x.requires_grad_(), *weights.values()]
    expected = torch.autograd.grad(model(x, context).sum(), leaves, materialize_grads=True)
    assert_all_close([by_x, *by_weight.values()], expected)


@with_each_step_mode
def test_forward_mode(steps):
    model = Scorer(steps)
    (x, context), tangent = make_rows(model.flow.potential, 5), make_random_tensor(5, 3, seed=7)
    _, by_func = torch.func.jvp(lambda x: model(x, context), (x,), (tangent,))
    with forward_ad.dual_level():
        by_duals = forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent), context)).tangent
    (gradient,) = torch.autograd.grad(model(x.requires_grad_(), context).sum(), x)
    assert_all_close([by_func, by_duals], [(gradient * tangent).sum(1)] * 2)


@with_each_step_mode
def test_hessian_matches_differences_of_the_kernels_gradient(steps):
    model, x, context = Scorer(steps), make_random_tensor(3), make_random_tensor(2)

    def score(x):
        return model(x, context)

    shifted = (x + 1e-5 * torch.stack([torch.eye(3), -torch.eye(3)]).double()).requires_grad_()
    above, below = torch.autograd.grad(score(shifted).sum(), shifted)[0]
    hessians = [
        torch.func.hessian(score)(x),
        torch.autograd.functional.hessian(score, x),
        torch.autograd.functional.hessian(score, x, vectorize=True),
    ]
    assert_all_close(hessians, [(above - below) / 2e-5] * 3, 1e-7)


@with_each_step_mode
def test_double_backward(steps):
    model = Scorer(steps)
    x, context = (rows.requires_grad_() for rows in make_rows(model.flow.potential, 2))
    leaves = (x, context, *model.flow.potential.get_weights())
    assert torch.autograd.gradgradcheck(lambda x, c, *_: model(x, c), leaves, fast_mode=True)


def test_double_backward_through_calls_that_share_weights():
    def compute_penalty(backend):
        flow = make_flow(2, backend=backend)
        x = flow.generate(make_random_tensor(4, 2), steps=2)
        first = torch.autograd.grad(
            flow.log_prob(x, steps=2).sum(), flow.potential.A, create_graph=True
        )
        return [*first, *torch.autograd.grad(first[0].square().sum(), flow.potential.get_weights())]

    assert_all_close(compute_penalty("fused"), compute_penalty("reference"))


@with_each_step_mode
def test_batched_cotangents(steps):
    model, context = Scorer(steps), make_random_tensor(2)
    jacobians = [
        torch.autograd.functional.jacobian(
            lambda x: model(x, context), make_random_tensor(4, 3), vectorize=flag
        )
        for flag in (True, False)
    ]
    torch.testing.assert_close(*jacobians)


def test_vmap_gives_per_row_gradients():
    model = Scorer(2)
    x, context = make_rows(model.flow.potential, 5)
    gradients, values = torch.func.vmap(torch.func.grad_and_value(model))(x, context)
    scores = model(x.requires_grad_(), context)
    assert_all_close([values, gradients], [scores, *torch.autograd.grad(scores.sum(), x)])


def test_vmap_asks_for_steps():
    with pytest.raises(ValueError, match=r"vmap.*pass steps="):
        torch.func.vmap(Scorer(None))(make_random_tensor(5, 3), make_random_tensor(5, 2))


@with_each_step_mode
@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_autocast_computes_in_float32(steps, backend):
    model = Scorer(steps, dtype=torch.float32, backend=backend)
    x, context = (rows.bfloat16() for rows in make_rows(model.flow.potential, 5))
    expected = compute_values_and_gradients(lambda: model(x.float(), context.float()), model)
    under_autocast = torch.autocast("cpu")(lambda: model(x, context))
    assert all(map(torch.equal, compute_values_and_gradients(under_autocast, model), expected))


@with_each_step_mode
def test_inference_mode_then_training(steps):
    model = Scorer(steps)
    with torch.inference_mode():
        scores = model(*make_rows(model.flow.potential, 5))
    assert torch.equal(scores, compute_results(model, model)[0])


@with_each_step_mode
def test_activation_checkpointing(steps):
    model = Scorer(steps)
    checkpointed = compute_results(
        lambda *rows: checkpoint(model, *rows, use_reentrant=False), model
    )
    assert_all_close(checkpointed, compute_results(model, model))


@with_each_step_mode
def test_non_contiguous_tensors(steps):
    model = Scorer(steps)
    x, context = make_random_tensor(6, 5).T[:, ::2], make_random_tensor(2).expand(5, 2)
    expected = compute_values_and_gradients(model, model, x.contiguous(), context.contiguous())
    layer = model.flow.potential.N["layers"][1]
    layer.weight.data = layer.weight.data.T.contiguous().T
    assert_all_close(compute_values_and_gradients(model, model, x, context), expected)


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: copy.deepcopy(m).float().double(),
    ],
)
def test_copies_agree_and_are_independent(clone):
    model = Scorer(None)
    expected, other = compute_results(model, model), clone(model)
    model.flow.potential.A.data.zero_()
    assert_all_close(compute_results(other, other), expected, 0)


def test_other_devices_use_the_reference():
    flow = make_flow(3).to("meta")
    assert flow.log_prob(make_random_tensor(4, 3).to("meta"), steps=2).shape == (4,)
    with pytest.raises(ValueError, match="no fused kernels were built for meta"):
        of.integrate(flow.potential, make_random_tensor(4, 3).to("meta"), backend="fused")


@with_each_step_mode
@pytest.mark.parametrize("index", range(9))
def test_in_place_weight_change_takes_effect(steps, index):
    model, oracle = Scorer(steps), Scorer(steps, backend="reference")
    before = compute_results(model, model)
    for edited in (model, oracle):
        edited.flow.potential.get_weights()[index].data.numpy()[...] *= 0.5
    assert not torch.equal(compute_results(model, model)[0], before[0])
    assert_all_close(compute_results(model, model), compute_results(oracle, oracle))


def test_weights_changed_before_backward_are_an_error():
    flow = make_flow(3)
    loss = flow.loss(make_random_tensor(4, 3))
    with torch.no_grad():
        flow.potential.A.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_selective_checkpointing():
    def function(*rows):
        contexts = functools.partial(create_selective_checkpoint_contexts, [])
        return checkpoint(model, *rows, use_reentrant=False, context_fn=contexts)

    model = Scorer(2)
    assert_all_close(compute_results(function, model), compute_results(model, model))


@with_each_step_mode
def test_every_parameter_gets_a_gradient(steps):
    # DistributedDataParallel depends on it.
    model = Scorer(steps)
    model(*make_rows(model.flow.potential, 3)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_pruned_layer_follows_its_weights():
    flow, x = make_flow(3), make_random_tensor(4, 3)
    layer = prune.l1_unstructured(flow.potential.N["layers"][1], "weight", 0.5)
    before = flow.log_prob(x)
    before.sum().backward()
    assert torch.equal(layer.weight_orig.grad != 0, layer.weight_mask.bool())
    layer.weight_orig.data.mul_(2)
    assert not torch.allclose(flow.log_prob(x), before)


def make_loss_function(flow, **keywords):
    return lambda x, context: flow.loss(x, context, 2, trace="gauss", **keywords)


def test_loss_differentiates_twice():
    flow = make_flow(3, 6, 3, 2)
    leaves = [rows.requires_grad_() for rows in make_rows(flow.potential, 2)]
    leaves += flow.potential.get_weights()
    loss = make_loss_function(flow)
    assert torch.autograd.gradgradcheck(lambda x, c, *_: loss(x, c), leaves, fast_mode=True)


def test_loss_supports_repeated_and_batched_backward_passes():
    flow = make_flow(3, 6, 3, 2)
    loss = make_loss_function(flow)(*make_rows(flow.potential, 4))
    gradient = functools.partial(torch.autograd.grad, loss, flow.potential.A, retain_graph=True)
    first = gradient()[0].mul_(2)
    batched = gradient(torch.tensor([2.0, -6.0]).double(), is_grads_batched=True)[0]
    assert_all_close(list(batched), [first, -3 * first])


@pytest.mark.parametrize(
    "variant",
    [
        lambda flow: functools.partial(checkpoint, make_loss_function(flow), use_reentrant=False),
        lambda flow: make_loss_function(flow, likelihood_weight=torch.tensor(100.0)),
    ],
    ids=["checkpointed", "tensor weight"],
)
def test_loss_variants_agree(variant):
    flow = make_flow(3, 6, 3, 2)
    rows = make_rows(flow.potential, 4)
    expected = compute_values_and_gradients(make_loss_function(flow), flow, *rows)
    assert_all_close(compute_values_and_gradients(variant(flow), flow, *rows), expected)


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_loss_operator_returns_detached_log_densities(grad_enabled):
    flow = make_flow(3, 6, 3, 2)
    x, context = make_rows(flow.potential, 4)
    inputs, _ = flow.potential.prepare_inputs(x, context)
    with torch.set_grad_enabled(grad_enabled):
        _, log_prob = compute_loss_and_log_prob(inputs, LossOptions(True, 2, "rk4", 0, 100, 1))
    z, logdet = of.integrate(flow.potential, x, context=context, steps=2, trace="rk4")[:2]
    assert not log_prob.requires_grad
    assert_all_close([log_prob], [compute_normal_log_prob(z) + logdet])


def test_compiled_training_does_not_recompile_for_batch_size():
    flow = make_flow(3, 8, 2, 2)

    def objective(x, context):
        return make_loss_function(flow)(x, context) - flow.log_prob(x, context, 2).mean()

    compiled = torch.compile(objective, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (5, 3000):
            rows = make_rows(flow.potential, count)
            expected = compute_values_and_gradients(objective, flow, *rows)
            assert_all_close(compute_values_and_gradients(compiled, flow, *rows), expected)


def test_unused_overflowed_loss_keeps_gradients_finite():
    flow, x = make_flow(3, dtype=torch.float32), make_random_tensor(8, 3).float()
    x[2] = 1e20
    loss = flow.loss(x)
    assert not loss.isfinite()
    torch.where(loss.isfinite(), loss, 0).backward()
    assert all(weight.grad.isfinite().all() for weight in flow.parameters())


@with_each_step_mode
@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_make_fx_graph_scores_other_rows(steps, pre_dispatch, grad_enabled):
    model = Scorer(steps)
    x, context = make_rows(model.flow.potential, 5)
    with torch.set_grad_enabled(grad_enabled):
        graph = make_fx(model, pre_dispatch=pre_dispatch)(x, context)
    assert_all_close([graph(2 * x, -context)], [model(2 * x, -context)])


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda flow, x, context: flow.loss(x, context, 2, trace="gauss"),
        lambda flow, x, context: flow.generate(x, context),
        lambda flow, x, context: flow.potential.derivatives(x, 0.5, context)[1],
    ],
    ids=["loss", "generate", "derivatives"],
)
def test_make_fx_records_every_operator(call, pre_dispatch):
    flow = make_flow(3, 6, 3, 2)
    x, context = (rows.requires_grad_() for rows in make_rows(flow.potential, 5))
    graph = make_fx(lambda x, context: call(flow, x, context), pre_dispatch=pre_dispatch)(
        x, context
    )
    assert_all_close([graph(2 * x, -context)], [call(flow, 2 * x, -context)])


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_of_the_reference_asks_for_steps(pre_dispatch):
    model = Scorer(None, backend="reference")
    with pytest.raises(ValueError, match="pass steps="):
        make_fx(model, pre_dispatch=pre_dispatch)(*make_rows(model.flow.potential, 5))
