"""The invariants of a flow hold for a fitted one, in the data's units."""

import copy
import json
import math
import operator
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import otflow_ext as of
from otflow_ext._models.model_file import write_model
from otflow_ext._tabular import chunks
from otflow_ext._tabular.fitted_flow import pack_fitted_flow
from support import DATA_DIRECTORY, make_random_tensor
from tables import SMALL_FIT_SETTINGS, make_mixed_frame

FRAME = make_mixed_frame()
X, CONTEXT = torch.tensor(FRAME.to_numpy()).split([6, 1], 1)


@pytest.fixture(scope="module", params=[True, False], ids=["numeric_only", "whole_table"])
def flow(request):
    settings = SMALL_FIT_SETTINGS | {"numeric_only": request.param}
    bounds = {"share": (0, 1), "count": (0, None)}
    fitted = of.fit(FRAME.iloc[:, :6], FRAME["size"], iterations=75, bounds=bounds, **settings)
    assert fitted.history.best
    return fitted


@torch.no_grad()
def test_density_integrates_to_one():
    generator = np.random.default_rng(0)
    data = np.stack([1000 * generator.beta(2, 5, 2000), generator.standard_t(3, 2000)], 1)
    flow = of.fit(data, iterations=75, bounds={0: (0, 1000)}, **SMALL_FIT_SETTINGS)
    first, angles = torch.arange(5.0, 1000, 10), torch.arange(-8, 8, 0.04).double()
    grid = torch.cartesian_prod(first.double(), angles.sinh())
    mass = flow.log_prob(grid, steps=6).exp().reshape(100, -1) * angles.cosh() * 10 * 0.04
    assert mass.sum() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize(
    ("noise_scale", "bounds"), [(1, {0: (-1, 1)}), (8, None)], ids=["near", "far"]
)
def test_inverse_has_the_log_determinant_of_its_jacobian(noise_scale, bounds):
    data = np.random.default_rng(0).standard_t(2, (500, 3))
    data[:, 0] = np.sin(data[:, 0])
    flow = of.fit(data, iterations=50, bounds=bounds, **SMALL_FIT_SETTINGS).double()
    z = noise_scale * make_random_tensor(3)
    x, logdet = flow.inverse(z, steps=32)
    jacobian = torch.autograd.functional.jacobian(lambda z: flow.generate(z, steps=32), z)
    round_trip, forward_logdet = flow(x, steps=32)
    torch.testing.assert_close(logdet, jacobian.slogdet()[1], atol=1e-5, rtol=0)
    torch.testing.assert_close((round_trip, forward_logdet), (z, -logdet), atol=1e-5, rtol=0)


def test_round_trip_keeps_a_large_offset_precise(flow):
    float32_flow = copy.deepcopy(flow).float()
    round_trip = float32_flow.inverse(float32_flow(X, CONTEXT)[0], CONTEXT)[0]
    torch.testing.assert_close(round_trip, X, atol=0.02, rtol=0)


def test_samples_keep_scale_bounds_grids_and_formulas(flow):
    time, share, count, price, version, total = flow.sample((4,), CONTEXT).reshape(-1, 6).T
    assert time.std() == pytest.approx(100, rel=0.15) and len(time.unique()) > 2300
    assert share.min() >= 0 and share.max() <= 1 and count.min() == 0
    assert torch.equal(count, count.round()) and torch.equal(price, price.round(decimals=1))
    assert (version == 3).all()
    torch.testing.assert_close(total, 2 * share + count)


def test_far_noise_stays_within_the_bounds(flow):
    x = flow.generate(30 * make_random_tensor(200, 4), CONTEXT[:200])
    assert x[:, 1:3].min() >= 0 and x[:, 1].max() <= 1


def test_invalid_rows_do_not_affect_other_rows_or_gradients(flow):
    x, flow = X[:5].clone(), copy.deepcopy(flow)
    x[0, 1], x[0, 5] = 1.5, 3 + x[0, 2]
    x[1, 4], x[2, 5], x[3, 4] = 4, 99, math.nan
    log_prob = flow.log_prob(x, CONTEXT[:5])
    assert log_prob[:3].tolist() == [-math.inf] * 3
    # A blank in a constant column loses no information.
    expected = math.nan if flow.numeric_only else flow.log_prob(X[3], CONTEXT[3]).item()
    assert log_prob[3].item() == pytest.approx(expected, abs=1e-4, nan_ok=True)
    log_prob[4].backward()
    assert all(p.grad.isfinite().all() for p in flow.parameters() if p.grad is not None)


def test_calibration_leaves_out_rows_without_a_density(flow):
    x = X[:20].clone()
    x[0, 0], x[1, 4] = math.nan, 7
    assert flow.calibrate_steps(x, CONTEXT[:20]) == flow.calibrate_steps(x[2:], CONTEXT[2:20])


def test_chunked_results_equal_unchunked_results(flow, monkeypatch):
    def compute_results():
        x, context = X.reshape(2, -1, 6), CONTEXT.reshape(2, -1, 1)
        samples = flow.sample((2,), CONTEXT, 2, torch.Generator().manual_seed(0))
        return flow.log_prob(x, context, 2), samples

    expected = compute_results()
    monkeypatch.setattr(chunks, "get_chunk_row_count", lambda column_count: 77)
    torch.testing.assert_close(compute_results(), expected)


def test_second_derivatives_equal_the_reference(flow):
    flow, context = copy.deepcopy(flow).double(), CONTEXT[:5].clone().requires_grad_()
    z = make_random_tensor(5, 4)
    inputs = [context, *flow.encoder.learned_transform.parameters(), flow.potential.A]

    def compute_derivatives():
        x = flow.generate(z, context, 2)
        value = flow.log_prob(x, context, 2).sum()
        first = torch.autograd.grad(value, inputs, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), inputs)

    actual = compute_derivatives()
    flow.backend = "reference"
    torch.testing.assert_close(actual, compute_derivatives())


@pytest.mark.parametrize("name", ["mixing", "whitening", "marginal.raw_log_slopes", "radial.knots"])
def test_changed_tensor_invalidates_the_coefficient_cache(flow, name):
    flow = copy.deepcopy(flow)
    with torch.inference_mode():
        x, before = X[:5].clone(), flow.log_prob(X[:5], CONTEXT[:5])
    operator.attrgetter(name)(flow.encoder.learned_transform).data.mul_(1.5)
    after = flow.log_prob(x, CONTEXT[:5])
    assert not torch.allclose(after, before)
    assert torch.equal(after, copy.deepcopy(flow).log_prob(x, CONTEXT[:5]))


def test_traced_calls_match_the_kernels(flow):
    x, context = X[:3].clone().requires_grad_(), CONTEXT[:3]

    def compute_log_prob(x):
        return flow.log_prob(x, context, 2).sum()

    value = compute_log_prob(x)
    expected = *torch.autograd.grad(value, x), value
    actual = torch.func.grad_and_value(compute_log_prob)(x)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(compute_log_prob(x), value)


def test_frames_are_matched_by_name(flow):
    shuffled = FRAME[FRAME.columns[::-1]].rename(columns=" {} ".format).assign(city="Oslo")
    assert torch.equal(flow.log_prob(shuffled, shuffled), flow.log_prob(X, CONTEXT))
    with pytest.raises(ValueError, match="lacks column 'price'"):
        flow.log_prob(FRAME.drop(columns="price"), FRAME)


def test_arrow_tables_are_matched_by_name(flow):
    table = pa.table(FRAME[FRAME.columns[::-1]])
    assert torch.equal(flow.log_prob(table, table), flow.log_prob(X, CONTEXT))


def test_masked_value_is_a_blank(flow):
    masked = np.ma.array(X[:3].numpy())
    masked[1, 0] = np.ma.masked
    expected = flow.log_prob(masked.filled(math.nan), CONTEXT[:3])
    assert expected.isnan().tolist() == [False, flow.numeric_only, False]
    torch.testing.assert_close(flow.log_prob(masked, CONTEXT[:3]), expected, equal_nan=True)


def test_series_is_one_row(flow):
    row = FRAME.iloc[3, ::-1]
    assert torch.equal(flow.log_prob(row, row), flow.log_prob(X[3], CONTEXT[3]))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, np.ndarray.tolist, pd.Series])
def test_vector_is_one_column_of_a_one_column_model(convert):
    x, context = np.random.default_rng(0).normal(size=(2, 50))
    flow = of.fit(convert(x), convert(context), iterations=1, **SMALL_FIT_SETTINGS)
    actual = flow.log_prob(convert(x), convert(context))
    assert torch.equal(actual, flow.log_prob(x[:, None], context[:, None]))
    assert flow.sample((2,), convert(context)).shape == (2, 50, 1)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        (None, [True, True, True, True]),
        ((0, 1), [True, True, False, False]),
        ({0: (0, None)}, [True, True, False, True]),
        ({1: (None, 1)}, [True, True, True, False]),
        ([(0, 1), (None, 1)], [True, True, False, False]),
    ],
)
def test_support_reflects_the_bounds(bounds, expected):
    data = np.random.default_rng(0).random((50, 2))
    distribution = (
        of.fit(data, bounds=bounds, iterations=1, **SMALL_FIT_SETTINGS).distribution().expand((3,))
    )
    rows = torch.tensor([[0.5, 0.5], [0, 1], [-0.1, 0.5], [0.5, 1.1]], dtype=torch.float64)
    support = distribution.support
    assert support.check(rows).tolist() == expected
    assert support.check(distribution.sample((100,))).all()
    for registry in (torch.distributions.biject_to, torch.distributions.transform_to):
        assert (
            distribution.log_prob(registry(support)(2 * make_random_tensor(20, 3, 2)))
            .isfinite()
            .all()
        )


@pytest.mark.parametrize("source_bounds", [(0, 1), None])
def test_state_dict_carries_the_bounds(source_bounds):
    data = np.random.default_rng(0).beta(0.5, 0.5, (200, 2))
    source = of.fit(data, bounds=source_bounds, iterations=1, **SMALL_FIT_SETTINGS)
    target = of.fit(
        data, bounds=None if source_bounds else (0, 1), iterations=1, **SMALL_FIT_SETTINGS
    )
    # A plain dict, as safetensors gives, has no metadata.
    target.load_state_dict(dict(source.state_dict()))
    rows = np.r_[data, [[2, 0.5]]]
    assert torch.equal(target.log_prob(rows), source.log_prob(rows))
    assert torch.equal(
        target.generate(make_random_tensor(9, 2)), source.generate(make_random_tensor(9, 2))
    )


def test_state_dict_with_another_column_order_is_refused(tmp_path):
    source, swapped, renamed = (
        of.fit(
            FRAME[["time", "size"]].set_axis(list(names), axis=1),
            iterations=1,
            **SMALL_FIT_SETTINGS,
        )
        for names in ("ab", "ba", "cd")
    )
    torch.save(torch.nn.Sequential(source).state_dict(), tmp_path / "weights.pt")
    torch.nn.Sequential(renamed).load_state_dict(torch.load(tmp_path / "weights.pt"))
    with pytest.raises(RuntimeError, match="columns 'a', 'b', but the model has 'b', 'a'"):
        torch.nn.Sequential(swapped).load_state_dict(torch.load(tmp_path / "weights.pt"))


def test_state_dict_keys_are_prefixed_inside_a_parent_module(flow):
    parent = torch.nn.ModuleDict({"prior": copy.deepcopy(flow), "scale": torch.nn.Linear(1, 1)})
    state = parent.state_dict()
    expected_keys = [*(f"prior.{key}" for key in flow.state_dict()), "scale.weight", "scale.bias"]
    assert list(state) == expected_keys
    del state["prior.scale.fences"]
    state["prior.warp.mixing"] = torch.ones_like(state["prior.warp.mixing"])
    keys_before = list(state)
    assert parent.load_state_dict(state, strict=False) == (["prior.scale.fences"], [])
    assert list(state) == keys_before
    assert (parent["prior"].encoder.learned_transform.mixing == 1).all()


def test_parameter_and_buffer_names_are_the_state_dict_keys(flow):
    tensors = dict(flow.named_parameters()) | dict(flow.named_buffers())
    state = flow.state_dict(keep_vars=True)
    assert tensors.keys() == state.keys()
    assert all(tensors[key] is state[key] for key in state)


def test_functional_call_uses_the_tensors_of_a_state_dict(flow):
    flow, other = copy.deepcopy(flow).double(), copy.deepcopy(flow).double()
    for key in ("potential.A", "scale.fences", "warp.marginal.bends", "warp.radial.gains"):
        other.state_dict()[key].mul_(0.5)
    arguments = X[:5], CONTEXT[:5], 2
    actual = torch.func.functional_call(flow, other.state_dict(), arguments, strict=True)
    assert all(map(torch.equal, actual, other(*arguments)))
    assert not any(map(torch.equal, actual, flow(*arguments)))


def test_replaced_potential_is_used_and_saved(flow):
    replaced, modified = copy.deepcopy(flow), copy.deepcopy(flow)
    modified.potential.A.data.mul_(0.5)
    replaced.potential = modified.potential
    assert replaced.get_parameter("potential.A") is modified.potential.A
    assert torch.equal(replaced.log_prob(X[:5], CONTEXT[:5]), modified.log_prob(X[:5], CONTEXT[:5]))


def test_state_dict_with_another_quadratic_is_refused(flow):
    other = copy.deepcopy(flow)
    other.potential = of.Potential(4, context=1, quadratic="full")
    with pytest.raises(RuntimeError, match="quadratic='full'"):
        copy.deepcopy(flow).load_state_dict(other.state_dict())


def test_shallow_copy_has_its_own_settings(flow):
    other = copy.copy(flow)
    other.tolerance = 0.5
    assert (other.latent_flow.tolerance, flow.latent_flow.tolerance) == (0.5, 0.01)


def test_latent_flow_has_the_current_settings_and_potential(flow):
    flow, potential = copy.deepcopy(flow), copy.deepcopy(flow.potential)
    flow.tolerance, flow.max_steps, flow.backend, flow.potential = 0.5, 99, "reference", potential
    for owner in (flow, flow.latent_flow):
        assert isinstance(owner, of.OTFlow) and owner.potential is potential
        assert (owner.tolerance, owner.max_steps, owner.backend) == (0.5, 99, "reference")
    with pytest.raises(of.InputError, match="tolerance"):
        flow.tolerance = -1


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_batch_shape_is_preserved(flow, batch):
    x = flow.sample(batch, CONTEXT[0])
    assert x.shape == (*batch, 6) and flow.log_prob(x, CONTEXT[0]).shape == batch


def test_distribution_and_transform_match_the_flow(flow):
    x, context = X[:7], CONTEXT[:7]
    normal = torch.distributions.Independent(torch.distributions.Normal(torch.zeros(4), 1), 1)
    transformed = torch.distributions.TransformedDistribution(normal, flow.transform(context))
    for distribution in (flow.distribution(context), transformed):
        assert distribution.sample((2,)).shape == (2, 7, 6)
        expected = flow.log_prob(x, context)
        torch.testing.assert_close(distribution.log_prob(x), expected, atol=1e-4, rtol=0)


def test_loss_is_in_the_units_of_the_data(flow):
    losses = [flow.loss(X, CONTEXT, 8, weight, trace="gauss") for weight in (1, 0)]
    nll = -flow.log_prob(X, CONTEXT, steps=8).mean()
    assert (losses[0] - losses[1]).item() == pytest.approx(nll.item(), abs=1e-3)


def test_saving_and_pickling_keep_everything(flow, tmp_path):
    flow.save(tmp_path / "model")
    for loaded in (of.load(tmp_path / "model"), pickle.loads(pickle.dumps(flow))):
        assert torch.equal(loaded.log_prob(FRAME, FRAME), flow.log_prob(X, CONTEXT))
        assert (loaded.notes, repr(loaded.history)) == (flow.notes, repr(flow.history))


def test_file_with_a_wrong_tensor_is_refused(flow, tmp_path):
    record = pack_fitted_flow(flow)
    tensors = record.fit_tensors | {"scale.shift": torch.zeros(1)}
    write_model(path := tmp_path / "model", record._replace(fit_tensors=tensors))
    with pytest.raises(ValueError, match=r"scale\.shift must be"):
        of.load(path)


def test_format_version_1_still_loads():
    expected = json.loads((DATA_DIRECTORY / "fitted_v1.json").read_text())
    actual = of.load(DATA_DIRECTORY / "fitted_v1.otflow").log_prob(
        expected["x"], expected["context"], 8
    )
    assert actual.tolist() == pytest.approx(expected["log_prob"], abs=1e-4)


@torch.no_grad()
def test_onnx_scores_match_the_flow(flow, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="running ONNX needs onnxruntime")
    of.export_onnx(flow, tmp_path / "model.onnx", X, CONTEXT)
    x = X.clone()
    x[0, 4], x[1, 0], x[2, 0] = 7, math.nan, x[2, 0] + 5000
    feed = {"x": x.numpy(), "context": CONTEXT.contiguous().numpy()}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(None, feed)
    np.testing.assert_allclose(exported, flow.log_prob(x, CONTEXT), atol=0.02, rtol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"]) == flow.columns


@pytest.mark.parametrize("flow", [True], indirect=True)
def test_onnx_samples_match_the_flow(flow, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="running ONNX needs onnxruntime")
    of.export_onnx(flow, tmp_path / "model.onnx", method="sample", steps=4)
    context, generator = CONTEXT[:20].contiguous(), torch.Generator()
    noise = torch.randn(20, 4, generator=generator.manual_seed(0))
    feed = {"noise": noise.numpy(), "context": context.numpy()}
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)[0]
    expected = flow.sample((), context, 4, generator.manual_seed(0))
    np.testing.assert_allclose(exported, expected, atol=1e-3, rtol=0)
