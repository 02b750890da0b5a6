"""The kernels of the table's transforms against the plain-torch reference."""

import copy
import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import otflow_ext as of
from otflow_ext._ops.extension import kernels
from otflow_ext._tabular import chunks
from otflow_ext._tabular.table_schema import TableSchema
from otflow_ext._tabular.transforms import fused
from otflow_ext._tabular.transforms.column_selection import ColumnSelection
from otflow_ext._tabular.transforms.encoder import TableEncoder
from otflow_ext._tabular.transforms.learned_transform import LearnedTransform
from otflow_ext._tabular.transforms.spline import MonotoneSplines
from otflow_ext._tabular.transforms.standardizer import UNBOUNDED, Standardizer
from support import make_random_tensor

FLOAT64 = torch.float64
CASES = {
    "one column": {"width": 1, "knot_count": 2},
    "plain": {"width": 5},
    "bounded": {"width": 4, "is_bounded": True, "knot_count": 6},
    "wide": {"width": 37, "context_count": 1, "dependent_count": 1},
    "everything": {"width": 4, "context_count": 2, "dependent_count": 2, "is_bounded": True},
}


def make_standardizer(width, is_bounded=False):
    standardizer = Standardizer(width, is_bounded)
    standardizer.shift.normal_(0, 10)
    standardizer.scale.uniform_(0.1, 3)
    standardizer.tail_thresholds.uniform_(1, 2)[0].neg_()
    standardizer.bounds.fill_(UNBOUNDED)[0].neg_()
    if is_bounded:  # both bounds, only the low one, only the high one, and none
        standardizer.bounds[0, :2], standardizer.bounds[1, :3:2] = -1.5, 2.5
    return standardizer


@torch.no_grad()
def make_encoder(width, context_count=0, dependent_count=0, is_bounded=False, knot_count=33):
    """Returns an encoder with random tensors. Its first columns are the dependent ones."""
    column_count = dependent_count + width
    standardizer = make_standardizer(width, is_bounded)
    selection = ColumnSelection(column_count, context_count, width)
    selection.selected_indices = torch.arange(dependent_count, column_count)
    selection.slopes[context_count:] = torch.eye(column_count)
    selection.slopes[:, :dependent_count].normal_()[:, 1:] = 0  # All but the first are constant.
    selection.slopes[context_count : context_count + dependent_count] = 0
    selection.offsets[:dependent_count].normal_()
    selection.tolerances.fill_(1e-6)
    selection.bounds.fill_(math.inf)[0].neg_()
    bounds = standardizer.bounds * standardizer.scale + standardizer.shift
    selection.bounds[:, dependent_count:] = bounds.where(bounds.abs() < 1e9, bounds * math.inf)
    selection.grids[1] = 1
    selection.grids[:, -1] = torch.tensor([3, 10, 0.1, -5, 5], dtype=FLOAT64)
    selection.grids[3:, -1] += standardizer.shift[-1]

    transform = LearnedTransform(width, context_count, knot_count)
    for splines in (transform.marginal, transform.radial):
        values = make_random_tensor(100, len(splines.knots))
        splines.initialize_knots(values, torch.rand(len(splines.knots), dtype=FLOAT64))
    transform.radial.knots -= transform.radial.knots[0, 0].item()
    for tensor in (*transform.parameters(), transform.mean, transform.regression):
        tensor.normal_(0, 0.2)
    transform.whitening.normal_(0, 0.3 / width).diagonal().add_(1)
    names = [*map(str, range(column_count))], [*map(str, range(context_count))]
    context_standardizer = make_standardizer(context_count)
    schemas = [TableSchema.from_names(group, "float64") for group in names]
    transforms = selection, standardizer, context_standardizer, transform
    return TableEncoder(*names, *transforms, "auto", *schemas, numeric_only=True)


def make_kernel_splines(column_count, knot_count=3, anchor_index=0):
    splines = MonotoneSplines(column_count, knot_count, anchor_index)
    return kernels.Splines(splines, splines.raw_log_slopes)


def get_reference(encoder):
    return dataclasses.replace(encoder, backend="reference")


@torch.no_grad()
def make_rows(encoder, row_count=60):
    """Returns valid rows and their context, of which some are in the logarithmic tails."""
    standardizer = encoder.context_standardizer
    noise = make_random_tensor(row_count, len(encoder.context_columns), seed=1)
    context = standardizer.shift + 2 * standardizer.scale * noise
    u = 1.2 * make_random_tensor(row_count, len(encoder.standardizer.shift), seed=2).clamp(
        -2.5, 2.5
    )
    selected, _ = encoder.standardizer.inverse(u)
    return encoder.column_selection.restore_columns(selected, context), context


def compute_results_and_gradients(encoder, method, x, context, *, used=(0, 1, 2)):
    """Returns the results, then the gradients under random cotangents of those in `used`."""
    inputs = [x.clone().requires_grad_(), context.clone().requires_grad_()]
    arguments = () if method == "decode" else (FLOAT64,)
    has_context = method != "encode" or context.shape[-1]
    results = getattr(encoder, method)(inputs[0], inputs[1] if has_context else None, *arguments)
    outputs = [r for index, r in enumerate(results) if r is not None and index in used]
    cotangents = [make_random_tensor(*output.shape, seed=3) for output in outputs]
    inputs += encoder.learned_transform.get_weights()
    return *results, *torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)


def assert_matches_reference(encoder, *arguments, **options):
    actual = compute_results_and_gradients(encoder, *arguments, **options)
    expected = compute_results_and_gradients(get_reference(encoder), *arguments, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
    return actual


@pytest.fixture(params=CASES)
def encoder(request):
    return make_encoder(**CASES[request.param])


@pytest.fixture
def full_encoder():
    return make_encoder(**CASES["everything"])


def test_encoder_matches_the_reference(encoder):
    results = assert_matches_reference(encoder, "encode", *make_rows(encoder))
    assert all(tensor.isfinite().all() for tensor in results if tensor is not None)


def test_selected_rows_match_the_reference(encoder):
    x, context = make_rows(encoder)
    selected = encoder.column_selection.select_columns(x)
    assert_matches_reference(encoder, "encode_selected", selected, context)


def test_decoder_matches_the_reference(encoder):
    _, context = make_rows(encoder)
    y = 2 * make_random_tensor(len(context), len(encoder.standardizer.shift))
    y[0] = 0
    assert_matches_reference(encoder, "decode", y, context)


def test_rounding_and_context_match_the_reference(encoder):
    (x, context), reference = make_rows(encoder), get_reference(encoder)
    x[0, -1], x[1, -1], x[2, -1] = math.nan, math.inf, 1e9
    actual, expected = (
        (e.round_samples(x, context if context.numel() else None), e.standardize_context(context))
        for e in (encoder, reference)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-13, atol=1e-13, equal_nan=True)
    assert torch.equal(actual[0][3:, -1], expected[0][3:, -1])


@pytest.mark.parametrize("used", [(0,), (1,), (2,)])
def test_unused_results_have_zero_cotangents(full_encoder, used):
    assert_matches_reference(full_encoder, "encode", *make_rows(full_encoder), used=used)


def test_invalid_rows_match_the_reference_and_leave_gradients_finite(full_encoder):
    x, context = make_rows(full_encoder)
    x[0, 0], x[1, 3], context[2, 0] = math.nan, math.inf, -math.inf
    x[3, 0], x[4, 1] = x[3, 0] + 1, x[4, 1] + 1e-3
    x[5, 2], x[6, 3] = 1e3, -1e3
    x[5:7, :2] = x[5:7, 2:] @ full_encoder.column_selection.slopes[4:, :2] + (
        context[5:7] @ full_encoder.column_selection.slopes[:2, :2]
        + full_encoder.column_selection.offsets[:2]
    )
    _, _, logdet, *gradients = assert_matches_reference(full_encoder, "encode", x, context)
    assert logdet[:3].isnan().all() and logdet[3:7].isneginf().all()
    assert all(gradient.isfinite().all() for gradient in gradients)


@torch.no_grad()
@pytest.mark.parametrize("magnitude", [1e-300, 30, 1e4, 1e100, 1e300, math.inf, math.nan])
def test_extreme_values_match_the_reference(encoder, magnitude):
    x, context = make_rows(encoder, 4)
    y = make_random_tensor(4, len(encoder.standardizer.shift))
    for rows in (x, y):
        rows[0], rows[1], rows[2, -1], rows[3, -1] = magnitude, -magnitude, magnitude, -magnitude
    actual, expected = (
        (*e.encode(x, context if context.numel() else None, FLOAT64), *e.decode(y, context))
        for e in (encoder, get_reference(encoder))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)


def test_threads_and_chunks_match_the_reference(full_encoder, monkeypatch):
    for module in (chunks, fused):
        monkeypatch.setattr(module, "get_chunk_row_count", lambda column_count: 701)
    monkeypatch.setattr(fused, "get_thread_count", lambda: 3)
    assert_matches_reference(full_encoder, "encode", *make_rows(full_encoder, 1500))


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_batch_shapes_and_strides_match_the_reference(full_encoder, batch):
    x, context = (rows[: math.prod(batch)].T.contiguous().T for rows in make_rows(full_encoder))
    x, context = x.view(*batch, 6), context.view(*batch, 2)
    assert_matches_reference(full_encoder, "encode", x, context)


def test_batched_cotangents_match_the_reference(full_encoder):
    x, context = make_rows(full_encoder, 2)
    actual, expected = (
        torch.autograd.functional.jacobian(
            lambda x, e=e: e.encode(x, context, FLOAT64).x, x, vectorize=True
        )
        for e in (full_encoder, get_reference(full_encoder))
    )
    torch.testing.assert_close(actual, expected)


def test_every_tensor_invalidates_the_caches(full_encoder):
    modules = [value for value in vars(full_encoder).values() if isinstance(value, torch.nn.Module)]
    y, reference = make_random_tensor(8, 4), get_reference(full_encoder)
    for key, tensor in torch.nn.ModuleList(modules).state_dict().items():
        full_encoder.decode(y, y[:, :2])
        # A write through NumPy changes no version counter.
        if key.endswith("kept"):
            tensor.numpy()[2:] = 5, 4
        else:
            tensor.numpy()[..., : 2 if key.endswith(("slopes", "offsets")) else None] *= 0.9
        x, context = make_rows(reference, 8)
        with torch.no_grad():
            actual, expected = (
                (*e.encode(x, context, FLOAT64), *e.decode(y, context), e.round_samples(x, context))
                for e in (full_encoder, reference)
            )
        torch.testing.assert_close(actual, expected, equal_nan=True)


def test_cache_shares_no_memory_with_a_replaced_buffer(full_encoder):
    rows, transform = make_rows(full_encoder), full_encoder.learned_transform
    full_encoder.encode(*rows, FLOAT64)
    old_buffers = list(transform.buffers())
    transform.load_state_dict(copy.deepcopy(transform.state_dict()), assign=True)
    for buffer in old_buffers:
        buffer.zero_()
    assert_matches_reference(full_encoder, "encode", *rows)


def test_concurrent_calls_give_equal_results(full_encoder):
    rows = make_rows(full_encoder)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(
            lambda _: compute_results_and_gradients(full_encoder, "encode", *rows), range(8)
        )
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        ("column_selection", "selected_indices", torch.tensor([2, 3, 4, 6]), r"\[0, 6\); got 6"),
        ("column_selection", "selected_indices", torch.tensor([-1, 3, 4, 5]), "got -1"),
        ("column_selection", "slopes", torch.zeros(6, 6), "slopes must have shape"),
        ("column_selection", "grids", torch.zeros(5, 2), "grids must have shape"),
        ("standardizer", "scale", torch.ones(3), "scale must have shape"),
        ("context_standardizer", "bounds", torch.ones(2, 2, 2), "must have shape"),
    ],
)
def test_inconsistent_tensor_is_refused(full_encoder, module, name, value, message):
    rows = make_rows(full_encoder)
    setattr(getattr(full_encoder, module), name, value)
    with pytest.raises(of.InputError, match=message):
        full_encoder.encode(*rows, FLOAT64)


@pytest.mark.parametrize(("knot_count", "anchor_index"), [(0, 0), (1, 0), (3, 3), (3, -1)])
def test_spline_without_a_segment_or_an_anchor_is_refused(knot_count, anchor_index):
    with pytest.raises(of.InputError, match="at least 2 knots"):
        make_kernel_splines(2, knot_count, anchor_index)


def test_kernel_refuses_mismatched_arguments(full_encoder):
    x, context = make_rows(full_encoder)
    columns, splines = full_encoder._get_columns(), make_kernel_splines(4)
    for arguments in [
        (make_kernel_splines(3), x, context),
        (splines, x[:, :5], context),
        (splines, x[0], context),
        (splines, x.float(), context.float()),
        (splines, x, context[1:]),
        (splines, x, None),
    ]:
        with pytest.raises(of.InputError):
            kernels.encode_columns(columns, *arguments, False, 1)


@torch.no_grad()
def test_unsorted_and_nonfinite_knots_stay_within_the_spline(full_encoder):
    x, context = make_rows(full_encoder)
    knots = full_encoder.learned_transform.marginal.knots.normal_()
    knots[0], knots[1, ::2] = math.nan, math.inf
    assert full_encoder.encode(x, context, FLOAT64).logdet.isnan().all()
    assert full_encoder.decode(x[:, 2:], context)[1].isnan().all()
