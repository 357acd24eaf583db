"""Running something with plans and without, and all that a user can tell of its results."""

import contextlib

import numpy as np

import rillflow as flow
from rillflow._core.dispatch.plans import forget_plans
from tests.settings import configured
from tests.table.running import leaves


def facts(value, values=True):
    """For tensors: the bits, the layout, the history and the version."""
    found = []
    for x in leaves(value):
        if not isinstance(x, flow.Tensor):
            found.append(x.tobytes() if isinstance(x, np.ndarray) else repr(x))
        elif x.is_sparse:
            found += facts(x.to_dense())
        else:
            history = x.requires_grad, repr(x.grad_fn), x.output_nr, x._base is None, x._version
            layout = x.dtype, x.shape, x.stride(), x.storage_offset()
            bits = x._array().tobytes() if values and not x.is_meta else None
            physical = None if x.is_meta or not x.numel() else x._array().strides
            found.append((history, layout, physical, bits))
    return found


@contextlib.contextmanager
def planning_at_once():
    """A key's first call makes its plan, and the second runs it."""
    forget_plans()
    with configured(plans=True, plan_after=0):
        yield


def assert_same_with_plans(run):
    """`run()` gives the same with no plans, while they are made, and through them."""
    with configured(plans=False):
        expected = run()
    with planning_at_once():
        assert run() == expected, "while plans are made"
        assert run() == expected, "through plans"
