import numpy as np

from otflow_ext._io.row_sample import gather_rows, subsample_rows

ROWS = np.random.default_rng(0).random((50_000, 1))
BLOCKS = np.array_split(ROWS, 7)


def test_subsample_is_independent_of_a_table_generated_with_seed_0():
    rows = subsample_rows([ROWS], 1, 5000).rows
    np.testing.assert_allclose(np.quantile(rows, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.03)
    assert len(np.unique(rows)) == 5000
    assert np.array_equal(rows, subsample_rows([ROWS], 1, 5000).rows)


def test_subsample_is_uniform_over_blocks_and_describes_the_whole_table():
    sample = subsample_rows(BLOCKS, 1, 5000)
    assert np.array_equal(sample.rows, ROWS[sample.indices])
    np.testing.assert_allclose(np.histogram(sample.indices, 5)[0], 1000, rtol=0.1)
    assert (sample.row_count, sample.low, sample.high) == (len(ROWS), ROWS.min(), ROWS.max())


def test_rows_are_gathered_across_blocks():
    assert np.array_equal(gather_rows(BLOCKS, np.array([49_999, 3, 8000])), ROWS[[3, 8000, -1]])
