"""Data and comparisons for the tests of `fit` and the commands."""

import math

import numpy as np
import pandas as pd
import torch

SMALL_FIT_SETTINGS = {"hidden": 16, "batch_size": 128}


def make_banana_rows(row_count, seed=0):
    """Samples (a, a² + b / 2) for standard normal a and b."""
    a, b = np.random.default_rng(seed).normal(size=(2, row_count))
    return np.stack([a, a**2 + 0.5 * b], 1)


def compute_banana_nll(x):
    """Returns the mean NLL of `x` under the true density of `make_banana_rows`."""
    squares = x[:, 0] ** 2 + ((x[:, 1] - x[:, 0] ** 2) / 0.5) ** 2
    return squares.mean() / 2 + math.log(2 * math.pi * 0.5)


def make_mixed_frame(row_count=600, seed=0):
    """Returns one column of each kind that `fit` preprocesses, and "size" for the context."""
    generator = np.random.default_rng(seed)
    size = generator.uniform(10, 20, row_count)
    share, count = generator.beta(0.7, 2, row_count), generator.poisson(size / 5)
    columns = {
        "time": 1.7e9 + 100 * generator.normal(size=row_count),
        "share": share,
        "count": count,
        "price": (size / 10 + generator.exponential(size=row_count)).round(1),
        "version": 3.0,
        "total": 2 * share + count,
        "size": size,
    }
    return pd.DataFrame(columns)


def make_customer_frame(row_count=2000, seed=0):
    """Returns labels, a one-hot group, a point mass, and blanks at random and not at random."""
    generator = np.random.default_rng(seed)
    plan = generator.choice(3, row_count, p=[0.5, 0.3, 0.2])
    age = 40 + 8 * plan + 5 * generator.normal(size=row_count)
    spend = generator.lognormal(3 + plan / 2, 1) * (generator.random(row_count) > 0.8 - 0.3 * plan)
    columns = {
        "plan": np.array(["free", "plus", "=pro"])[plan],
        "age": np.where(generator.random(row_count) < 0.2, np.nan, age),
        "spend": spend,
        "seats": pd.array(generator.integers(1, 4, row_count), "Int64"),
        "is_active": generator.random(row_count) < 0.2 + 0.3 * plan,
    }
    frame = pd.DataFrame(columns)
    frame.loc[plan == 0, "seats"] = pd.NA
    region = pd.Series(generator.choice(["east", "north", "west"], row_count))
    return frame.join(pd.get_dummies(region, dtype="uint8"))


@torch.no_grad()
def compute_mean_nll(flow, x, context=None, steps=None):
    return float(-flow.log_prob(x, context, steps).mean())


def have_equal_weights(first, second):
    first_state, second_state = first.state_dict(), second.state_dict()
    return first_state.keys() == second_state.keys() and all(
        torch.equal(tensor, second_state[key]) for key, tensor in first_state.items()
    )
