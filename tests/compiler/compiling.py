"""Comparing a program under `compile` with the same in eager mode."""

import contextlib

import pytest

import rillflow as flow
from rillflow.compiler import _budget
from tests.table.running import assert_close

strict = pytest.mark.filterwarnings("error")


def eagerly(function, **options):
    return function


@contextlib.contextmanager
def never_pausing():
    """Tensors this small would soon run eagerly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_budget, "_TRIAL_CALLS", float("inf"))
        yield


def assert_as_in_eager_mode(program, tolerance=1e-5):
    """`program(wrap)` gives the same with `compile` for `wrap`, and compiled code runs for it."""
    flow.manual_seed(0)
    expected = program(eagerly)
    flow.manual_seed(0)
    with never_pausing(), flow.compiler.watch() as report:
        found = program(flow.compile)
    assert_close(found, expected, tolerance=tolerance)
    assert report.graph_count, "no compiled code ran"
    return report


@contextlib.contextmanager
def counting_compilations():
    """Gives a list that gets each stretch's length as it is compiled."""
    from rillflow.compiler import _session

    found, code = [], _session.Code

    def counted(stretch, *arguments):
        found.append(stretch.calls)
        return code(stretch, *arguments)

    flow.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_session, "Code", counted)
        yield found
