"""What a mask means: the flow is the conditional flow of the coordinates that move."""

import copy

import pytest
import torch

import otflow_ext as of
from otflow_ext._models.model_file import FORMAT
from otflow_ext._serialization.container import read_container
from otflow_ext._utils.errors import InputTypeError, InputValueError
from support import assert_all_close, compute_values_and_gradients, make_flow, make_random_tensor

# Every mask of three coordinates; row 0 is fully held.
MASKS = torch.cartesian_prod(*[torch.tensor([0.0, 1.0], dtype=torch.float64)] * 3)
X = make_random_tensor(8, 3)
CONTEXT = torch.cat([make_random_tensor(8, 1, seed=2), MASKS], 1)

with_each_backend = pytest.mark.parametrize("backend", ["fused", "reference"])
with_each_step_mode = pytest.mark.parametrize("steps", [None, 3])


def make_masked_flow(**keywords):
    return make_flow(3, 10, 3, 4, masked=True, **keywords)


@with_each_backend
def test_derivatives_are_those_of_autograd_in_the_moving_coordinates(backend):
    potential = make_masked_flow().potential
    gradient, laplacian = potential.derivatives(X, 0.3, CONTEXT, backend=backend)

    def evaluate(x, context):
        return potential(x, 0.3, context)

    expected_gradient = torch.vmap(torch.func.grad(evaluate))(X, CONTEXT) * MASKS
    diagonal = torch.vmap(torch.func.hessian(evaluate))(X, CONTEXT).diagonal(dim1=1, dim2=2)
    assert_all_close([gradient[:, :3], laplacian], [expected_gradient, (diagonal * MASKS).sum(1)])


@pytest.mark.parametrize("steps", [None, 16])
def test_density_of_the_moving_coordinates_integrates_to_one(steps):
    axis = torch.linspace(-10, 10, 81, dtype=torch.float64)
    x = torch.cartesian_prod(axis, axis.new_tensor([0.7]), axis)
    with torch.no_grad():
        density = make_masked_flow(tolerance=1e-4).log_prob(x, CONTEXT[0b101], steps).exp()
    assert density.sum().item() * 0.25**2 == pytest.approx(1, abs=1e-4)


@with_each_backend
@with_each_step_mode
def test_mask_of_ones_equals_the_unmasked_model(backend, steps):
    context = torch.cat([CONTEXT[:, :1], torch.ones_like(MASKS)], 1)
    actual, expected = (
        compute_values_and_gradients(
            lambda *rows, flow=flow: flow.log_prob(*rows, steps), flow, X, context
        )
        for flow in (make_masked_flow(backend=backend), make_flow(3, 10, 3, 4, backend=backend))
    )
    assert_all_close(actual, expected)


@with_each_backend
@with_each_step_mode
def test_held_coordinates_act_as_context(backend, steps):
    """Error control too makes the decisions of the smaller model, even beside a large value."""
    flow, x = make_masked_flow(backend=backend), X * torch.tensor([1, 1, 50])
    weights = flow.potential.get_published_weights()
    for name in ("A", "c.weight", "N.layers.0.weight"):
        weights[name] = weights[name][:, [0, 1, 3, 2, 4, 5, 6, 7]]  # swaps t and coordinate 2
    smaller = of.OTFlow.from_potential(of.Potential.from_published(weights, context=5))
    context = CONTEXT[0b110].expand(8, -1)
    expected = smaller.log_prob(x[:, :2], torch.cat([x[:, 2:], context], 1), steps)
    assert_all_close([flow.log_prob(x, context, steps)], [expected])


@with_each_backend
@with_each_step_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_held_coordinates_keep_their_values_exactly(backend, steps, dtype):
    flow, x = make_masked_flow(backend=backend, dtype=dtype), X.to(dtype)
    for solve in (flow.forward, flow.inverse):
        assert torch.equal(solve(x, CONTEXT.to(dtype), steps)[0] == x, MASKS == 0)


@pytest.mark.filterwarnings("error")
@with_each_backend
@with_each_step_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fully_held_row_has_zero_log_density_and_gradients(backend, steps, dtype):
    flow = make_masked_flow(backend=backend, dtype=dtype)
    results = compute_values_and_gradients(
        lambda *rows: flow.log_prob(*rows, steps), flow, 100 * X.to(dtype), CONTEXT[0].to(dtype)
    )
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("steps", [None, 32])
def test_samples_are_zero_where_held_and_have_their_log_density(steps):
    flow = make_masked_flow()
    x, log_prob = flow.rsample_and_log_prob((5,), CONTEXT, steps)
    assert torch.equal(x == 0, (MASKS == 0).expand(5, -1, -1))
    torch.testing.assert_close(log_prob, flow.log_prob(x, CONTEXT, 64), rtol=0, atol=flow.tolerance)


def test_every_row_meets_the_tolerance():
    flow = make_flow(24, 24, 2, 24, torch.float32, masked=True).requires_grad_(False)
    flow.potential.w.weight.mul_(10)
    x = 1.5 * make_random_tensor(300, 24, dtype=torch.float32)
    mask = (torch.rand(300, 24) < torch.linspace(0, 1, 300)[:, None] ** 3).float()
    exact = copy.deepcopy(flow).double().log_prob(x.double(), mask.double(), 200)
    assert (flow.log_prob(x, mask, 2) - exact).abs().max() > flow.tolerance
    assert (flow.log_prob(x, mask) - exact).abs().max() <= flow.tolerance


def test_calibration_for_sampling_ignores_the_size_of_held_coordinates():
    flow = make_masked_flow(tolerance=1e-6)
    with torch.no_grad():
        flow.potential.A[:, 2] = flow.potential.N["layers"][0].weight[:, 2] = 0
    small, large = (
        flow.calibrate_steps(X * torch.tensor([1, 1, scale]), CONTEXT[0b110], sampling=True)
        for scale in (1, 1e15)
    )
    assert small == large > 1


class Scorer(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.flow, self.steps = make_masked_flow(), steps

    def forward(self, x, context):
        loss = self.flow.loss(x, context, 2, trace="gauss")
        _, laplacian = self.flow.potential.derivatives(x, 0.5, context)
        return self.flow.log_prob(x, context, self.steps) + loss + laplacian


@with_each_step_mode
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_model_keeps_its_mask(tracer, steps):
    model = Scorer(steps)
    if tracer == "compile":
        traced = torch.compile(model, backend="aot_eager", fullgraph=True)
    else:
        traced = torch.export.export(model, (X, CONTEXT)).module()
    actual, expected = (compute_values_and_gradients(m, m, X, CONTEXT) for m in (traced, model))
    assert_all_close(actual[:3], expected[:3])


@with_each_step_mode
def test_func_grad_keeps_the_mask(steps):
    model, x = Scorer(steps), X.clone().requires_grad_()
    actual = torch.func.grad(lambda x: model(x, CONTEXT).sum())(X)
    assert_all_close([actual], torch.autograd.grad(model(x, CONTEXT).sum(), x))


@pytest.mark.parametrize("method", ["log_prob", "sample"])
@torch.no_grad()
def test_onnx_model_keeps_the_mask(method, tmp_path):
    runtime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    flow, x, context = make_masked_flow(dtype=torch.float32), X.float(), CONTEXT.float()
    of.export_onnx(flow, tmp_path / "model.onnx", method=method)
    feed = {"x" if method == "log_prob" else "noise": x.numpy(), "context": context.numpy()}
    (actual,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    expected = (flow.log_prob if method == "log_prob" else flow.generate)(x, context, 64)
    torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=0, atol=flow.tolerance / 10)


@pytest.mark.parametrize("masked", [False, True])
def test_model_file_has_the_key_only_if_masked(masked, tmp_path):
    make_flow(3, context=4, masked=masked).save(tmp_path / "model")
    _, metadata, _ = read_container(tmp_path / "model", FORMAT, "a model")
    assert ("masked" in metadata["potential"]) == masked
    assert of.load(tmp_path / "model").potential.masked == masked


def test_state_dict_with_another_masked_setting_is_refused():
    with pytest.raises(RuntimeError, match="masked=True, but the model has False"):
        make_flow(3, 10, 3, 4).load_state_dict(make_masked_flow().state_dict())


def test_context_must_have_room_for_the_mask():
    with pytest.raises(InputValueError, match=r"context >= features=3.*got context=2"):
        of.OTFlow(3, context=2, masked=True)


def test_masked_must_be_a_boolean():
    with pytest.raises(InputTypeError, match="masked must be True or False; got 'yes'"):
        of.Potential(3, context=3, masked="yes")


@pytest.mark.parametrize("context", [None, CONTEXT[:, :2]], ids=["none", "narrow"])
def test_sampling_needs_the_whole_context(context):
    with pytest.raises(InputValueError, match=r"context .*shape \(\.\.\., 4\)"):
        make_masked_flow().sample((2,), context)
