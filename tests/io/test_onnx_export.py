import copy
import json
import math
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pandas as pd
import pytest
import torch

import otflow_ext as of
from otflow_ext.experiments import toy
from support import DATA_DIRECTORY, make_flow, make_random_tensor, make_rows

# of.fit(toy("checkerboard", 20_000), iterations=1500, hidden=32)
CHECKERBOARD = DATA_DIRECTORY / "checkerboard.otflow"


@pytest.fixture
def run_model():
    runtime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

    def run(path, **inputs):
        feed = {name: value.numpy() for name, value in inputs.items() if value is not None}
        return torch.from_numpy(runtime.InferenceSession(path).run(None, feed)[0])

    return run


def read_metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def make_reference_flow(flow):
    reference_flow = copy.deepcopy(flow).double()
    reference_flow.tolerance, reference_flow.max_steps = flow.tolerance / 100, 10_000
    return reference_flow


@torch.no_grad()
def make_stiff_flow(**settings):
    flow = make_flow(2, 12, 3, 1, torch.float32, **settings)
    flow.potential.N["layers"][0].weight.mul_(4)
    return flow


@torch.no_grad()
def test_checkerboard_scores_meet_the_tolerance(run_model, tmp_path):
    flow, path = of.load(CHECKERBOARD), tmp_path / "model.onnx"
    rows = toy("checkerboard", 200, seed=1)
    steps = of.export_onnx(flow, path, rows)
    assert steps == max(8, flow.calibrate_steps(rows))
    x = torch.cat([toy("checkerboard", 2000, seed=2), 8 * torch.rand(3000, 2) - 4]).double()
    expected = make_reference_flow(flow).log_prob(x)
    assert (flow.log_prob(x, steps=steps) - expected).abs().max() > flow.tolerance
    assert (run_model(path, x=x) - expected).abs().max() <= flow.tolerance
    # A numeric-only model has no density for a row with a blank.
    assert run_model(path, x=torch.tensor([[1.0, math.nan]]).double()).isnan().all()
    assert read_metadata(path).keys() == {"steps", "tolerance", "columns", "context_columns"}


@torch.no_grad()
def test_checkerboard_samples_meet_the_tolerance(run_model, tmp_path):
    flow, path = of.load(CHECKERBOARD), tmp_path / "model.onnx"
    of.export_onnx(flow, path, method="sample")
    noise = make_random_tensor(3000, 2, dtype=torch.float32)
    noise[1, 0] = math.nan
    actual = run_model(path, noise=noise)
    assert actual.isnan().nonzero().tolist() == [[1, 0], [1, 1]]
    distance = (actual - make_reference_flow(flow).generate(noise)).norm(dim=1)
    assert distance.nan_to_num().max() <= flow.tolerance / 10


@torch.no_grad()
def test_conditional_scores_do_not_depend_on_the_batch(run_model, tmp_path):
    flow, path = make_stiff_flow(tolerance=1e-3), tmp_path / "model.onnx"
    x, context = make_rows(flow.potential, 500)
    of.export_onnx(flow, path, x[:2], context[:2])
    expected = make_reference_flow(flow).log_prob(x.double(), context.double())
    scores = run_model(path, x=x, context=context)
    assert (scores - expected).abs().max() <= 1e-3
    for row_count in (0, 1, 3):
        actual = run_model(path, x=x[:row_count], context=context[:row_count])
        torch.testing.assert_close(actual, scores[:row_count])

    x[1, 0], context[4, 0] = math.inf, math.nan
    assert run_model(path, x=x, context=context).isnan().nonzero().tolist() == [[1], [4]]
    assert b"reference.py" not in path.read_bytes()


@pytest.mark.parametrize("method", ["log_prob", "sample"])
@torch.no_grad()
def test_rows_that_need_more_than_max_steps_are_nan(method, run_model, tmp_path):
    flow, path = make_stiff_flow(max_steps=32), tmp_path / "model.onnx"
    x, context = make_rows(flow.potential, 1000)
    of.export_onnx(flow, path, method=method)
    reference_flow = make_reference_flow(flow)
    if method == "sample":
        actual = run_model(path, noise=x, context=context)
        error = 10 * (actual - reference_flow.generate(x.double(), context.double())).norm(dim=1)
    else:
        actual = run_model(path, x=x, context=context)
        error = (actual - reference_flow.log_prob(x.double(), context.double())).abs()
    assert 0 < error.isnan().sum() < len(x) / 2
    assert error.nan_to_num().max() <= flow.tolerance


@pytest.mark.parametrize("method", ["log_prob", "sample"])
def test_export_calibrates_on_samples(method, monkeypatch, tmp_path):
    flow = make_stiff_flow(tolerance=1e-3)
    x, context = make_rows(flow.potential, 50)
    counts = {
        "log_prob": flow.calibrate_steps(x, context),
        "sample": flow.calibrate_steps(x, context, sampling=True),
    }
    assert counts["log_prob"] != counts["sample"] and min(counts.values()) > 8
    # Building the graph takes seconds, and other tests check it.
    build_model = mock.Mock(return_value=onnx.ModelProto())
    monkeypatch.setattr("otflow_ext._io.onnx_export.model.build_model", build_model)
    steps = of.export_onnx(flow, tmp_path / "model.onnx", x, context, method=method)
    assert steps == counts[method]
    build_model.assert_called_once_with(flow, steps, True, method == "sample")


def test_export_works_without_onnxruntime(tmp_path):
    flow, path = make_flow(3, 4, dtype=torch.float32), tmp_path / "model.onnx"
    flow.save(tmp_path / "flow.otflow")
    code = (
        "import sys; sys.modules['onnxruntime'] = None; import otflow_ext as of; "
        "assert of.export_onnx(of.load('flow.otflow'), 'model.onnx', method='sample') == 8"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=600)
    onnx.checker.check_model(path, full_check=True)
    assert read_metadata(path) == {"steps": "8", "tolerance": "0.01"}


@torch.no_grad()
def test_fixed_steps_match_the_flow(run_model, tmp_path):
    flow, path = make_flow(3, 12, 2, 2, torch.float32), tmp_path / "model.onnx"
    x, context = make_rows(flow.potential, 7)
    of.export_onnx(flow, path, steps=3)
    torch.testing.assert_close(run_model(path, x=x, context=context), flow.log_prob(x, context, 3))
    assert run_model(path, x=x[:0], context=context[:0]).shape == (0,)


class Scorer(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.flow, self.steps = make_flow(2, 6, dtype=torch.float32), steps

    def forward(self, x):
        return self.flow.log_prob(2 * x, steps=self.steps)


def test_torch_onnx_export_of_an_enclosing_module(run_model, tmp_path):
    model, x = Scorer(1).eval(), make_random_tensor(5, 2, dtype=torch.float32)
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(model, (x[:3],), tmp_path / "model.onnx", dynamic_shapes=shapes, dynamo=True)
    torch.testing.assert_close(run_model(tmp_path / "model.onnx", x=x), model(x))


def test_torch_export_without_steps_asks_for_them():
    with pytest.raises(Exception, match="pass steps="):
        torch.onnx.export(
            Scorer(None).eval(), (make_random_tensor(3, 2, dtype=torch.float32),), dynamo=True
        )


def test_rows_and_steps_are_exclusive(tmp_path):
    with pytest.raises(ValueError, match="not both"):
        of.export_onnx(make_flow(2), tmp_path / "model.onnx", make_random_tensor(5, 2), steps=2)


@pytest.fixture(scope="module")
def whole_table():
    """A conditional flow with every kind of discrete variable, and 200 rows as tensors."""
    generator, row_count = np.random.default_rng(0), 1000
    u, v, w, age = generator.normal(size=(4, row_count))
    frame = pd.DataFrame(
        {
            "kind": np.where(u + generator.normal(size=row_count) > 0, "a", "b"),
            "gain": np.where(v < 0, 0, np.exp(v + u / 2)),
            "sparse": np.where(generator.random(row_count) < 0.3, np.nan, u + w),
            "capped": (u + age).clip(max=1),
        }
    )
    context = pd.DataFrame({"group": np.where(w > 0, "x", "y"), "age": age})
    context.loc[::9, "age"] = np.nan
    flow = of.fit(frame, context, iterations=30, hidden=8, progress=False)
    x, context = flow.encoder.convert_data(frame[:200], context[:200])
    return flow, x.contiguous(), context.contiguous()


@pytest.fixture(scope="module")
def whole_table_scorer(whole_table, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    of.export_onnx(whole_table[0], path, *whole_table[1:])
    return path


@pytest.mark.parametrize(
    ("values", "context_values"),
    [
        pytest.param({}, {}, id="exact rows"),
        pytest.param({1: 0.0, 2: math.nan, 3: 1.0}, {}, id="no free coordinate"),
        pytest.param({3: math.nan}, {}, id="new blank number"),
        pytest.param({0: math.nan, 1: math.nan}, {}, id="new blank category and point mass"),
        pytest.param(dict.fromkeys(range(4), math.nan), {}, id="all blank"),
        pytest.param({0: -1.0}, {}, id="unseen code"),
        pytest.param({3: math.nan}, {0: -1.0, 1: math.nan}, id="unseen and blank context"),
    ],
)
@torch.no_grad()
def test_whole_table_scores_match_the_flow(
    values, context_values, whole_table, whole_table_scorer, run_model
):
    flow, x, context = whole_table[0], whole_table[1].clone(), whole_table[2].clone()
    for tensor, replacements in ((x, values), (context, context_values)):
        for column, value in replacements.items():
            tensor[::3, column] = value  # These 67 rows need two chunks of candidates.
    actual = run_model(whole_table_scorer, x=x, context=context).double()
    torch.testing.assert_close(actual, flow.log_prob(x, context), atol=flow.tolerance, rtol=0)


def test_whole_table_scores_of_empty_batch_and_infinite_value(
    whole_table, whole_table_scorer, run_model
):
    x, context = whole_table[1][:2].clone(), whole_table[2][:2]
    assert run_model(whole_table_scorer, x=x[:0], context=context[:0]).shape == (0,)
    x[:, 0], x[0, 3] = math.nan, math.inf
    assert run_model(whole_table_scorer, x=x, context=context).isnan().tolist() == [True, False]


def test_whole_table_metadata_has_labels(whole_table_scorer):
    metadata = read_metadata(whole_table_scorer)
    assert json.loads(metadata["categories"]) == {"kind": ["a", "b"]}
    assert json.loads(metadata["context_categories"]) == {"group": ["x", "y"]}


def test_whole_table_samples_match_the_flow(whole_table, run_model, tmp_path):
    (flow, _, context), path, generator = whole_table, tmp_path / "model.onnx", torch.Generator()
    of.export_onnx(flow, path, method="sample", steps=4)
    noise = torch.randn(len(context), flow.noise_features, generator=generator.manual_seed(0))
    expected = flow.sample((), context, 4, generator.manual_seed(0))
    assert expected[:, 1].eq(0).any() and expected[:, 2].isnan().any()
    noise[0, -1] = expected[0] = math.nan
    actual = run_model(path, noise=noise, context=context)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, equal_nan=True)
