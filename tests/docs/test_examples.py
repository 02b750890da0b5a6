"""The examples and the README's code run and learn their data."""

import math
import re
import runpy

import torch

from bench.harness.log_densities import compute_eight_schools_log_z
from support import REPOSITORY_ROOT


def test_vae_elbo_approaches_true_log_likelihood():
    elbo = runpy.run_path(REPOSITORY_ROOT / "examples/vae_prior.py")["main"]()
    entropy = math.log(4) - 32 * (0.05 * math.log(0.05) + 0.95 * math.log(0.95))
    assert -entropy - 0.6 < elbo < -entropy + 0.15


def test_conditional_flow_recovers_each_class():
    example = runpy.run_path(REPOSITORY_ROOT / "examples/conditional_embedding.py")
    samples = example["main"]()
    assert (samples.mean(0) - example["MEANS"]).abs().max() < 0.1
    assert (samples.std(0) - example["STD"]).abs().max() < 0.06


def test_posterior_is_calibrated(tmp_path):
    example = runpy.run_path(REPOSITORY_ROOT / "examples/posterior_coverage.py")
    coverage = example["main"](tmp_path / "coverage.png", iterations=200, observation_count=200)
    # 0.096 is the 5% critical value of the Kolmogorov-Smirnov test.
    assert (coverage - example["LEVELS"]).abs().max() < 0.096
    assert (tmp_path / "coverage.png").read_bytes().startswith(b"\x89PNG")


def test_readme_example_learns_its_data():
    namespace = {}
    blocks = re.findall(
        r"```python\n(.*?)```", (REPOSITORY_ROOT / "README.md").read_text(), re.DOTALL
    )
    exec(next(block for block in blocks if "flow.loss(" in block), namespace)
    data = namespace["data"]
    gaussian = torch.distributions.MultivariateNormal(data.mean(0), data.T.cov())
    assert namespace["log_density"].mean() > gaussian.log_prob(data).mean() + 0.1
    assert (namespace["samples"].T.cov() - data.T.cov()).abs().max() < 0.15


def test_variational_fit_recovers_eight_schools():
    posterior = runpy.run_path(REPOSITORY_ROOT / "examples/variational_fit.py")["main"](200)
    assert abs(posterior.report.log_z - compute_eight_schools_log_z()) < 0.1
    mean, spread = posterior.sample((4000,)).mean(0)[:2].tolist()
    assert abs(mean - 4.4) < 0.4 and abs(spread - 3.6) < 0.4
