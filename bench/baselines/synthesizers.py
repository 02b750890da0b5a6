"""Other synthesizers of whole tables. Each trains on a frame, and returns a sampling function."""

import importlib
import itertools
import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
import pandas as pd
from scipy import stats

type FrameSampler = Callable[[int], pd.DataFrame]  # from a row count


def train_copula(frame: pd.DataFrame, seed: int) -> FrameSampler:
    """Fits a Gaussian copula with empirical marginals, which keep point masses and missing values.

    Ties get random ranks. Categories are ordered by frequency, and missing values come last.
    """
    generator, sorted_columns, ranks = np.random.default_rng(seed), {}, []
    for name, column in frame.items():
        is_numeric = pd.api.types.is_numeric_dtype(column)
        keys = column if is_numeric else column.map(column.value_counts().rank(method="first"))
        order = np.lexsort([generator.random(len(frame)), keys.to_numpy(float)])
        sorted_columns[name] = column.array[order]
        ranks.append(order.argsort())
    correlation = np.corrcoef(stats.norm.ppf((np.array(ranks) + 0.5) / len(frame)))

    def sample_frame(row_count: int) -> pd.DataFrame:
        scores = generator.multivariate_normal(np.zeros(len(ranks)), correlation, row_count)
        indices = (stats.norm.cdf(scores) * len(frame)).astype(int).clip(max=len(frame) - 1)
        columns = zip(sorted_columns.items(), indices.T, strict=True)
        return pd.DataFrame({name: values[index] for (name, values), index in columns})

    return sample_frame


def train_neural_model(
    class_name: str, frame: pd.DataFrame, seconds: float, seed: int
) -> FrameSampler:
    """Trains the ctgan package's `class_name` at its defaults, for the epochs that fill `seconds`.

    Its authors' `FloatFormatter` restores the rounding, range and missing values of each number.
    """
    from rdt.transformers import FloatFormatter

    deadline = time.perf_counter() + seconds
    text_names = list(frame.select_dtypes(exclude="number"))
    # rdt is written for pandas 2, whose text columns have the dtype object.
    data, formatters = frame.astype(dict.fromkeys(text_names, object)), []
    for name in frame.select_dtypes("number"):
        formatters.append(FloatFormatter(learn_rounding_scheme=True, enforce_min_max_values=True))
        data = formatters[-1].fit_transform(data, name)

    def iterate_epochs(epochs: range, disable: bool) -> Iterator[int]:
        return itertools.takewhile(
            lambda epoch: epoch == 0 or time.perf_counter() < deadline, itertools.count()
        )

    module = importlib.import_module(f"ctgan.synthesizers.{class_name.lower()}")
    model = getattr(module, class_name)(enable_gpu=False)
    model.set_random_state(seed)
    # The package has no time limit or callback. It takes its epochs from `tqdm(range(epochs))`.
    with mock.patch.object(module, "tqdm", iterate_epochs):
        model.fit(data, text_names)

    def sample_frame(row_count: int) -> pd.DataFrame:
        samples = model.sample(row_count)
        for formatter in formatters:
            samples = formatter.reverse_transform(samples)
        return samples[frame.columns].astype(frame.dtypes)

    return sample_frame
