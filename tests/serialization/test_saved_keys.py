"""Pins the keys of every kind of saved file and state dict. A change here is a format change."""

import json

import pandas as pd
import pytest
import safetensors
import torch

import otflow_ext as of
from games import make_solution, make_time_varying_network
from otflow_ext.experiments import Autoencoder
from support import DATA_DIRECTORY


def make_keys(names, prefix=""):
    return [prefix + name for name in names.split()]


POTENTIAL_NAMES = """A c.weight c.bias w.weight
    N.layers.0.weight N.layers.0.bias N.layers.1.weight N.layers.1.bias"""
ENCODER_KEYS = [
    *make_keys("kept slopes offsets slack limits grids", "layout."),
    *make_keys("shift scale bounds fences", "scale."),
    *make_keys("shift scale bounds fences", "context_scale."),
    *make_keys("mixing mean regression whitening", "warp."),
    *make_keys("bends knots gains smoothing", "warp.marginal."),
    *make_keys("bends knots gains smoothing", "warp.radial."),
]
FITTED_STATE_KEYS = make_keys(POTENTIAL_NAMES, "potential.") + ENCODER_KEYS
HISTORY_NAMES = "records best gaussian_nll training_rows validation_rows skipped_steps stopped"


def assert_keys(mapping, names):
    assert sorted(mapping) == sorted(names.split())


def read_file(path, format_name):
    """Return the decoded metadata and the tensor names, without the package's reader."""
    with safetensors.safe_open(path, "pt") as file:
        entries, tensor_names = file.metadata(), set(file.keys())
    assert (entries.pop("format"), entries.pop("version")) == (format_name, "2")
    assert entries.pop("checksum").startswith("sha256:")
    return {key: json.loads(text) for key, text in entries.items()}, tensor_names


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    path, table = (
        tmp_path_factory.mktemp("fit") / "model",
        pd.read_csv(DATA_DIRECTORY / "v1/table.csv"),
    )
    settings = {"iterations": 2, "hidden": 4, "layers": 2, "numeric_only": True}
    of.fit(table.iloc[:, :5], table["size"], checkpoint=path, context_network=False, **settings)
    return path


def test_state_dict_keys(checkpoint_path):
    assert list(of.Potential(2).state_dict()) == make_keys(POTENTIAL_NAMES)
    assert list(of.OTFlow(2).state_dict()) == make_keys(POTENTIAL_NAMES, "potential.")
    state = of.load(checkpoint_path).state_dict()
    assert list(state) == FITTED_STATE_KEYS
    assert_keys(state._metadata[""], "version columns")
    assert_keys(state._metadata["potential"], "version quadratic masked")


def test_flow_file_keys(tmp_path):
    of.OTFlow(2).save(tmp_path / "model")
    metadata, tensor_names = read_file(tmp_path / "model", "otflow_ext.OTFlow")
    assert metadata == {
        "potential": {"context": 0, "quadratic": "low_rank"},
        "settings": {"tolerance": 0.01, "max_steps": 4096},
    }
    assert_keys(tensor_names, POTENTIAL_NAMES)


@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_fitted_flow_file_keys(checkpoint_path, tmp_path, is_checkpoint):
    flow = of.load(checkpoint_path)
    flow.save(tmp_path / "model")
    path = checkpoint_path if is_checkpoint else tmp_path / "model"
    metadata, tensor_names = read_file(path, "otflow_ext.OTFlow")
    assert_keys(metadata, "potential settings fit" + " run_id" * is_checkpoint)
    fit_names = "columns context_columns notes history training_steps dtype bounded knots table"
    assert_keys(metadata["fit"], fit_names)
    assert_keys(metadata["fit"]["history"], HISTORY_NAMES)
    record_fields = [
        "iteration",
        "seconds",
        "training_nll",
        "validation_nll",
        "fixed_step_nll",
        "steps",
    ]
    expected_record = [getattr(flow.history.records[-1], name) for name in record_fields]
    assert metadata["fit"]["history"]["records"][-1] == expected_record
    assert tensor_names == {*make_keys(POTENTIAL_NAMES), *(f"fit.{key}" for key in ENCODER_KEYS)}


def test_whole_table_file_keys(tmp_path):
    table = pd.DataFrame({"kind": ["a", "b", None] * 100, "size": range(300)})
    of.fit(table, iterations=1, hidden=4, layers=2).save(tmp_path / "model")
    metadata, tensor_names = read_file(tmp_path / "model", "otflow_ext.OTFlow")
    column = {"labels": None, "categories": None, "ordered": False}
    field = {"values": [], "rest": True, "blanks": False, "exact_blanks": False, "isolated": False}
    blanks = {"blanks": True, "exact_blanks": True}
    assert metadata["fit"]["table"] == {
        "columns": [
            column | {"name": "kind", "key": "kind", "dtype": "str", "labels": ["a", "b"]},
            column | {"name": "size", "key": "size", "dtype": "int64"},
        ],
        "context_columns": [],
        "fields": [
            field | {"kind": "category", "columns": [0], "values": [0, 1], "rest": False} | blanks,
            {"kind": "continuous", "columns": [1]} | field,
        ],
        "context_fields": [],
        "numeric_only": False,
        "seed": 0,
        "context_network_width": 0,
        "embedded_shape": None,
        "sharp_bound_columns": [],
    }
    keys = [
        "layout.sample_limits",
        *make_keys("frequencies gains", "discrete.context_one_hot."),
        *make_keys("input hidden output direct", "discrete.network."),
        *make_keys("frequencies gains", "discrete.network.one_hot."),
        *make_keys("input affine embedding", "discrete.conditioner."),
    ]
    expected = {*make_keys(POTENTIAL_NAMES), *(f"fit.{key}" for key in ENCODER_KEYS + keys)}
    assert tensor_names == expected


def test_sharp_bound_file_keys(tmp_path):
    x = torch.rand(200, 2)
    flow = of.fit(x, x[:, 1] + 0.01 * torch.randn(200), bounds=(0, 1), iterations=1, hidden=4)
    flow.save(tmp_path / "model")
    metadata, tensor_names = read_file(tmp_path / "model", "otflow_ext.OTFlow")
    assert metadata["fit"]["table"]["sharp_bound_columns"] == [1]
    assert "fit.conditioner.bound_projection" in tensor_names


def test_embedded_flow_file_keys(tmp_path):
    x, context = torch.randn(50, 2), torch.randn(50, 3, 4)
    flow = of.fit(x, context, embedding=torch.nn.Linear(4, 1), iterations=1, hidden=4, layers=2)
    flow.save(tmp_path / "model")
    metadata, tensor_names = read_file(tmp_path / "model", "otflow_ext.OTFlow")
    table = metadata["fit"]["table"]
    assert (table["context_network_width"], table["embedded_shape"]) == (16, [3, 4])
    keys = [
        *make_keys("layers.0 layers.1 layers.2 layers.3 output", "conditioner."),
        *make_keys("shift scale module.weight module.bias", "embedding."),
    ]
    expected = {*make_keys(POTENTIAL_NAMES), *(f"fit.{key}" for key in ENCODER_KEYS + keys)}
    assert tensor_names == expected


def test_training_state_keys(checkpoint_path):
    path = f"{checkpoint_path}.training-state"
    metadata, tensor_names = read_file(path, "otflow_ext.TrainingState")
    assert_keys(metadata, "run_id fingerprint state version_1_grids batch_size")
    state = metadata["state"]
    assert_keys(state, "progress history start_nll optimizer best live average")
    assert_keys(
        state["progress"],
        """iteration seconds validation_seconds steps step_error cuts failures last_gain
        gain_score best_score nll_sum nll_rows""",
    )
    assert_keys(state["history"], HISTORY_NAMES)
    assert state["start_nll"] == {"$tensor": "state/start_nll", "order": [0]}
    assert_keys(state["optimizer"], "state param_groups")
    assert_keys(state["optimizer"]["state"], "0 1 2 3 4 5 6 7 8 9")
    assert_keys(state["optimizer"]["state"]["0"], "rotated_exp_avg exp_avg_sq GG Q")
    assert_keys(state["optimizer"]["param_groups"][0], "step")
    models = ("best", "live", "average")
    expected = {f"state/{model}/{key}" for model in models for key in FITTED_STATE_KEYS}
    actual = {name for name in tensor_names if not name.startswith("state/optimizer/state/")}
    assert actual == {"state/start_nll", *expected}


def test_game_solution_file_keys(tmp_path):
    of.mfg.load(DATA_DIRECTORY / "mfg_v1.otflow").save(tmp_path / "game")
    metadata, tensor_names = read_file(tmp_path / "game", "otflow_ext.mfg.Solution")
    normal = "initial.component_distribution.base_distribution"
    initial = {
        "family": "MixtureSameFamily",
        "mixture_distribution": {
            "family": "Categorical",
            "logits": "initial.mixture_distribution.logits",
        },
        "component_distribution": {
            "family": "Independent",
            "base_distribution": {
                "family": "Normal",
                "loc": f"{normal}.loc",
                "scale": f"{normal}.scale",
            },
            "reinterpreted_batch_ndims": 1,
        },
    }
    solution = {
        "scale": 1.5,
        "duration": 1.25,
        "transport_weight": 2.0,
        "initial": initial,
        "estimate": {
            "objective": 3.0,
            "standard_error": 0.001,
            "parts": {"transport": 1.0, "kl": 2.0},
            "hjb_residual": 0.02,
        },
        "audits": [[50, 4, 3.25, 3.5]],
        "status": {"converged": None, "warnings": []},
    }
    assert metadata == {"solution": solution}
    assert tensor_names == {
        *make_keys(f"centre initial.mixture_distribution.logits {normal}.loc {normal}.scale"),
        *make_keys(POTENTIAL_NAMES, "potential."),
    }


def test_game_solution_with_diffusion_file_keys(tmp_path):
    make_solution(network=make_time_varying_network(0.3)).save(tmp_path / "game")
    metadata, tensor_names = read_file(tmp_path / "game", "otflow_ext.mfg.Solution")
    expected = {
        "diffusion": 0.3,
        "dilation": {"contraction": -0.4, "spreading": 1.5},
        "simulation": {"objective": 3.01, "standard_error": 0.02},
    }
    assert {key: metadata["solution"][key] for key in expected} == expected
    names = f"{POTENTIAL_NAMES} time.matrices time.vectors time.offsets"
    assert {name for name in tensor_names if not name.startswith("initial.")} == {
        *make_keys("centre drift"),
        *make_keys(names, "potential."),
        *make_keys(names, "log_density."),
    }


def test_autoencoder_file_keys(tmp_path):
    autoencoder, names = (
        Autoencoder(3),
        "layer1.weight layer1.bias layer2.weight layer2.bias mu std",
    )
    autoencoder.save(tmp_path / "model")
    metadata, tensor_names = read_file(tmp_path / "model", "otflow_ext.experiments.Autoencoder")
    assert metadata == {}
    assert_keys(tensor_names, names)
    assert_keys(autoencoder.state_dict(), names)


@pytest.mark.filterwarnings("ignore::otflow_ext.ConvergenceWarning")
def test_transport_keys(tmp_path):
    source = torch.randn(400, 2)
    of.fit_transport(source, torch.randn(400, 2) ** 3, iterations=60, hidden=8, layers=2).save(
        tmp_path / "map"
    )
    metadata, tensor_names = read_file(tmp_path / "map", "otflow_ext.Transport")
    assert_keys(metadata, "times columns notes segments")
    (segment,) = metadata["segments"]
    assert_keys(segment, "reversed report")
    assert_keys(
        segment["report"],
        """squared_distance standard_error mismatch mismatch_standard_error linear_mismatch
        mismatched_columns non_invertible_fraction is_linear converged iterations""",
    )
    expected = make_keys(POTENTIAL_NAMES.replace("c.bias", "scales"), "0.")
    expected += [
        key
        for side in ("source", "target")
        for key in make_keys("mean encoder decoder", f"0.{side}.")
    ]
    assert tensor_names == set(expected)
