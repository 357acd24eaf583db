"""Every row of the sample table in forward mode, and under `vmap` against a loop."""

import contextlib

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._transforms.batching import BatchedCall
from tests.ops.test_table import differentiable, noting
from tests.settings import configured
from tests.table.functional import Functional
from tests.table.passes import rows_where, takes_tensors
from tests.table.running import Comparisons, Run, assert_clear, assert_close, name_of
from tests.table.variants import tensors_of

EXAMPLES = 3
LOOPED = {"lexsort", "nms", "nonzero", "repeat_indices"}
"""The primitives with no batching rule. Each is part of an operator whose shape depends on data."""


@pytest.fixture(autouse=True)
def _only_listed_primitives_loop(monkeypatch):
    looped = BatchedCall._looped

    def checked(call, operands):
        assert call.primitive.name in LOOPED, f"{call.primitive.name} has no batching rule"
        return looped(call, operands)

    monkeypatch.setattr(BatchedCall, "_looped", checked)


def some(samples, full):
    return samples if full else samples[:2]


def has_derivatives(row):
    is_fixed = not (row.random or row.differs.keys() & {"derivatives", "contents"})
    return is_fixed and differentiable(row)


def dtypes_of(row, sample):
    takes_complex = not row.is_layer and "complex64" not in row.differs
    runs = (Run(framework, row, sample, "complex64") for framework in (flow, torch))
    both = takes_complex and all(run.outcome().error is None for run in runs)
    return ["float64", "complex128"] if both else ["float64"]


def point_and_direction(function):
    point = tuple(function.tensors[i] for i in function.varying)
    rng = np.random.default_rng(1)
    draws = (rng.uniform(-1, 1, (2, *x.shape)) for x in point)
    return point, tuple(
        function.run.tensor(a + 1j * b if x.is_complex() else a, name_of(x.dtype))
        for x, (a, b) in zip(point, draws, strict=True)
    )


def check_refused(function, *arguments):
    with pytest.raises(RuntimeError) as caught:
        function(*arguments)
    assert_clear(caught.value)
    Comparisons.count += 1


def by_two_passes(function, point, direction):
    """What forward mode must give, by reverse mode. None if that has no such derivative."""
    try:
        return flow.autograd.functional.jvp(function, point, direction)
    except RuntimeError as error:
        assert_clear(error)
        return None


@rows_where(has_derivatives)
def test_forward_mode(row, full):
    """Against PyTorch's where it has one, and else against our reverse mode."""
    for sample in some(differentiable(row), full):
        for dtype in dtypes_of(row, sample):
            ours, theirs = (Functional(f, row, sample, dtype) for f in (flow, torch))
            expected = None
            if "forward mode" not in row.differs:
                with contextlib.suppress(RuntimeError):
                    expected = torch.func.jvp(theirs.of_varying, *point_and_direction(theirs))
            arguments = ours.of_varying, *point_and_direction(ours)
            with noting(row, sample, dtype):
                if (expected := expected or by_two_passes(*arguments)) is None:
                    check_refused(flow.func.jvp, *arguments)
                else:
                    assert_close(flow.func.jvp(*arguments), expected, tolerance=1e-7)


@rows_where(has_derivatives)
def test_forward_over_reverse_and_reverse_over_forward(row, full):
    for sample in differentiable(row)[: None if full and "symmetry" not in row.differs else 1]:
        function = Functional(flow, row, sample)
        point, direction = point_and_direction(function)
        gradient = flow.func.grad(function.loss, positions := tuple(range(len(point))))

        def slope(*values):
            return flow.func.jvp(function.loss, values, direction)[1]  # noqa: B023

        with noting(row, sample):
            if (expected := by_two_passes(gradient, point, direction)) is None:
                check_refused(flow.func.jvp, gradient, point, direction)
                continue
            assert_close(flow.func.jvp(gradient, point, direction), expected, tolerance=1e-7)
            assert_close(flow.func.grad(slope, positions)(*point), expected[1], tolerance=1e-7)


def mappings(count, full):
    """Which arguments are mapped: all, and each alone or, of many, a few."""
    alone = range(count) if full or count < 5 else (0, 1, 2, count - 1)
    return [range(count), *([i] for i in alone if count > 1)]


def check_against_loop(row, function, batches, mapped, may_write_shared):
    """`batches` has the examples of each argument. Those that are not mapped give their first."""
    dims = tuple((i % 2) * batches[i][0].ndim if i in mapped else None for i in range(len(batches)))
    arguments = [
        x[0] if dim is None else flow.stack(x, dim) for x, dim in zip(batches, dims, strict=True)
    ]

    def looped():
        rows = []
        for example in range(EXAMPLES):
            flow.manual_seed(0)
            rows.append(function(*(x[example * (i in mapped)] for i, x in enumerate(batches))))
        return [flow.stack(column) for column in zip(*rows, strict=True)]

    try:
        flow.manual_seed(0)
        result = flow.vmap(function, dims, randomness="same")(*arguments)
    except RuntimeError as error:
        reads = row.reads_values and "can neither read" in str(error)
        writes = may_write_shared and "the target is one tensor" in str(error)
        if not (reads or writes):
            raise
        Comparisons.count += 1
        return
    assert_close(result, looped(), values="contents" not in row.differs, tolerance=1e-7)


def examples_of(row, sample, dtype="float64"):
    functions = [Functional(flow, row, sample, dtype, seed) for seed in range(EXAMPLES)]
    return functions[0], list(zip(*(x.tensors for x in functions), strict=True))


def written(function):
    """The positions of the tensors that a call writes to. Statistics change with no new version."""
    after = function(*function.tensors)[-len(function.tensors) :]
    pairs = enumerate(zip(function.tensors, after, strict=True))
    return {i for i, (old, new) in pairs if new._version or not old.isclose(new, 0, 0, True).all()}


def is_mappable(row):
    return takes_tensors(row) and not row.name.split(".")[-1].startswith("resize")


@rows_where(is_mappable)
def test_vmap(row, full):
    for sample in some(list(filter(tensors_of, row.good)), full):
        function, batches = examples_of(row, sample, "float32" if row.random else "float64")
        for mapped in mappings(len(batches), full) if batches else ():
            with noting(row, sample, "mapping", list(mapped)):
                shared = written(function) - set(mapped)
                check_against_loop(row, function, batches, mapped, bool(shared))


@rows_where(lambda row: has_derivatives(row) and is_mappable(row))
def test_gradients_inside_and_outside_vmap(row, full):
    for sample in differentiable(row)[: None if full else 1]:
        function, batches = examples_of(row, sample)
        varying = function.varying

        def loss(*tensors):
            return function.loss(*(tensors[i] for i in varying), others=tensors)  # noqa: B023

        gradient = flow.func.grad(loss, tuple(varying))
        try:
            gradient(*function.tensors)
        except RuntimeError as error:
            assert_clear(error)
            check_refused(flow.vmap(gradient), *map(flow.stack, batches))
            continue
        for mapped in mappings(len(batches), full):
            with noting(row, sample, "mapping", list(mapped)):
                shared = bool(written(function) - set(mapped))
                check_against_loop(row, gradient, batches, mapped, shared)
                if not (shared or row.reads_values):
                    check_summed_gradients(loss, varying, batches, mapped)


def check_summed_gradients(loss, varying, batches, mapped):
    dims = tuple(0 if i in mapped else None for i in range(len(batches)))
    arguments = [flow.stack(x) if i in mapped else x[0] for i, x in enumerate(batches)]

    def looped(*tensors):
        examples = (
            [x[n] if i in mapped else x for i, x in enumerate(tensors)] for n in range(EXAMPLES)
        )
        return sum(loss(*example).sin() for example in examples)

    def at_once(*tensors):
        return flow.vmap(loss, dims, randomness="same")(*tensors).sin().sum()

    found = [flow.func.grad(f, tuple(varying))(*arguments) for f in (at_once, looped)]
    assert_close(*found, tolerance=1e-7)


@rows_where(lambda row: has_derivatives(row) and not row.reads_values)
def test_plans_and_tuned_kernels_under_both(row):
    """Each example has a tangent of its own and a gradient, in single precision."""
    function, batches = examples_of(row, differentiable(row)[0], "float32")

    def both(*tensors):
        point = tuple(tensors[i] for i in function.varying)
        gradient = flow.func.grad(
            lambda *x: function.loss(*x, others=tensors), tuple(range(len(point)))
        )
        return flow.func.jvp(gradient, point, point)

    def outcome():
        try:
            return flow.vmap(both)(*map(flow.stack, batches))
        except RuntimeError as error:
            return str(error)

    with configured(plans=False):
        expected = outcome()
    with configured(plan_after=0):
        for _ in range(2):
            assert_close(outcome(), expected, tolerance=1e-4)


@rows_where(lambda row: row.random and takes_tensors(row) and not row.reads_values)
def test_different_random_numbers_for_shared_arguments(row):
    function = Functional(flow, row, next(filter(tensors_of, row.good)), "float32")
    mapped = written(function)

    def draw(_, *tensors):
        return function(*tensors)

    dims = 0, *(0 if i in mapped else None for i in range(len(function.tensors)))
    given = [x.expand(64, *x.shape) if i in mapped else x for i, x in enumerate(function.tensors)]
    results = flow.vmap(draw, dims, randomness="different")(flow.zeros(64), *given)
    assert_close([x[0] for x in results], function(*function.tensors), values=False)
    loop = [
        flow.stack(x) for x in zip(*(function(*function.tensors) for _ in range(64)), strict=True)
    ]
    if "contents" not in row.differs:
        assert_close(*([x.eq(x[0]).all().item() for x in each] for each in (results, loop)))
