"""Detection of grids and point masses."""

import numpy as np
import pandas as pd
import pytest

import otflow_ext as of
from otflow_ext._tabular.preprocessing.quantization import detect_quantization
from support import SHARED
from tables import SMALL_FIT_SETTINGS

NORMAL_VALUES = np.random.default_rng(0).normal(size=2000)


@pytest.mark.parametrize(
    ("column", "step"),
    [
        (NORMAL_VALUES, 0),
        (NORMAL_VALUES.astype(np.float32), 0),
        (np.repeat(NORMAL_VALUES, 2), 0),
        (NORMAL_VALUES > 0, 1),
        (NORMAL_VALUES > 3, 1),
        (np.sign(NORMAL_VALUES), 2),
        ((1e6 * NORMAL_VALUES).round(), 1),
        (1.7e9 + 60 * NORMAL_VALUES.round(), 60),
        (NORMAL_VALUES.round(1), 0.1),
        ((20 + NORMAL_VALUES).round(2).astype(np.float32), 0.01),
        (np.where(np.arange(2000) % 30, NORMAL_VALUES.round(1), NORMAL_VALUES), 0.1),
        ((40 * NORMAL_VALUES).round() / 255, 1 / 255),
        (((3 * NORMAL_VALUES).round() - 0.123) / 2.9, 1 / 2.9),
    ],
)
def test_detects_the_grid_step(column, step):
    assert detect_quantization(column.astype(np.float64)).step == pytest.approx(step)


@pytest.mark.parametrize("fraction", [0.6, 0.91, 0.95, 0.995])
@pytest.mark.parametrize("dominant_values", [[0], [-999], [2000], [0, 1000], [0, 500, 1000, 1500]])
def test_dominant_values_do_not_set_the_step(fraction, dominant_values):
    generator = np.random.default_rng(0)
    is_dominant = generator.random(5000) < fraction
    dominant = generator.choice(dominant_values, 5000)
    other = generator.uniform(1000, 3000, 5000)
    assert detect_quantization(np.where(is_dominant, dominant, other.round())).step == 1
    assert detect_quantization(np.where(is_dominant, dominant, other)).step == 0


@pytest.mark.parametrize(
    ("other", "step"),
    [
        (np.ones(100), 1),
        (np.repeat([10.0, 20, 30], 20), 10),
        (np.arange(1, 61) * 0.25, 0.25),
        ((2000 + 300 * NORMAL_VALUES[:60]).round(2), 0.01),
    ],
)
def test_step_of_a_mostly_zero_column_is_that_of_its_other_values(other, step):
    assert detect_quantization(np.pad(other, (2000 - len(other), 0))).step == step


@pytest.mark.parametrize(
    ("dominant", "other", "step"),
    [
        (-999, NORMAL_VALUES[:160].round(2), 0.01),
        (-999, NORMAL_VALUES[:160], 0),
        (99999, np.arange(160) % 5, 1),
        (0, (1e7 + 100 * NORMAL_VALUES[:160]).round(), 1),
        (0, np.tile([0.1, 0.2, 0.3, 0.1 + 0.2], 40), 0.1),
    ],
)
def test_grid_does_not_merge_a_cluster_into_one_level(dominant, other, step):
    assert detect_quantization(np.append(np.full(1840, float(dominant)), other)).step == step


def test_dominant_value_on_no_grid_is_a_point_mass():
    quantization = detect_quantization(np.pad(2000 + 100 * NORMAL_VALUES[:60], (1940, 0)))
    assert quantization.point_masses == [0] and 0 < quantization.widths[0] < 15


def test_samples_of_a_mostly_zero_column_keep_its_zeros_and_its_range():
    generator = np.random.default_rng(0)
    column = np.where(generator.random(5000) < 0.95, 0, generator.integers(1000, 3000, 5000))
    flow = of.fit(column[:, None], iterations=200, numeric_only=True, **SMALL_FIT_SETTINGS)
    samples = flow.sample((5000,))
    assert flow.notes == ["dequantised '0' by 1"] and len(samples.unique()) > 150
    assert (samples == 0).double().mean() == pytest.approx(0.95, abs=0.03)
    assert samples[samples > 20].median() == pytest.approx(2000, rel=0.3)


def test_version_1_grid_reproduces_its_noise():
    column = np.pad(np.arange(1000.0, 1060), (1940, 0))
    assert detect_quantization(column, (1000.0, 0.0)).widths[0] == 1000
    assert detect_quantization(column, (1.0, 0.0)).widths[0] == pytest.approx(1059 / 200)


def test_noise_intervals_of_irregular_levels_do_not_overlap():
    column = np.log(1 + np.random.default_rng(0).poisson(3, 2000))
    values, first, counts = np.unique(column, return_index=True, return_counts=True)
    widths = detect_quantization(column).widths[first]
    assert (widths[counts > 1] > 0.05).all()
    assert ((widths[1:] + widths[:-1]) / 2 <= np.diff(values) + 1e-12).all()


def test_density_of_an_integer_column_equals_its_probabilities():
    column = np.random.default_rng(0).choice(3, 3000, p=[0.6, 0.3, 0.1])
    flow = of.fit(column, iterations=200, **SMALL_FIT_SETTINGS)
    probabilities = flow.log_prob([[0], [1], [2]]).exp()
    assert probabilities.tolist() == pytest.approx([0.6, 0.3, 0.1], rel=0.25)
    assert flow.sample((3000,)).unique().tolist() == [0, 1, 2]


@pytest.mark.shared
def test_wine_is_dequantized_at_its_recorded_precision():
    frame = pd.read_csv(SHARED / "data" / "winequality-white.csv", sep=";")
    steps = [
        detect_quantization(frame[name].to_numpy(float)).step
        for name in ("alcohol", "pH", "quality")
    ]
    assert steps == [0.1, 0.01, 1]
