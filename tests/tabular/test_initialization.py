"""The model that training starts from."""

import numpy as np
import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular import chunks
from otflow_ext._tabular.initialization.flow import Gaussian
from support import make_random_tensor


def test_gaussian_from_many_chunks_is_the_least_squares_fit(monkeypatch):
    monkeypatch.setattr(chunks, "get_chunk_row_count", lambda *_: 1)
    context = 5 + make_random_tensor(300, 2)
    x = context @ make_random_tensor(2, 3) + make_random_tensor(300, 3) @ make_random_tensor(3, 3)
    whitened = Gaussian.fit(x, context[:, [0, 1, 1]]).whiten(x, context[:, [0, 1, 1]])
    moments = whitened.T @ torch.cat([whitened, context], 1) / 300
    torch.testing.assert_close(moments, torch.eye(3, 5, dtype=torch.float64))


@pytest.mark.parametrize("sign", [1, -1])
def test_samples_stay_near_a_rare_distant_group(sign):
    generator = np.random.default_rng(0)
    column = np.where(generator.random(5000) < 0.99, 0, generator.integers(1000, 3000, 5000))
    flow = of.fit(sign * column, iterations=600, hidden=8)
    samples = sign * flow.sample((20_000,), generator=torch.Generator().manual_seed(0))
    assert samples.mean() == pytest.approx(column.mean(), rel=0.5)
    assert samples.abs().max() < 100 * column.max()
