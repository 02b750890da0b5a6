"""`fit_log_density` on targets with a known normalizing constant."""

import itertools
import math
import time

import pytest
import torch
from torch.distributions import Gamma, MultivariateNormal, Normal, StudentT

import otflow_ext as of
from bench.harness.log_densities import evaluate_banana, evaluate_funnel
from otflow_ext._variational.trainer import Trainer
from simulated_gpu import SyncDetector, needs_gpu

pytestmark = pytest.mark.filterwarnings("error::otflow_ext.ConvergenceWarning")


def evaluate_quartic(x):
    return -(x**4).sum(1)


def evaluate_with_autograd(x, create_graph=True):
    """Returns `evaluate_quartic` minus the squared norm of x, which it gets from a gradient."""
    squares = x**2
    (gradient,) = torch.autograd.grad(squares.sum(), x, create_graph=create_graph)
    return -(squares**2 + gradient**2 / 4).sum(1)


def fit_briefly(log_density=evaluate_quartic, features=2, **keywords):
    keywords = {"iterations": 3, "report_samples": 256} | keywords
    return of.fit_log_density(log_density, features, **keywords)


def check_report(flow, log_z, max_kl):
    report = flow.report
    assert -4 * report.elbo_standard_error - 1e-4 < log_z - report.elbo < max_kl
    assert abs(report.log_z - log_z) < 4 * report.log_z_standard_error + 0.01


def test_badly_scaled_gaussian_far_from_origin_needs_no_iterations():
    scales = torch.logspace(-6, 6, 7, dtype=torch.float64)
    target = Normal(1e5 * scales, scales)
    flow = of.fit_log_density(lambda x: target.log_prob(x).sum(1) + 3, 7)
    assert (flow.history.stopped, len(flow.history.records)) == ("converged", 1)
    check_report(flow, 3, 1e-4)
    x = target.sample((100,))
    assert (flow.log_prob(x) - target.log_prob(x).sum(1)).abs().max() < 1e-3


def test_rows_that_the_function_rejects_are_outside_the_support():
    y = torch.randn(50, generator=torch.Generator().manual_seed(0))

    def evaluate_posterior(x):  # The search reaches a scale that underflows to 0.
        return Normal(x[:, :1], x[:, 1:].exp(), True).log_prob(y).sum(1) - (x**2).sum(1) / 200

    samples = fit_briefly(evaluate_posterior).sample((1000,))
    assert (samples.mean(0) - torch.stack([y.mean(), y.std().log()])).abs().max() < 0.03
    with pytest.raises(ValueError, match=r"(?s)scale.*for every row that was tried"):
        fit_briefly(lambda x: Normal(0, -x.abs(), validate_args=True).log_prob(x).sum(1))


def test_exponential_that_overflows_at_unit_scale():
    generator = torch.Generator().manual_seed(0)
    design = torch.randn(50, 3, generator=generator)
    counts = torch.poisson((design @ torch.tensor([0.5, 1, -0.5])).exp(), generator)
    design = design * torch.tensor([1, 10, 100])

    def evaluate_posterior(x):
        log_rates = x @ design.T
        return (counts * log_rates - log_rates.exp()).sum(1) - (x**2).sum(1) / 2

    for seed in (1, 2):
        assert fit_briefly(evaluate_posterior, 3, seed=seed).report.effective_sample_size > 200


def test_correlated_gaussian_in_100_dimensions():
    basis = torch.linalg.qr(torch.randn(100, 100, dtype=torch.float64)).Q
    factor = basis * torch.logspace(-2, 2, 100)
    target = MultivariateNormal(1e3 * basis[0], factor @ factor.T)
    check_report(fit_briefly(target.log_prob, 100), 0, 1e-3)


def test_narrow_heavy_tailed_target_far_from_origin():
    target = StudentT(3.0, 1e6, torch.tensor(0.01, dtype=torch.float64))
    flow = of.fit_log_density(lambda x: target.log_prob(x).sum(1), 2, iterations=100)
    check_report(flow, 0, 0.05)


def test_funnel_with_its_scale_in_the_last_coordinate():
    flow = of.fit_log_density(lambda x: evaluate_funnel(x.flip(1)), 4, iterations=250)
    check_report(flow, 0, 0.05)


def test_separated_modes_keep_their_weights():
    def evaluate_modes(x):
        return torch.logaddexp(-((x - 1005) ** 2) / 2, math.log(3) - (x - 995) ** 2 / 2)[:, 0]

    flow = of.fit_log_density(evaluate_modes, 1, iterations=200)
    check_report(flow, math.log(4 * math.sqrt(2 * math.pi)), 0.1)
    assert (flow.sample((4000,)) > 1000).double().mean() == pytest.approx(0.25, abs=0.05)


def test_initial_points_reveal_a_distant_mode():
    def evaluate_modes(x):
        return torch.logaddexp(-(x**2) / 2, -((x - 5000) ** 2) / 2)[:, 0]

    missed = fit_briefly(evaluate_modes, 1)
    assert missed.report.effective_sample_size > 250 and missed.sample((500,)).max() < 10
    with pytest.warns(of.ConvergenceWarning, match="effective sample size"):
        found = fit_briefly(evaluate_modes, 1, initial=[[0], [5000]])
    assert (found.sample((500,)) > 2500).double().mean() == pytest.approx(0.5, abs=0.2)


def test_bounds_of_each_kind():
    gamma = Gamma(3.0, 1e5)  # It raises for a negative value.

    def evaluate_bounded(x):
        assert ((x[:, 1] < -2) & (x[:, 2] > 1000) & (x[:, 2] < 3000)).all()
        return gamma.log_prob(x[:, 0]) + x[:, 1] + 2

    bounds = [(0, None), (None, -2), (1000, 3000)]
    flow = of.fit_log_density(evaluate_bounded, 3, bounds=bounds, iterations=100)
    check_report(flow, math.log(2000), 0.05)
    assert flow.distribution().support.check(flow.sample((1000,))).all()
    assert flow.log_prob(torch.tensor([-1.0, -3, 2000])) == -math.inf


def test_constant_density_needs_no_gradient():
    check_report(fit_briefly(lambda x: torch.zeros(len(x)), 1, bounds=(0, 2)), math.log(2), 0.1)


@pytest.mark.parametrize(
    ("log_density", "log_z"),
    [
        (lambda x: torch.where(x > 0, -(x**2) / 2, -math.inf)[:, 0], math.log(math.pi / 2) / 2),
        (lambda x: (2 * (x - 1000).log() - (x - 1000))[:, 0], math.log(2)),
    ],
    ids=["-inf", "nan"],
)
def test_undeclared_support(log_density, log_z):
    check_report(of.fit_log_density(log_density, 1, iterations=150), log_z, 0.05)


def test_low_effective_sample_size_warns():
    with pytest.warns(of.ConvergenceWarning, match=r"effective sample size is .* of 256") as caught:
        flow = fit_briefly(lambda x: -1e3 * (x.norm(dim=1) - 5) ** 2)
    assert flow.notes == [str(caught[0].message)] and caught[0].filename == __file__


def test_float32_function_gets_float32_rows():
    matrix = torch.tensor([[2.0, 1], [0, 1]])
    flow = fit_briefly(lambda x: -((x @ matrix) ** 2).sum(1) / 2)
    assert flow.sample((2,)).dtype == torch.float32
    check_report(flow, math.log(math.pi), 1e-3)


def test_unresolvable_float32_target_warns():
    with pytest.warns(of.ConvergenceWarning, match="torch.float32 cannot resolve feature"):
        fit_briefly(lambda x: -((x - 1e7) ** 2).sum(1) / 2, dtype=torch.float32)


def test_user_parameters_get_no_gradient():
    log_scale = torch.nn.Parameter(torch.zeros(2))
    scale = log_scale.exp()  # Its graph is shared by all calls.
    fit_briefly(lambda x: evaluate_quartic(x / scale + log_scale))
    assert log_scale.grad is None


def test_function_gets_at_most_batch_size_rows_and_may_modify_them():
    row_counts = set()

    def evaluate_in_place(x):
        row_counts.add(len(x))
        return -(x.sub_(5) ** 2).sum(1) / 2

    flow = fit_briefly(evaluate_in_place, batch_size=100)
    assert max(row_counts) == 100
    check_report(flow, math.log(2 * math.pi), 1e-3)


def test_seed_determines_result_and_global_generator_is_unchanged():
    first = fit_briefly(seed=1)
    state = torch.manual_seed(7).get_state()
    with torch.inference_mode():
        second = fit_briefly(seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.report == second.report != fit_briefly(seed=2).report


def test_time_limit_includes_the_report(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(clock) / 100)
    flow = fit_briefly(iterations=None, seconds=1.0)
    last_record = flow.history.records[-1]
    assert flow.history.stopped == "seconds" and last_record.iteration > 0
    assert 0.9 < last_record.seconds < 1.05


def patch_iteration(monkeypatch, function):
    original = Trainer.train_iteration
    monkeypatch.setattr(Trainer, "train_iteration", lambda *args: function(original, *args))


def test_interrupt_returns_best_model(monkeypatch):
    def interrupt(train_iteration, trainer, loop):
        if loop.iteration == 25:
            raise KeyboardInterrupt
        train_iteration(trainer, loop)

    patch_iteration(monkeypatch, interrupt)
    with pytest.warns(UserWarning, match="interrupted; the model is the best so far"):
        flow = fit_briefly(iterations=100)
    history = flow.history
    assert (history.stopped, history.records[history.best].iteration) == ("interrupted", 20)
    assert flow.potential.w.weight.any() and flow.report.effective_sample_size > 128


def test_divergence_rolls_back(monkeypatch):
    def corrupt(train_iteration, trainer, loop):
        if loop.iteration == 8:
            trainer.model.couplings.shift.detach().fill_(math.nan)
        train_iteration(trainer, loop)

    patch_iteration(monkeypatch, corrupt)
    history = fit_briefly(iterations=40).history
    assert history.skipped_steps == 1 and history.best == len(history.records) - 1


def test_iterations_do_not_read_the_device(monkeypatch):
    reads = {}

    def record_reads(train_iteration, trainer, loop):
        with SyncDetector(reads.setdefault(loop.iteration, []).append):
            train_iteration(trainer, loop)

    patch_iteration(monkeypatch, record_reads)
    fit_briefly(
        lambda x: evaluate_quartic(x.norm(dim=1, keepdim=True) - 5), iterations=10, bounds=(-9, 9)
    )
    # Iteration 1 initializes SOAP's bases. The warm start lasts until iteration 3.
    assert [names for iteration, names in reads.items() if iteration > 1] == [[]] * 9


@needs_gpu
def test_fit_on_gpu():
    flow = of.fit_log_density(evaluate_banana, 2, iterations=300, device="cuda")
    assert flow.sample((2,)).is_cuda
    check_report(flow, 0, 0.05)


@pytest.mark.parametrize(
    ("log_density", "message"),
    [
        (Normal(0, 1), "must be a function, such as distribution.log_prob; got Normal"),
        (lambda x: -(x**2), r"shape \(128,\) for x of shape \(128, 2\); got \(128, 2\)"),
        (lambda x: -(x**2).sum(), r"one value for each row.*got \(\)"),
        (lambda x: 0.0, "floating-point tensor; got float"),
        (lambda x: (x > 0).all(1), "floating-point tensor; got torch.bool"),
        (lambda x: torch.zeros(len(x), device="meta"), "on device cpu; got meta"),
        (lambda x: evaluate_quartic(x.detach()), "not differentiable: its result varies"),
        (lambda x: evaluate_quartic(x.round()), "not differentiable: its result varies"),
        (lambda x: evaluate_quartic(x.numpy()), "not differentiable: it converts x to NumPy"),
        (lambda x: evaluate_with_autograd(x, False), "freed its graph.*create_graph=True"),
        (lambda x: evaluate_quartic(x) + (0 * x).sqrt().sum(1), "gradient of log_density is NaN"),
        (lambda x: x.sum(1) * math.nan, "-inf or NaN at every point"),
        (lambda x: torch.where(x[:, 0] > 0, math.inf, evaluate_quartic(x)), r"\+inf at x = \["),
        (lambda x: -(x[:, 0] ** 2), "not normalizable"),
        (lambda x: (x**2).sum(1), "not normalizable"),
    ],
)
def test_invalid_function_is_rejected(log_density, message):
    with pytest.raises(of.InputError, match=message):
        fit_briefly(log_density)


def test_function_may_call_autograd():
    actual = fit_briefly(evaluate_with_autograd)
    expected = fit_briefly(lambda x: evaluate_quartic(x) - (x**2).sum(1))
    assert actual.data_dtype == torch.float64
    assert actual.report.elbo == pytest.approx(expected.report.elbo, abs=1e-4)


def test_error_of_function_propagates():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit_briefly(lambda x: (x @ torch.ones(3, 3)).sum(1))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"features": 0}, "features must be between 1"),
        ({"seconds": 0}, "seconds must be positive"),
        ({"seed": -1}, "seed must be between"),
        ({"batch_size": 1}, "batch_size must be between 2"),
        ({"report_samples": 1}, "report_samples must be between 2"),
        ({"dtype": torch.float16}, "dtype must be torch.float32"),
        ({"device": "tpu"}, "device must be cpu or cuda"),
        ({"bounds": (1, 0)}, "must have low < high"),
        ({"bounds": {2: (0, 1)}}, "bounds name column 2"),
        ({"initial": [1, 2, 3]}, r"initial must have shape \(..., 2\)"),
        ({"initial": [0, 1], "bounds": (0, 2)}, "strictly within bounds"),
    ],
)
def test_invalid_argument_is_rejected(keywords, message):
    with pytest.raises(of.InputError, match=message):
        fit_briefly(**keywords)
