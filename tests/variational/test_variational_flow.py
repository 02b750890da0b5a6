"""The model that `fit_log_density` returns: its density, its report, its file and its export."""

import copy
import json
import math

import pytest
import safetensors
import torch

import otflow_ext as of
from command_line import read_printed_table, run_otflow
from otflow_ext._variational.coupling import create_masks
from otflow_ext._variational.report import VariationalReport


def evaluate_target(x):
    return -((x[:, 1] - x[:, 0]) ** 2) / (2 * x[:, 0]) + x[:, 0].log() - x[:, 0]


@pytest.fixture(scope="module")
def flow():
    return of.fit_log_density(evaluate_target, 2, bounds={0: (0, None)}, iterations=40, hidden=8)


@pytest.fixture(scope="module")
def model_path(flow, tmp_path_factory):
    path = tmp_path_factory.mktemp("variational") / "model.otflow"
    flow.save(path)
    return path


@pytest.mark.parametrize(("features", "layer_count"), [(1, 0), (2, 2), (3, 3), (10, 5), (100, 9)])
def test_every_coordinate_conditions_every_other(features, layer_count):
    masks = create_masks(features)
    assert masks.shape == (layer_count, features)
    assert torch.equal(masks.T @ (1 - masks) > 0, ~torch.eye(features, dtype=torch.bool))


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_logdet_matches_jacobian(flow, backend):
    flow, noise = copy.deepcopy(flow).double(), torch.tensor([0.7, -1.2], dtype=torch.float64)
    flow.backend = backend
    x, logdet = flow.inverse(noise, steps=16)
    jacobian = torch.autograd.functional.jacobian(lambda z: flow.generate(z, steps=16), noise)
    assert logdet.item() == pytest.approx(jacobian.slogdet().logabsdet.item(), abs=1e-5)
    torch.testing.assert_close(flow(x, steps=16), (noise, -logdet), atol=1e-5, rtol=0)


def test_invalid_rows_do_not_affect_other_rows(flow):
    flow = copy.deepcopy(flow)
    log_prob = flow.log_prob(torch.tensor([[[1.0, 1], [-1, 1], [math.nan, 1]]]))[0]
    assert log_prob[1] == -math.inf and log_prob[2].isnan()
    log_prob[0].backward()
    assert all(weight.grad.isfinite().all() for weight in flow.couplings.parameters())


def test_report_from_known_weights():
    report = VariationalReport.from_log_weights(torch.tensor([1, 1, 4, 0]).double().log() + 1000)
    assert report.log_z == pytest.approx(1000 + math.log(1.5))
    assert report.log_z_standard_error == pytest.approx(math.sqrt(3 / 4) / 1.5)
    assert report.elbo == pytest.approx(1000 + math.log(4) / 3 + math.log(0.75))
    assert report.effective_sample_size == pytest.approx(2)
    assert report.list_warnings() == [
        "log_density is -inf or NaN at 25.0% of the flow's samples; reject those samples, or pass "
        "bounds"
    ]


def test_report_without_samples_in_the_support():
    report = VariationalReport.from_log_weights(torch.full((4,), -math.inf))
    assert (report.elbo, report.effective_sample_size, report.outside_fraction) == (-math.inf, 0, 1)
    assert len(report.list_warnings()) == 2


def test_file_keeps_model_and_report(flow, model_path):
    loaded, x = of.load(model_path), flow.sample((20,))
    assert type(loaded) is of.VariationalFlow and loaded.report == flow.report
    assert torch.equal(loaded.log_prob(x), flow.log_prob(x))


def test_saved_keys(model_path):
    with safetensors.safe_open(model_path, "pt") as file:
        report, names = json.loads(file.metadata()["fit"])["report"], file.keys()
    assert list(report) == [
        *("elbo", "elbo_standard_error", "log_z", "log_z_standard_error"),
        *("effective_sample_size", "sample_count", "outside_fraction"),
    ]
    layer_keys = ("mask", "input.weight", "input.bias", "output")
    expected = {"shift", "log_scale", *(f"layers.{i}.{key}" for i in (0, 1) for key in layer_keys)}
    assert {name for name in names if "couplings" in name} == {
        f"fit.couplings.{k}" for k in expected
    }


def test_commands_read_the_file(flow, model_path, tmp_path):
    run_otflow(f"sample {model_path} --rows 5 --output {tmp_path}/rows.csv")
    scores = read_printed_table(f"score {model_path} {tmp_path}/rows.csv")["log_prob"]
    x = flow.sample((5,), generator=torch.Generator().manual_seed(0))
    assert scores.tolist() == pytest.approx(flow.log_prob(x).tolist(), abs=1e-4)
    run_otflow(f"plot {model_path} --output {tmp_path}/plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 0


@pytest.mark.parametrize("method", ["log_prob", "sample"])
def test_onnx_matches_torch(flow, tmp_path, method):
    onnxruntime = pytest.importorskip("onnxruntime")
    of.export_onnx(flow, tmp_path / "model.onnx", method=method, steps=1)
    session, noise = onnxruntime.InferenceSession(tmp_path / "model.onnx"), torch.randn(9, 2)
    x = flow.generate(noise, steps=1).detach()
    if method == "sample":
        expected, inputs = x, {"noise": noise.numpy()}
    else:
        x[0, 0] = -1
        expected, inputs = flow.log_prob(x, steps=1).detach(), {"x": x.numpy()}
    actual = torch.from_numpy(session.run(None, inputs)[0]).double()
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
