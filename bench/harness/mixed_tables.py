"""Whole tables for the `synthesis` suite: numbers, categories, point masses and missing values."""

from pathlib import Path

import numpy as np
import pandas as pd

from bench.harness.datasets import DATASET_FILES

# The accepted file names of each table; docs/benchmarks.md gives their sources.
MIXED_TABLE_FILES = {"housing": (DATASET_FILES["housing"],), "census": ("adult.csv", "adult.data")}
# adult.data has no header line. These names are from adult.names.
CENSUS_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)


def find_table_file(data_directory: Path, name: str) -> Path:
    """Returns the first existing file of the table `name`, or else its last accepted path."""
    paths = [data_directory / file_name for file_name in MIXED_TABLE_FILES[name]]
    return next((path for path in paths if path.is_file()), paths[-1])


def load_mixed_table(data_directory: Path, name: str) -> pd.DataFrame:
    path = find_table_file(data_directory, name)
    names = list(CENSUS_COLUMNS) if path.suffix == ".data" else None
    return pd.read_csv(path, names=names, skipinitialspace=True, na_values="?")


def make_census_table(row_count: int) -> pd.DataFrame:
    """Returns a seeded census-like table, whose columns depend on each other."""
    generator = np.random.default_rng(0)
    age = (17 + generator.gamma(2.5, 9, row_count)).clip(max=90).astype(int)
    factors = np.c_[np.log(age / 36) * 3, generator.normal(size=(row_count, 2))]

    def sample_codes(level_count: int) -> np.ndarray:
        """Samples a softmax regression on `factors`, with Zipf-distributed base rates."""
        logits = factors @ generator.normal(size=(3, level_count))
        logits -= 1.5 * np.log(np.arange(1, level_count + 1))
        return (logits + generator.gumbel(size=logits.shape)).argmax(1)

    level_counts = {"workclass": 8, "education": 16, "marital": 6, "occupation": 14, "country": 40}
    codes = {name: sample_codes(count) for name, count in level_counts.items()}
    frame = pd.DataFrame({name: [f"{name}-{code}" for code in codes[name]] for name in codes})
    frame.loc[factors[:, 1] < -1.6, ["workclass", "occupation"]] = np.nan
    wealth = factors.sum(1) + codes["education"] / 4 + generator.logistic(size=row_count)
    hours = generator.normal(40 + 5 * factors[:, 1], 10).clip(1, 99).astype(int)
    gain = generator.lognormal(7 + wealth / 4).clip(max=99_999).astype(int)
    return frame.assign(
        age=age,
        education_years=codes["education"] + 1,
        weight=generator.lognormal(12 + 0.2 * factors[:, 2], 0.5).astype(int),
        gain=np.where(wealth > 4, gain, 0),
        hours=np.where(generator.random(row_count) < 0.45, 40, hours),
        income=np.where(wealth > 2.5, "high", "low"),
    )


def split_table(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the training and the held-out rows, 80:20. No row is in both."""
    frame = frame.drop_duplicates().sample(frac=1, random_state=0)
    held_out_count = len(frame) // 5
    parts = frame[held_out_count:], frame[:held_out_count]
    return parts[0].reset_index(drop=True), parts[1].reset_index(drop=True)
