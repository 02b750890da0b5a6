"""The notes and the support of a preprocessed table."""

import numpy as np
import pandas as pd
import pytest

import otflow_ext as of
from otflow_ext._tabular.preprocessing.columns import preprocess_table
from support import make_random_tensor
from tables import SMALL_FIT_SETTINGS, make_mixed_frame

NORMAL_VALUES = np.random.default_rng(0).normal(size=2000)


def test_point_mass_gets_noise_and_a_note():
    table = preprocess_table(NORMAL_VALUES.clip(0), None, None)
    assert (table.noise_widths[NORMAL_VALUES > 0] == 0).all() and (
        table.noise_widths[NORMAL_VALUES < 0] > 0.005
    ).all()
    assert "pile up at 0.0" in table.notes[0]


def test_too_few_rows_are_reported():
    x = make_random_tensor(60, 20).numpy()
    assert not preprocess_table(x, None, None).notes
    assert "24 rows are too few" in preprocess_table(x[:24], None, None).notes[0]


def test_every_change_to_a_frame_is_noted_and_logged(caplog):
    frame = make_mixed_frame().assign(city="Oslo", day=pd.Timestamp("2020-01-01"), nothing=np.nan)
    frame["count"] = frame["count"].astype("Int64")
    frame.loc[3, "count"], frame.loc[4, "time"] = pd.NA, np.inf
    notes = of.fit(frame, iterations=1, numeric_only=True, **SMALL_FIT_SETTINGS).notes
    assert notes == [
        "left out text or date columns: 'city', 'day'",
        "left out empty columns: 'nothing'",
        "left out 2 rows with blank or infinite values in 'time', 'count'",
        "set aside constant columns, which samples restore: 'version'",
        "set aside duplicate or linearly dependent columns, which samples restore: 'total'",
        "dequantised 'count' by 1, 'price' by 0.1",
    ]
    assert caplog.messages == notes
    assert of.fit(frame, iterations=1, **SMALL_FIT_SETTINGS).notes == [
        "left out text or date columns: 'day'",
        "left out empty columns: 'nothing'",
        "left out 1 rows with infinite values in 'time'",
        "set aside constant columns, which samples restore: 'version'",
        "set aside duplicate or linearly dependent columns, which samples restore: 'total'",
        "modelled as categories: 'count', 'city'",
        "dequantised 'price' by 0.1",
    ]


def test_support_contains_the_noise_of_values_on_a_bound():
    column = np.arange(300) % 3
    table = preprocess_table(column, None, (0, 2))
    assert table.low < -0.5 and table.high > 2.5
    assert [*table.low, *table.high] == pytest.approx([-0.5, 2.5], abs=0.001)
