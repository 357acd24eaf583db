"""The sample table in ONNX Runtime: a sample gives eager mode's results, or is refused."""

import re

import pytest

import rillflow as flow
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._ops.sparse.storage import is_sparse
from rillflow.export import CaptureError, Dim
from rillflow.export._capture.expressions import evaluate
from rillflow.export._capture.interpreter import bind, run_flat
from rillflow.export._capture.ir import Draw
from rillflow.export._capture.verification import other_sizes, resized
from rillflow.export._onnx.expansions import expansion
from rillflow.export._onnx.lowerings.table import LOWERINGS
from rillflow.export._onnx.program import captured, program_of
from rillflow.export._onnx.refusals import FOR_OPERANDS, REFUSED
from tests.export.onnx_tools import runner
from tests.export.test_table import Case
from tests.table.passes import rows_where
from tests.table.running import Comparisons, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REASONS = "|".join(
    re.escape(reason).replace(r"\{\}", r"\w+")
    for reason in {*REFUSED.values(), *FOR_OPERANDS.values()}
)
UNCAPTURED = "sparse|meta tensor|generator|vmap|backward pass|as_strided|storage"


def exported(case, **dynamic):
    """The captured program and the ONNX one, or None for a refusal."""
    Comparisons.count += 1
    if not case(*case.inputs) or any(map(is_sparse, case.inputs)):
        return None
    try:
        source = captured(case, case.inputs, None, **dynamic)
        kept = captured(case, case.inputs, None, **dynamic) if dynamic else source
        return kept, program_of(source, 20, None, None)
    except NotImplementedError as error:
        place = r"export\.onnx: cannot export [\w. ]+, at .+\.py:\d+"
        assert re.fullmatch(f"{place}: ({REASONS})", str(error)), case
    except CaptureError as error:
        reads = case.row.reads_values and "values are not known" in str(error)
        assert reads or re.search(UNCAPTURED, str(error)), case
    return None


def check(case, source, results, expected):
    draws = any(type(x) is Draw for node in source.nodes for x in node.operands)
    values = not draws and "contents" not in case.row.differs
    if "max_pool" in case.row.name and any(x.isnan().any() for x in case.inputs):
        # ONNX leaves open what NaN and minus infinity give. Only the first window has neither.
        results, expected = ([x[..., :1] for x in side] for side in (results, expected))
    try:
        assert_close(results, expected, values=values, tolerance=1e-4)
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from None


def cases_of(row, full):
    return [Case(row, sample) for sample in (row.good if full else row.good[:1])]


@rows_where(lambda row: row.good)
@flow.no_grad()
def test_onnx_export(row, full):
    for case in cases_of(row, full):
        if programs := exported(case):
            run, expected = runner(programs[1]), case(*case.inputs)
            if all(x.dtype is not flow.bfloat16 for x in (*case.inputs, *expected)):  # NumPy's own.
                check(case, programs[0], run(*case.inputs), expected)


@rows_where(lambda row: row.good)
@flow.no_grad()
def test_onnx_export_at_other_sizes(row, full):
    """Every dimension varies, unless the operator fixes it. The interpreter must agree too."""
    for case in cases_of(row, full):
        marks = [dict.fromkeys(range(x.ndim), Dim.AUTO) for x in case.inputs]
        if not (programs := exported(case, marks=marks, verifies=False)):
            continue
        source, run = programs[0], runner(programs[1])
        sizes = other_sizes(source, bind(source, case.inputs))
        shapes = [tuple(evaluate(n, sizes) for n in x.shape) for x in source.inputs]
        inputs = list(map(resized, case.inputs, shapes))
        if row.name in ("searchsorted", "bucketize"):
            inputs = [x.sort().values for x in inputs]
        try:
            expected = case(*inputs)
        except (RuntimeError, IndexError, ValueError):  # Such as for an index that no longer fits.
            inputs, expected = case.inputs, case(*case.inputs)
        check(case, source, run_flat(source, inputs), expected)
        if all(x.dtype is not flow.bfloat16 for x in (*inputs, *expected)):
            check(case, source, run(*inputs), expected)


@pytest.mark.whole_table
def test_each_primitive_is_lowered_or_refused():
    handled = {
        *LOWERINGS,
        *REFUSED,
        "assign",
        "window",
        "update",
    }
    ours = [x for x in PRIMITIVES.values() if x.infer.__module__.startswith("rillflow._ops")]
    assert not [x.name for x in ours if not (x.name in handled or x.formula or expansion(x))]
    assert not LOWERINGS.keys() & REFUSED.keys()
    assert not LOWERINGS.keys() - PRIMITIVES.keys() - {"update"}
