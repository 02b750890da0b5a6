"""`fit(..., embedding=module)`."""

import copy
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import otflow_ext as of
from otflow_ext._tabular import trainer
from simulated_gpu import SimulatedGpu
from tables import SMALL_FIT_SETTINGS, have_equal_weights
from training_hooks import patch_loss

QUICK_FIT = {"iterations": 26, "hidden": 4, "batch_size": 64}


def simulate(row_count, seed=0):
    """Each channel is a parameter plus noise. The posterior's standard deviation is 1 / √13."""
    generator = np.random.default_rng(seed)
    theta = generator.normal(size=(row_count, 2))
    return theta, theta[..., None] + generator.normal(size=(row_count, 2, 12))


def make_embedding():
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(0.02), nn.AdaptiveAvgPool1d(1)
    return nn.Sequential(*layers)


THETA, SERIES = simulate(400)


@pytest.fixture(scope="module")
def flow():
    torch.manual_seed(0)
    return of.fit(*simulate(3000), embedding=make_embedding(), iterations=200, **SMALL_FIT_SETTINGS)


def test_embedding_learns_the_posterior(flow):
    theta, series = simulate(1000, seed=1)
    assert -flow.log_prob(theta, series).mean() < np.log(2 * np.pi * np.e / 13) + 0.2
    samples = flow.sample((500,), series[:3])
    assert samples.shape == (500, 3, 2)
    np.testing.assert_allclose(samples.mean(0), series[:3].sum(-1) / 13, atol=0.2)


def test_methods_agree_with_the_conditional_flow(flow):
    expected = flow.conditional_flow.log_prob(THETA[:5], flow.embed(SERIES[0]))
    assert torch.equal(flow.log_prob(THETA[:5], context=SERIES[0]), expected)
    assert torch.equal(flow.distribution(SERIES[0]).log_prob(torch.tensor(THETA[:5])), expected)
    z, _ = flow(THETA[:5], SERIES[:5])
    np.testing.assert_allclose(flow.generate(z, SERIES[:5]).detach(), THETA[:5], atol=0.01)
    assert flow.sample_frame(2, SERIES[:3]).shape == (6, 2)
    assert np.isfinite(flow.impute(np.array([[0, np.nan]]), SERIES[0])).all()
    assert flow.history.best and not flow.embedding.training


def test_gradients_reach_the_context_and_the_embedding(flow):
    series = torch.tensor(SERIES[:5], requires_grad=True)
    gradients = torch.autograd.grad(
        flow.loss(THETA[:5], series), [series, flow.embedding[0].weight]
    )
    assert all(gradient.any() for gradient in gradients)


def test_copy_has_its_own_settings(flow):
    for duplicate in (copy.deepcopy(flow), pickle.loads(pickle.dumps(flow))):
        duplicate.tolerance = 0.5
        assert duplicate.conditional_flow.latent_flow.tolerance == 0.5 != flow.tolerance


def test_saved_model_loads_into_a_new_module(flow, tmp_path):
    flow.save(tmp_path / "model")
    loaded = of.load(tmp_path / "model", embedding=make_embedding())
    assert torch.equal(loaded.log_prob(THETA, SERIES), flow.log_prob(THETA, SERIES))
    with pytest.raises(of.InputError, match=r"load\(path, embedding=module\)"):
        of.load(tmp_path / "model")
    with pytest.raises(of.InputError, match="does not match the saved weights"):
        of.load(tmp_path / "model", embedding=nn.Linear(2, 2))


def test_load_refuses_an_embedding_for_a_model_without_one(tmp_path):
    for model in (of.OTFlow(2), of.fit(THETA, iterations=1, hidden=4)):
        model.save(tmp_path / "model")
        with pytest.raises(of.InputError, match="embedding was given"):
            of.load(tmp_path / "model", embedding=make_embedding())


def test_fit_changes_neither_the_module_nor_frozen_weights_nor_the_generator():
    module = make_embedding()
    module[0].bias.requires_grad_(False)
    original, generator_state = copy.deepcopy(module), torch.get_rng_state()
    flow = of.fit(THETA, SERIES, embedding=module, **QUICK_FIT)
    assert have_equal_weights(module, original) and module.training
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert torch.equal(flow.embedding[0].bias, module[0].bias)
    assert not torch.equal(flow.embedding[0].weight, module[0].weight)
    assert flow.embedding[1].num_batches_tracked == flow.history.records[-1].iteration


def test_resumed_fit_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    def interrupt(loss):
        raise KeyboardInterrupt

    module, settings = make_embedding(), QUICK_FIT | {"iterations": 32}
    expected = of.fit(THETA, SERIES, embedding=module, **settings)
    settings["checkpoint"] = tmp_path / "model"
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="interrupted"):
        patch_loss(patch, {28}, interrupt)
        of.fit(THETA, SERIES, embedding=module, **settings)
    assert have_equal_weights(
        of.fit(THETA, SERIES, embedding=make_embedding(), **settings), expected
    )
    with pytest.raises(ValueError, match="other data or settings"):
        of.fit(THETA, SERIES + 1, embedding=module, **settings)


def test_dropped_rows_keep_the_pairing():
    theta, weights, module = THETA.copy(), np.arange(400) >= 10, nn.Flatten()
    theta[10:20], series = np.inf, np.where(weights[:, None, None], SERIES, np.nan)
    actual = of.fit(theta, series, weights=weights, embedding=module, **QUICK_FIT)
    expected = of.fit(THETA[20:], SERIES[20:], embedding=module, **QUICK_FIT)
    assert actual.history.validation_nll == pytest.approx(expected.history.validation_nll, abs=0.1)
    assert actual.history.validation_nll < actual.history.gaussian_nll - 1


def test_context_with_nan_gives_nan(flow):
    series = SERIES[:2].copy()
    series[0, 0, 0] = np.nan
    assert flow.log_prob(THETA[:2], series).isnan().tolist() == [True, False]
    assert flow.sample((), series).isnan().all(1).tolist() == [True, False]
    assert flow.log_prob(THETA[:0], series[:0]).shape == (0,)


def test_module_cannot_modify_the_context():
    context = torch.tensor(THETA + SERIES[..., 0])
    original = context.clone()
    flow = of.fit(THETA, context, embedding=nn.ReLU(inplace=True), iterations=1, hidden=4)
    flow.log_prob(THETA, context)
    assert torch.equal(context, original)


def test_small_values_are_rescaled_or_reported():
    context = 1e3 + 1e-6 * SERIES.mean(2)
    flow = of.fit(THETA, context, embedding=nn.Identity(), **QUICK_FIT)
    expected = of.fit(THETA, SERIES.mean(2), embedding=nn.Identity(), **QUICK_FIT).history
    assert flow.history.validation_nll == pytest.approx(expected.validation_nll, abs=0.05)
    assert flow.history.best and not flow.notes
    flow = of.fit(THETA, context, embedding=nn.Linear(2, 2), iterations=1, hidden=4)
    assert "unless its inputs are standardized" in flow.notes[0]


def test_row_order_is_not_a_regressor():
    flow = of.fit(np.arange(400.0), SERIES, embedding=make_embedding(), iterations=1, hidden=4)
    assert flow.sample((500,), SERIES[0]).std() == pytest.approx(116, rel=0.2)


def test_tokens_condition_a_category():
    tokens = np.arange(400) % 2
    frame = pd.DataFrame({"label": np.array(["a", "b"])[tokens], "value": THETA[:, 0]})
    flow = of.fit(frame, tokens, embedding=nn.Embedding(2, 3), **QUICK_FIT | {"iterations": 60})
    assert (flow.sample_frame(100, 1).label == "b").mean() > 0.9


def test_gpu_route_trains_without_a_graph(monkeypatch):
    SimulatedGpu(monkeypatch)
    monkeypatch.setattr(trainer, "DeviceLoop", loop := mock.Mock(wraps=trainer.DeviceLoop))
    flow = of.fit(THETA, SERIES, embedding=make_embedding(), **QUICK_FIT)
    assert flow.history.best and loop.call_args.args[1] is False


@pytest.mark.parametrize(
    ("context", "module", "message"),
    [
        (SERIES, torch.tanh, "must be a torch.nn.Module"),
        (None, nn.Flatten(), "needs a context"),
        (SERIES[:300], nn.Flatten(), "400 rows but context has 300"),
        (SERIES, nn.Linear(3, 2), r"fails on a batch of context of shape \(256, 2, 12\)"),
        (SERIES, nn.LSTM(12, 2), "to a tensor of shape .*; got tuple"),
        (pd.DataFrame(THETA), nn.Flatten(), "by position, not by column name"),
        (SERIES, nn.Linear(12, 2).half(), "float16"),
        (np.arange(400), nn.Embedding(400, 2, sparse=True), "sparse=False"),
        (np.arange(400), nn.Embedding(300, 2), "fails on a batch .* out of range"),
        (SERIES, nn.Flatten(0), r"to a tensor of shape \(256, \.\.\.\)"),
        (np.where(THETA[7, 0] == THETA, np.nan, THETA), nn.Flatten(), "1 rows .* is row 7"),
    ],
)
def test_invalid_arguments_name_the_cause(context, module, message):
    with pytest.raises(of.InputError, match=message):
        of.fit(THETA, context, embedding=module, iterations=1)


@pytest.mark.parametrize("context", [None, SERIES[0, 0], SERIES[..., :5]])
def test_context_must_have_the_training_shape(flow, context):
    with pytest.raises(of.InputError, match=r"shape \(\.\.\., 2, 12\)"):
        flow.sample((1,), context)


def test_export_names_the_conditional_flow(flow, tmp_path):
    pytest.importorskip("onnxscript")
    with pytest.raises(of.InputError, match="conditional_flow"):
        of.export_onnx(flow, tmp_path / "model.onnx")
