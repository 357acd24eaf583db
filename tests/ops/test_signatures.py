"""Every SBP signature of every primitive that a sample reaches, on simulated ranks."""

import contextlib
import math

import numpy as np
import pytest

import rillflow as flow
from rillflow._core.dispatch.call import make_call
from rillflow._core.dispatch.primitive import PRIMITIVES, Primitive
from rillflow._core.sbp import Split, Unsplit
from tests.ops.test_table import noting
from tests.settings import configured
from tests.table.derivatives import derivatives
from tests.table.running import Run, assert_close, is_inexact, leaves

RANKS = 2


@contextlib.contextmanager
def recording():
    """Collect each call of a primitive, with copies of its operands."""
    calls, original, busy = [], Primitive.__call__, []

    def spy(self, *operands, out=None, **attrs):
        if not busy:
            busy.append(True)
            copies = [x.detach().clone() if flow.is_tensor(x) else x for x in operands]
            calls.append((self, copies, attrs))
            busy.clear()
        return original(self, *operands, out=out, **attrs)

    with configured(plans=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Primitive, "__call__", spy)
        yield calls


def calls_of(row, sample, dtype="float32"):
    """The calls of a sample's forward and backward passes."""
    run = Run(flow, row, sample, dtype, grad=True)
    with recording() as calls:
        if (outcome := run.outcome()).error is None:
            derivatives(run, 1, result=[outcome.result])
        else:
            Run(flow, row, sample)()
    return calls


def share(size, rank):
    """The start and length of a rank's part."""
    return rank * (size // RANKS) + min(rank, size % RANKS), size // RANKS + (rank < size % RANKS)


def pieces(x, sbp):
    if isinstance(sbp, Split):
        return [x.narrow(sbp.dim, *share(x.shape[sbp.dim], rank)).clone() for rank in range(RANKS)]
    if sbp is Unsplit.BROADCAST or x is None:
        return [x] * RANKS
    term = flow.tensor(np.random.default_rng(0).integers(3, size=x.shape)).to(x.dtype)
    return [term, x - term]


def joined(parts, sbp):
    if isinstance(sbp, Split):
        return flow.cat(parts, sbp.dim)
    return parts[0] if sbp is Unsplit.BROADCAST else sum(parts[1:], parts[0])


def local_attrs(attrs, sbp, rank):
    if "shape" not in attrs or not isinstance(sbp, Split):
        return attrs
    shape = list(attrs["shape"])
    start, shape[sbp.dim] = share(shape[sbp.dim], rank)
    local = {"shape": tuple(shape), "first": start * math.prod(shape[1:])}
    return {name: local.get(name, value) for name, value in attrs.items()}


def applies(signature, operands):
    pairs = [(x, sbp) for x, sbp in zip(operands, signature.operands, strict=True) if x is not None]
    sums = [x for x, sbp in pairs if sbp is Unsplit.PARTIAL_SUM]
    return (
        signature.divides % RANKS == 0
        and all(x.shape[sbp.dim] >= RANKS for x, sbp in pairs if isinstance(sbp, Split))
        and all(flow.is_tensor(x) and is_inexact(x) for x in sums)
    )


def calls_of_a_sparse_product():
    """The table's samples are dense."""
    matrix = flow.randn(4, 5).relu().to_sparse().requires_grad_()
    with recording() as calls:
        flow.sparse.mm(matrix, flow.randn(5, 6, requires_grad=True)).square().sum().backward()
    return calls


def check_signatures(primitive, operands, attrs, checked):
    call = make_call(primitive, operands, attrs)
    if call.redispatch or (key := (primitive, repr(call.operands), repr(attrs))) in checked:
        return
    checked.add(key)
    expected = leaves(primitive(*operands, **attrs))
    if not all(bool(x.isfinite().all()) for x in expected) or None in operands[:1]:
        return  # Terms of infinite values do not add up, and unset memory has no value.
    for signature in primitive.sbp(*call.operands, **attrs):
        if applies(signature, operands):
            parts = list(map(pieces, operands, signature.operands))
            results = [
                leaves(
                    primitive(*(p[r] for p in parts), **local_attrs(attrs, signature.results[0], r))
                )
                for r in range(RANKS)
            ]
            actual = list(map(joined, zip(*results, strict=True), signature.results))
            try:
                assert_close(actual, expected, tolerance=1e-3)
            except AssertionError as error:
                raise AssertionError(f"{primitive} {call.operands} {attrs} {signature}") from error


@configured(plans=False)
def test_every_primitive_has_samples_on_which_its_signatures_hold(table, full, pytestconfig):
    """What only GPUs, PyTorch's dialect or half precision need is tested with them."""
    reached, checked = {"transfer", "twisted", "biased_conv", "biased_conv_input_grad"}, set()
    reached |= {"batch_moments", "batch_affine_grads", "class_losses", "class_losses_backward"}
    reached |= {"dropout", "norms"}
    reached |= {"softmax_as", "softmax_backward_as", "row_norm_as", "group_norm_as"}
    for row in table:
        for i, sample in enumerate(row.good):
            with noting(row, sample):
                for primitive, operands, attrs in calls_of(row, sample):
                    if full or i < 2 or primitive.name not in reached:
                        check_signatures(primitive, operands, attrs, checked)
                    reached.add(primitive.name)
    for primitive, operands, attrs in calls_of_a_sparse_product():
        check_signatures(primitive, operands, attrs, checked)
        reached.add(primitive.name)
    if not pytestconfig.option.family:
        own = [one for one in PRIMITIVES.values() if "._ops." in one.infer.__module__]
        assert [one.name for one in own if one.name not in reached] == []
