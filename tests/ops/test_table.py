"""Every row of the sample table, against PyTorch and against our own other paths."""

import contextlib
import dataclasses
import inspect

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.settings import configured
from tests.table.derivatives import by_differences, derivatives
from tests.table.passes import gives_elements, has_gradients, rows_where, takes_tensors
from tests.table.rows import DTYPES, HALF, T
from tests.table.running import (
    REFUSALS,
    TOLERANCES,
    Run,
    assert_clear,
    assert_close,
    assert_refused_alike,
    is_gap_in_pytorch,
    is_tensor,
    leaves,
    resolve,
    to_numpy,
)
from tests.table.variants import VARIANTS, tensors_of


@contextlib.contextmanager
def noting(*context):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {' '.join(map(str, context))}")
        raise


def check_against_pytorch(row, sample, dtype, variant=None, **options):
    """The same refusal or the same result, and the same effect on the arguments."""
    runs = [Run(framework, row, sample, dtype, **options) for framework in (flow, torch)]
    before = [to_numpy(tensor) for tensor in runs[0].arguments]
    ours, theirs = (run.outcome() for run in runs)
    with noting(row, sample, dtype, variant or "", options or ""):
        if ours.error is not None:
            assert_clear(ours.error)
            for tensor, values in zip(runs[0].arguments, before, strict=True):
                np.testing.assert_array_equal(
                    to_numpy(tensor), values, "a refusal changed its input"
                )
        if dtype == "float32" and variant is None and (error := ours.error or theirs.error):
            raise AssertionError("a good sample is refused") from error
        if dtype in row.differs or variant in row.differs:
            return
        if theirs.error is not None:
            if not (ours.error is None and is_gap_in_pytorch(theirs.error, dtype)):
                assert_refused_alike(ours.error, theirs.error)
        elif ours.error is not None:
            if dtype not in row.lacks:
                raise AssertionError("refused, but PyTorch accepts") from ours.error
        else:
            compared = [(x.result, x.state, r.arguments) for x, r in zip((ours, theirs), runs)]  # noqa: B905
            assert_close(*compared, values=not row.random, tolerance=TOLERANCES.get(dtype, 0))


def test_values_and_dtypes(row):
    assert row.good
    for sample in row.good:
        has_free = row.is_layer or any(x.dtype is None for x in tensors_of(sample))
        for dtype in DTYPES if has_free else DTYPES[:1]:
            check_against_pytorch(row, sample, dtype)


@rows_where(takes_tensors)
def test_strided_input(row, dtypes):
    for sample in row.good:
        for dtype in dtypes:
            check_against_pytorch(row, sample, dtype, "strided", strided=True)
        if "strided" in row.differs:
            assert_close(Run(flow, row, sample, strided=True)(), Run(torch, row, sample)())


@rows_where(takes_tensors)
def test_empty_0d_and_non_finite_input(row, full):
    for sample in row.good if full else row.good[:1]:
        for name, vary in VARIANTS.items():
            check_against_pytorch(row, vary(sample), "float32", name)


@rows_where(lambda row: len(row.good) < len(row.samples))
def test_refusals(row):
    for sample in (sample for sample in row.samples if sample.refusal is not None):
        with noting(row, sample):
            ours, theirs = (Run(f, row, sample).outcome().error for f in (flow, torch))
            assert ours is not None
            assert_clear(ours)
            assert pytest.RaisesExc(match=sample.refusal).matches(ours), str(ours)
            if row.reference is None:
                assert theirs is not None, "PyTorch accepts it"
                caught = [kind for kind in REFUSALS[1:] if isinstance(theirs, kind)]
                assert not caught or isinstance(ours, tuple(caught)), f"{ours!r}, not {theirs!r}"


def memory_facts(run):
    """For each result: which arguments it shares memory with, and whether it is contiguous."""
    results = [x for x in leaves(run()[0]) if is_tensor(x) and x.numel() and not x.is_sparse]
    starts = [x.untyped_storage().data_ptr() for x in run.arguments]
    return [
        ([start == x.untyped_storage().data_ptr() for start in starts], x.is_contiguous())
        for x in results
    ]


@rows_where(lambda row: not row.reference and "memory" not in row.differs and gives_elements(row))
def test_results_alias_and_lie_as_in_pytorch(row):
    """Programs write through views, and call `view` on results that they know to be contiguous."""
    for sample in row.good:
        ours, theirs = (memory_facts(Run(f, row, sample)) for f in (flow, torch))
        with noting(row, sample):
            for (our_aliases, our_order), (aliases, order) in zip(ours, theirs, strict=True):
                assert_close(our_aliases, aliases, path="sharing memory with arguments")
                assert_close(our_order and order, order, path="being contiguous")


def differentiable(row):
    return [sample for sample in row.good if has_gradients(row, sample)]


@rows_where(lambda row: not row.random and "derivatives" not in row.differs and differentiable(row))
def test_first_and_second_derivatives(row, full):
    for i, sample in enumerate(differentiable(row)):
        check_derivatives(row, sample, "float64", strided=False)
        if full or i == 0:
            check_derivatives(row, sample, "float64", strided=True)
            complex_works = all(
                Run(f, row, sample, "complex64").outcome().error is None for f in (flow, torch)
            )
            if complex_works and not row.is_layer and "complex64" not in row.differs:
                check_derivatives(row, sample, "complex128", strided=False)


def check_derivatives(row, sample, dtype, strided):
    def make_run(framework=flow):
        return Run(framework, row, sample, dtype, strided=strided, grad=True)

    with noting(row, sample, dtype, "strided" * strided):
        expected = []
        for order in (2, 1):
            with contextlib.suppress(RuntimeError):  # PyTorch lacks some derivatives.
                expected = expected or derivatives(make_run(torch), order)
        for order in range(1, len(expected) + 1):
            assert_close(derivatives(make_run(), order), expected[:order], tolerance=1e-7)
        if len(expected) < 2 and dtype == "float64":
            try:
                pair = by_differences(make_run, len(expected) + 1)
            except RuntimeError as error:
                assert not expected, error
                assert_clear(error)
            else:
                assert_close(*pair, tolerance=1e-5)


def test_tuned_kernels_agree_with_array_kernels(row, full):
    for sample in row.good if full else row.good[:2]:
        outcomes = []
        for settings in {"jit": False}, {"jit": True, "tune_small": True}:
            with configured(**settings):
                flow.manual_seed(0)
                writes = row.name.endswith("_") and not row.name.endswith("__")
                run = Run(flow, row, sample, grad=not writes and not sample.kwargs.get("inplace"))
                outcome = run.outcome()
                if outcome.error is not None:  # It cannot record gradients.
                    run = Run(flow, row, sample)
                    outcome = run.outcome()
                outcomes.append((outcome.result, derivatives(run, 1, result=[outcome.result])))
        with noting(row, sample):
            assert_close(*outcomes, values="contents" not in row.differs, tolerance=1e-4)


@rows_where(lambda row: not row.reads_values)
def test_shapes_follow_from_metadata(row):
    """On `meta`, as under tracing, there are no values to look at."""
    for sample in row.good:
        with noting(row, sample):
            with flow.device("meta"):
                run = Run(flow, row, sample, device="meta")
                shapes = run()[0]
            assert_close(shapes, Run(flow, row, sample)()[0], values=False)


def with_forms(row):
    """The samples of a function that takes a tensor first, and gives one."""
    if row.is_layer or row.random or row.then or "." in row.name.removeprefix("F."):
        return []
    samples = (x for x in row.good if x.args and isinstance(x.args[0], T))
    return [x for x in samples if is_tensor(Run(torch, row, x)()[0])]


@rows_where(lambda row: "contents" not in row.differs and with_forms(row))
def test_method_in_place_and_out_forms(row):
    name, function = row.name.removeprefix("F."), resolve(flow, row.name)
    for sample in with_forms(row):
        with noting(row, sample):
            first, expected = (run := Run(flow, row, sample)).arguments[0], run()[0]
            if inspect.unwrap(getattr(flow.Tensor, name, None)) is inspect.unwrap(function):
                assert_close(Run(flow, row, sample)(resolve(flow, f"Tensor.{name}"))[0], expected)
            if not name.endswith("_"):
                check_out(row, sample, expected)
            fits = (first.shape, first.dtype) == (expected.shape, expected.dtype)
            in_place = getattr(flow.Tensor, f"{name}_", None)
            if fits and getattr(in_place, "__wrapped__", None) and "inplace" not in sample.kwargs:
                check_in_place(row, sample, in_place, expected)


def check_out(row, sample, expected):
    out = flow.empty(0, dtype=expected.dtype)
    given = dataclasses.replace(sample, kwargs=sample.kwargs | {"out": out})
    assert Run(flow, row, given)()[0] is out
    assert_close(out, expected)


def check_in_place(row, sample, in_place, expected):
    run = Run(flow, row, sample)
    assert run(in_place)[0] is run.arguments[0]
    assert_close(run.arguments[0], expected)
    runs = [Run(flow, row, sample, "float64", grad=True) for _ in range(2)]
    result = runs[0](lambda x, *args, **kwargs: in_place(x.clone(), *args, **kwargs))[0]
    assert_close(derivatives(runs[0], 2, result=[result]), derivatives(runs[1], 2))


@rows_where(lambda row: not row.random and has_gradients(row, row.good[0]))
def test_half_precision_is_not_a_reason_to_fail_backward(row):
    for dtype in HALF:
        run = Run(flow, row, row.good[0], dtype, grad=True)
        with noting(row, dtype):
            if (outcome := run.outcome()).error is not None:
                assert_clear(outcome.error)
                continue
            (grads,) = derivatives(run, 1, result=[outcome.result])
            assert_close(grads, [x for x in run.tensors if x.requires_grad], values=False)
