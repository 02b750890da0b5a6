import numpy as np
import pytest

from otflow_ext._io.comparison import HeldOutRows
from otflow_ext._io.sample_quality import compute_classifier_auc, summarize_closest_records

IS_CATEGORY = np.array([False, True])


def make_rows(seed, row_count=400):
    generator = np.random.default_rng(seed)
    return np.c_[generator.normal(size=row_count), generator.integers(0, 3, row_count)]


def test_auc_is_one_half_for_equal_distributions_with_a_shared_context():
    real, samples = (np.c_[make_rows(seed), np.arange(400)] for seed in (0, 1))
    auc = compute_classifier_auc(real, samples, np.array([False, True, False]))
    assert auc == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(("column", "value"), [(0, np.nan), (1, np.nan), (1, 7), (1, -1)])
def test_auc_detects_blanks_and_other_categories(column, value):
    (samples := make_rows(1))[:, column] = value
    assert compute_classifier_auc(make_rows(0), samples, IS_CATEGORY) > 0.99


@pytest.mark.parametrize(
    ("row", "expected"),
    [([10, 0], 0), ([4, 0], 0.6), ([10, 5], 1), ([10, np.nan], 1), ([np.nan, 1], 2**0.5)],
)
def test_distance_counts_standard_deviations_and_mismatches(row, expected):
    reference = np.array([[10.0, 0], [-10, 1]])
    held_out = HeldOutRows("file", reference, reference, 2)
    summary, _ = summarize_closest_records(np.array([row], float), held_out, IS_CATEGORY)
    assert summary.median == pytest.approx(expected) and summary.copy_fraction == (expected == 0)


def test_copies_are_detected_and_leave_one_out_excludes_each_row():
    rows = make_rows(0)
    held_out = HeldOutRows("leave-one-out", rows, rows, len(rows))
    copies, own = summarize_closest_records(rows[::-1], held_out, IS_CATEGORY)
    assert (copies.copy_fraction, own.copy_fraction) == (1, 0)
    fresh, _ = summarize_closest_records(make_rows(1), held_out, IS_CATEGORY)
    assert fresh.median == pytest.approx(own.median, rel=0.3)
