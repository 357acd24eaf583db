"""The sample table on global tensors: it must give the local results and derivatives."""

import contextlib
import dataclasses
import itertools
import zlib

import numpy as np
import pytest

import rillflow as flow
from rillflow._core.dispatch.call import make_call
from rillflow._core.sbp import Split
from tests.distributed.layouts import MESH, RANK, WORLD, B, P, S, distribute, layouts
from tests.ops.test_signatures import calls_of
from tests.ops.test_table import noting
from tests.table.derivatives import derivatives
from tests.table.running import Run, assert_close, is_inexact, leaves
from tests.table.variants import tensors_of

AXES = MESH.ranks.ndim
IN_PLACE = {name: f"{name}_" for name in ("div", "bitwise_and", "bitwise_or", "bitwise_xor")}
IN_PLACE |= {"__lshift__": "__ilshift__", "__rshift__": "__irshift__"}


class GlobalRun(Run):
    """`choose(ndim)` gives each tensor's sbp."""

    def __init__(self, choose, *args, **options):
        self._choose = choose
        super().__init__(flow, *args, **options)

    def tensor(self, array, dtype):
        return distribute(local := super().tensor(array, dtype), self._choose(local.ndim))

    def _layer(self):
        layer = super()._layer()
        return layer._apply(lambda x: x if x.is_global else distribute(x, self._choose(x.ndim)))


def choosers(row, sample, full):
    """Layouts at random. In full, also each one that can be the same for all tensors."""
    rng = np.random.default_rng(zlib.crc32(repr(row).encode()))
    yield "random", lambda ndim: (options := layouts(ndim))[rng.integers(len(options))]
    most = max((len(x.shape) for x in tensors_of(sample)), default=0)
    for one in [*map(S, range(most)), P] if full else [S(0)]:
        yield one, lambda ndim, one=one: [one if one == P or one.dim < ndim else B] * AXES


def outcome(run, order):
    """Rows without tensors make theirs on the default device."""
    flow.manual_seed(0)
    makes = isinstance(run, GlobalRun) and not run.tensors and not run.row.is_layer
    with MESH if makes else contextlib.nullcontext():
        result, state = run()
    return result, state, run.arguments, derivatives(run, order, result=[result])


def some(cases, full, rng):
    """Without --full, a mesh gets only a few of its many cases."""
    cases = list(cases)
    return cases if full or AXES == 1 else [cases[i] for i in rng.permutation(len(cases))[:12]]


def test_operators(row, full):
    """A layer's second derivatives are its function's, so only the widest pass takes them."""
    full &= WORLD == 2  # More ranks add uneven shards and a mesh, which one sample shows.
    most = 1 if row.is_layer and not full else 2
    for sample in row.good[: 3 if full else 1]:
        if row.name == "SyncBatchNorm":  # The local run must keep to its own rank.
            alone = flow.distributed.new_group([RANK])
            sample = dataclasses.replace(sample, kwargs=sample.kwargs | {"process_group": alone})
        for options in {"dtype": "float64", "grad": True}, {"dtype": "float32"}:
            with contextlib.suppress(RuntimeError):  # It cannot record gradients.
                *expected, grads = outcome(Run(flow, row, sample, **options), most)
                break
        for name, choose in choosers(row, sample, full):
            with noting(row, sample, name):
                order = most if full or name == "random" else 1
                assert_close(
                    outcome(GlobalRun(choose, row, sample, **options), order),
                    [*expected, grads[:order]],
                    values="contents" not in row.differs,
                    tolerance=1e-7,
                )


def derivatives_of(primitive, operands, attrs):
    inputs = [x.requires_grad_() for x in operands if flow.is_tensor(x) and is_inexact(x)]
    found = [current := leaves(primitive(*operands, **attrs))]
    for _ in range(2):
        terms = [(x * x.conj() + x).real.sum() for x in current if x.requires_grad]
        if terms:
            try:
                grads = flow.autograd.grad(sum(terms), inputs, create_graph=True, allow_unused=True)
            except NotImplementedError:  # As for `igamma`'s first operand.
                return [*found, "no derivative"]
            found.append(current := [grad for grad in grads if grad is not None])
    return found


@pytest.mark.repetition
def test_every_signature(table):
    """The operands lie as the signature says, so the primitive must run with nothing moved.

    `tests/ops/test_signatures.py` tries every call. Here a signature needs only one.
    """
    seen, revisits = set(), WORLD == 2
    for row in table:
        for primitive, operands, attrs in calls_of(row, row.good[0], "float64"):
            tensors = list(filter(flow.is_tensor, operands))
            if not tensors or any(x.is_sparse for x in tensors):
                continue
            call = make_call(primitive, operands, attrs)
            if call.redispatch or (primitive in seen and not revisits):
                continue
            for signature in primitive.sbp(*call.operands, **attrs):
                if (key := (primitive, signature)) not in seen:
                    seen.update([primitive, key])
                    with noting(primitive, call.operands, attrs, signature):
                        check_signature(primitive, operands, attrs, signature)


def check_signature(primitive, operands, attrs, signature):
    local = [x.detach().contiguous() if flow.is_tensor(x) else x for x in operands]
    laid_out = [
        distribute(x, [sbp] * AXES) if flow.is_tensor(x) else x
        for x, sbp in zip(local, signature.operands, strict=True)
    ]
    if any(isinstance(sbp, Split) for sbp in signature.operands) and signature.divides % WORLD == 0:
        with flow.distributed.record_redistributions() as moved, flow.no_grad():
            primitive(*laid_out, **attrs)
        assert moved.bytes == 0, moved
    expected = derivatives_of(primitive, local, attrs)
    assert_close(derivatives_of(primitive, laid_out, attrs), expected, tolerance=1e-3)


@pytest.mark.whole_table
@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("shape", [(5, 3), (3,), (5, 1)])
def test_division_and_bitwise_operators_in_every_combination(name, shape, full, rng):
    divides = name == "div"
    arrays = [rng.uniform(1, 2, s) if divides else rng.integers(-9, 70, s) for s in ((5, 3), shape)]

    def function(a, b):
        return getattr(a, name)(b)

    expected = derivatives_of(function, [flow.tensor(x) for x in arrays], {})
    for left, right in some(itertools.product(layouts(2), layouts(len(shape))), full, rng):
        with noting(left, right):
            operands = list(map(distribute, arrays, (left, right)))
            assert_close(derivatives_of(function, operands, {}), expected)
            target = distribute(arrays[0], left)
            getattr(target, IN_PLACE[name])(operands[1].detach())
            assert target.sbp == left
            assert_close(target, expected[0][0])


@pytest.mark.whole_table
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "constant"])
@pytest.mark.parametrize("pad", [(2, 1), (1, -1, 2, 0), (1, 1, 0, 2, 1, 0)])
def test_paddings_in_every_layout(mode, pad, full, rng):
    array = rng.standard_normal((3, 2, *[4, 3, 5][: len(pad) // 2]))
    attrs = {"pad": pad, "mode": mode, "value": 1.5 if mode == "constant" else None}
    expected = derivatives_of(flow.nn.functional.pad, [flow.tensor(array)], attrs)
    for sbp in some(layouts(array.ndim), full, rng):
        with noting(sbp):
            assert_close(
                derivatives_of(flow.nn.functional.pad, [distribute(array, sbp)], attrs), expected
            )
