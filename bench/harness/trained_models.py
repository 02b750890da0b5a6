"""The models of `solver_accuracy` and `default_calls`, trained from fixed seeds and cached."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import otflow_ext as of
from bench.harness.datasets import DATASET_FILES, Split, load_split, make_synthetic_split
from bench.harness.options import Options
from bench.harness.shapes import Shape, make_random_flow
from bench.harness.synthetic_data import SIMULATORS, sample_rows
from otflow_ext._training.optimizer import step_optimizer
from otflow_ext._training.soap import Soap
from otflow_ext.experiments import Autoencoder, load_mnist

TEST_ROWS = 2000  # the most that `get_test_rows` returns
TEST_SEED = 0  # Training data has positive seeds.


class Rows(NamedTuple):
    x: Tensor
    context: Tensor | None = None


class TableFit(NamedTuple):
    """`fit` on a table. With `numeric_only`, its potential has no mask and 0.1.0 can load it."""

    dataset: str | None  # None for synthetic rows
    hidden: int = 64
    layers: int = 3
    iterations: int = 1500

    def load_split(self, options: Options) -> Split:
        if self.dataset is None:
            return make_synthetic_split(features=3, row_count=1200)
        return load_split(options.data_directory, self.dataset)

    def build_flow(self, options: Options) -> of.OTFlow:
        rows = self.load_split(options).train
        sizes = {"hidden": self.hidden, "layers": self.layers}
        return of.fit(rows, iterations=self.iterations, numeric_only=True, progress=False, **sizes)

    def get_test_rows(self, options: Options) -> Rows:
        return Rows(self.load_split(options).test[:TEST_ROWS])


class PosteriorFit(NamedTuple):
    """`fit` on a simulator's parameters, with its observations as the context."""

    simulator: str
    iterations: int = 1000

    def build_flow(self, options: Options) -> of.OTFlow:
        parameters, observations = SIMULATORS[self.simulator](np.random.default_rng(1), 20_000)
        settings = {"iterations": self.iterations, "numeric_only": True}
        return of.fit(parameters, observations, progress=False, **settings)

    def get_test_rows(self, options: Options) -> Rows:
        arrays = SIMULATORS[self.simulator](np.random.default_rng(TEST_SEED), TEST_ROWS)
        return Rows(*map(torch.from_numpy, arrays))


class Checkpoint(NamedTuple):
    """A model that the OT-Flow authors trained."""

    name: str

    def get_path(self, options: Options) -> Path:
        return options.checkpoint_directory / f"{self.name}.pth"

    def build_flow(self, options: Options) -> of.OTFlow:
        return of.load(self.get_path(options)).float()

    @torch.no_grad()
    def get_test_rows(self, options: Options) -> Rows:
        if self.name == "swissroll":
            return Rows(sample_rows("swiss-roll", TEST_ROWS, TEST_SEED))
        if self.name == "mnist":
            images = load_mnist(options.data_directory / "mnist.npz").test[-TEST_ROWS:]
            return Rows(Autoencoder.load(self.get_path(options)).encode(images).float())
        with np.load(options.data_directory / DATASET_FILES[self.name]) as arrays:
            return Rows(torch.from_numpy(arrays["test"][-TEST_ROWS:]).float())


class PlainFlow(NamedTuple):
    """An `OTFlow` on a synthetic distribution. A low `hjb_weight` makes its paths stiff."""

    distribution: str
    hidden: int
    layers: int
    hjb_weight: float
    likelihood_weight: float = 100
    iterations: int = 1200

    def build_flow(self, options: Options) -> of.OTFlow:
        torch.manual_seed(0)
        flow = of.OTFlow(self.get_test_rows(options).x.shape[1], self.hidden, self.layers)
        optimizer = Soap([{"params": flow.parameters()}], weight_decay=0.02)
        for iteration in range(1, self.iterations + 1):
            batch = sample_rows(self.distribution, 192, seed=iteration)
            steps = 8 + iteration % 5  # A constant count would let the model fit its error.
            loss = flow.loss(batch, None, steps, self.likelihood_weight, self.hjb_weight)
            learning_rate = 0.02 * min(iteration / 30, 1, 2.02 - 2 * iteration / self.iterations)
            step_optimizer(
                optimizer, loss, learning_rate, max_gradient_norm=3 * self.likelihood_weight
            )
        return flow

    def get_test_rows(self, options: Options) -> Rows:
        return Rows(sample_rows(self.distribution, TEST_ROWS, TEST_SEED))


class RandomFlow(NamedTuple):
    """An untrained flow, whose network weights are multiplied by `gain`."""

    shape: Shape
    gain: float

    @torch.no_grad()
    def build_flow(self, options: Options) -> of.OTFlow:
        flow = make_random_flow(self.shape)
        for weight in flow.potential.N.parameters():
            weight.mul_(self.gain)
        return flow

    def get_test_rows(self, options: Options) -> Rows:
        generator = torch.Generator().manual_seed(TEST_SEED)
        return Rows(torch.randn(TEST_ROWS, self.shape.features, generator=generator))


type ModelRecipe = TableFit | PosteriorFit | Checkpoint | PlainFlow | RandomFlow

# The constants of the error control may be chosen on the tuning half only.
HALVES: dict[str, dict[str, ModelRecipe]] = {
    "tuning": {
        "two-spirals": PlainFlow("two-spirals", 32, 4, hjb_weight=1),
        "mixture-1d": PlainFlow("mixture-1d", 13, 3, hjb_weight=0),
        "checkerboard": PlainFlow("checkerboard", 27, 3, hjb_weight=0),
        "helix": PlainFlow("helix", 24, 4, hjb_weight=2, likelihood_weight=1000),
        "manifold-5d": PlainFlow("manifold-5d", 35, 3, hjb_weight=0.5),
        "fit-magic": TableFit("magic"),
        "fit-power": TableFit("power"),
        "miniboone": Checkpoint("miniboone"),
        "mixture-2d": PlainFlow("mixture-2d", 16, 2, hjb_weight=0),
        "funnel-10d": PlainFlow("funnel-10d", 32, 2, hjb_weight=1),
        "fit-hepmass": TableFit("hepmass"),
        "mnist": Checkpoint("mnist"),
        "shells-2d": PlainFlow("shells-2d", 20, 3, hjb_weight=5),
        "moons": PlainFlow("moons", 10, 2, hjb_weight=15),
        "manifold-13d": PlainFlow("manifold-13d", 48, 2, hjb_weight=0),
        "fit-two-moons": PosteriorFit("two-moons"),
        "fit-housing-deep": TableFit("housing", hidden=36, layers=5, iterations=800),
        "random-2d": RandomFlow(Shape(2, 19, 3), gain=3),
        "random-12d": RandomFlow(Shape(12, 32, 2), gain=3),
    },
    "held-out": {
        "fit-housing": TableFit("housing"),
        "fit-wine": TableFit("wine"),
        "fit-bsds": TableFit("bsds"),
        "swissroll": Checkpoint("swissroll"),
        "two-spirals-narrow": PlainFlow("two-spirals", 22, 3, hjb_weight=0),
        "intervals": PlainFlow("intervals", 16, 4, hjb_weight=0.5),
        "checkerboard-deep": PlainFlow("checkerboard", 32, 4, hjb_weight=2),
        "pinwheel": PlainFlow("pinwheel", 29, 3, hjb_weight=2, likelihood_weight=1000),
        "mixture-3d": PlainFlow("mixture-3d", 24, 2, hjb_weight=0),
        "shells-3d": PlainFlow("shells-3d", 30, 3, hjb_weight=1),
        "eight-gaussians": PlainFlow("eight-gaussians", 12, 2, hjb_weight=15),
        "funnel-3d": PlainFlow("funnel-3d", 17, 3, hjb_weight=0),
        "manifold-7d": PlainFlow("manifold-7d", 32, 3, hjb_weight=0.5),
        "manifold-20d": PlainFlow("manifold-20d", 44, 2, hjb_weight=0),
        "fit-slcp": PosteriorFit("slcp"),
        "fit-power-wide": TableFit("power", hidden=128, layers=2, iterations=800),
        "fit-miniboone": TableFit("miniboone", hidden=50, layers=2, iterations=800),
        "random-3d": RandomFlow(Shape(3, 16, 3), gain=3),
        "random-9d": RandomFlow(Shape(9, 37, 2), gain=3),
    },
}
# For runs without --data.
QUICK_HALVES: dict[str, dict[str, ModelRecipe]] = {
    "tuning": {"quick-moons": PlainFlow("moons", 10, 2, hjb_weight=1, iterations=40)},
    "held-out": {"quick-fit": TableFit(None, hidden=16, iterations=40)},
}
RECIPES = {
    name: recipe
    for half in (*HALVES.values(), *QUICK_HALVES.values())
    for name, recipe in half.items()
}


def get_model_path(name: str, options: Options) -> Path:
    """Returns the file of the model `name`, and trains the model if the file is missing."""
    path = options.cache_directory / f"{name}.otflow"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        RECIPES[name].build_flow(options).save(path)
    return path


def load_latent_flow(name: str, options: Options) -> tuple[of.OTFlow, Rows]:
    """Returns the plain flow of the model `name`, and its test rows in that flow's coordinates."""
    flow, rows = of.load(get_model_path(name, options)), RECIPES[name].get_test_rows(options)
    if not isinstance(flow, of.FittedFlow):
        return flow, rows
    with torch.no_grad():
        x, context, logdet = flow.encoder.encode(rows.x, rows.context, torch.float32)
    is_valid = logdet.isfinite()
    return flow.latent_flow, Rows(x[is_valid], None if context is None else context[is_valid])
