"""Trains an autoencoder on MNIST and a flow on its codes, and generates images from both."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from otflow_ext._tabular.fit import fit
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._training.loop import TrainingLoop
from otflow_ext._training.optimizer import step_optimizer
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.logger import logger
from otflow_ext.experiments._autoencoder import Autoencoder
from otflow_ext.experiments._mnist_data import Digits, load_mnist
from otflow_ext.experiments._presets import MNIST_ITERATIONS
from otflow_ext.experiments._training import RunOptions, iterate_batches

_GRID_SIDE = 10
_AUTOENCODER_TIME_FRACTION = 0.15


class ImageGrids(NamedTuple):
    """Square grids of images, each of shape (n, n, 28, 28), with pixels from 0 to 1."""

    reconstructions: Tensor  # rows of test images alternate with their reconstructions
    samples: Tensor
    interpolation: Tensor  # bilinear in the noise, between the first four test images


def load_digits(path: AnyPath, code_count: int, device: torch.device) -> Digits:
    """Load MNIST onto `device`, and check that it has enough images for `code_count` codes."""
    train, test = load_mnist(path)
    if len(train) < (minimum := 2 * code_count + 10):
        raise InputValueError(
            f"{code_count} codes need {minimum} training images; {path} has {len(train)}"
        )
    return Digits(train.to(device), test.to(device))


def train_autoencoder(images: Tensor, code_count: int, options: RunOptions) -> Autoencoder:
    """Train an autoencoder on cross-entropy, standardize its codes, and freeze its weights."""
    torch.manual_seed(options.seed)
    autoencoder = Autoencoder(code_count).to(images.device)
    optimizer = torch.optim.Adam(autoencoder.parameters())
    budget = options.get_budget(MNIST_ITERATIONS, _AUTOENCODER_TIME_FRACTION)
    loop = TrainingLoop(budget, "autoencoder")
    for _, batch in zip(loop, iterate_batches(images, batch_size=256), strict=False):
        logits = autoencoder.layer2(autoencoder.compute_activations(batch))
        loss = binary_cross_entropy_with_logits(logits, batch.flatten(1) / 255)
        step_optimizer(optimizer, loss, learning_rate=0.003 * loop.learning_rate_factor)
    autoencoder.standardize_codes(images)
    return autoencoder.requires_grad_(False)


def compute_reconstruction_error(autoencoder: Autoencoder, images: Tensor) -> float:
    """Return the RMS error of the reconstructed `images`, for pixels from 0 to 1."""
    errors = autoencoder.decode(autoencoder.encode(images)) - images / 255
    return errors.square().mean().sqrt().item()


def count_constant_codes(autoencoder: Autoencoder) -> int:
    return int((autoencoder.std == 0).sum())


def train_code_flow(autoencoder: Autoencoder, images: Tensor, options: RunOptions) -> FittedFlow:
    """Fit a flow to the codes of `images`. `fit` excludes constant codes, which have no density."""
    budget = options.get_budget(MNIST_ITERATIONS, 1 - _AUTOENCODER_TIME_FRACTION)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)  # `fit` would log each code's point mass at ReLU's zero.
    try:
        return fit(
            autoencoder.encode(images),
            seed=options.seed,
            seconds=budget.seconds,
            iterations=budget.iterations,
            hidden=128,
            layers=3,
            batch_size=192,
            validation_rows=min(500, max(1, len(images) // 10)),
            backend=options.backend,
            distributed=False,
        )
    finally:
        logger.setLevel(previous_level)


def is_training_cut_short(flow: FittedFlow) -> bool:
    """Return whether `flow` is the initial Gaussian because training was interrupted or empty."""
    is_incomplete = flow.history.stopped == "interrupted" or not flow.history.records[-1].iteration
    return is_incomplete and not flow.history.best


@torch.no_grad()
def make_image_grids(
    autoencoder: Autoencoder, flow: FittedFlow, images: Tensor, seed: int
) -> ImageGrids:
    """Reconstruct and interpolate the first `images`, repeated if too few, and sample `flow`."""
    torch.manual_seed(seed)
    samples = autoencoder.decode(flow.sample((_GRID_SIDE, _GRID_SIDE)))

    images = images[torch.arange(_GRID_SIDE**2 // 2) % len(images)]
    rows = images.unflatten(0, (-1, _GRID_SIDE))
    pairs = torch.stack([rows / 255, autoencoder.decode(autoencoder.encode(rows))], 1)

    codes, selection = autoencoder.encode(images[:4]).double(), flow.encoder.column_selection
    # A test image can activate a code that was constant in training. Restore the constant, or the
    # image would lie outside the flow's support.
    corners, _ = flow(selection.restore_columns(selection.select_columns(codes), codes[:, :0]))
    fractions = torch.linspace(0, 1, _GRID_SIDE).to(corners)
    weights = torch.stack([1 - fractions, fractions], 1)
    noise = torch.einsum("ia,jb,abd->ijd", weights, weights, corners.unflatten(0, (2, 2)))
    return ImageGrids(pairs.flatten(0, 1), samples, autoencoder.decode(flow.generate(noise)))
