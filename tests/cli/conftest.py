import shutil

import numpy as np
import pandas as pd
import pytest

from command_line import FRAME, SMALL_FIT, run_otflow


@pytest.fixture(scope="session")
def fitted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fitted")
    FRAME.to_csv(directory / "data.csv", index=False)
    options = f"--context size --bounds share=0:1 --bounds count=0: {SMALL_FIT}"
    run_otflow(f"fit {directory}/data.csv --output {directory}/model {options}")
    return directory


@pytest.fixture
def model_directory(fitted_directory, tmp_path, monkeypatch):
    """A new working directory with `FRAME` as data.csv, and a conditional `model` of it."""
    shutil.copytree(fitted_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def fitted_labels_directory(tmp_path_factory):
    generator, row_count = np.random.default_rng(0), 600
    kind = generator.integers(0, 4, row_count)
    frame = pd.DataFrame(
        {
            "id": [f"r{index}" for index in range(row_count)],
            "kind": np.array(["=1+1", "a, b", "007", "None"])[kind],
            "weight": 10 * kind + generator.normal(size=row_count),
            "visits": generator.integers(0, 500, row_count),
            "member": generator.random(row_count) < 0.3,
            "rooms": generator.integers(1, 4, row_count),
        }
    )
    frame.loc[::5, "weight"], frame.loc[1::10, "kind"] = np.nan, None
    directory = tmp_path_factory.mktemp("labels")
    frame.to_csv(directory / "data.csv", index=False)
    run_otflow(f"fit {directory}/data.csv --output {directory}/model {SMALL_FIT}")
    return directory


@pytest.fixture
def labelled_frame(fitted_labels_directory, tmp_path, monkeypatch):
    """A table with labels and blanks, as data.csv beside its `model` in a new working directory."""
    shutil.copytree(fitted_labels_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return pd.read_csv("data.csv", keep_default_na=False, na_values="")
