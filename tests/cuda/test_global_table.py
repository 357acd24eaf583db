"""The sample table on one rank's global tensors: a GPU's placement gives what the CPU's gives."""

import contextlib

import pytest

import rillflow as flow
from tests.cuda.test_table import NAME_THEIR_DEVICE
from tests.distributed.layouts import B, S, distribute
from tests.settings import configured
from tests.table.derivatives import derivatives
from tests.table.passes import rows_where
from tests.table.running import Run, assert_close, is_tensor, leaves

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.repetition]


class GlobalRun(Run):
    def __init__(self, placement, *arguments, **options):
        self.placement = placement
        super().__init__(flow, *arguments, **options, device=placement.type)

    def _spread(self, x):
        spread = distribute(x, S(0) if x.ndim else B, flow.placement("cpu", [0]))
        return spread.to_global(self.placement)

    def tensor(self, array, dtype):
        return self._spread(super().tensor(array, dtype))

    def _layer(self):
        return super()._layer()._apply(lambda x: x if x.is_global else self._spread(x))


def outcome(kind, row, grad):
    run = GlobalRun(flow.placement(kind, [0]), row, row.good[0], "float64", grad=grad)
    flow.manual_seed(0)
    with contextlib.nullcontext() if run.tensors or row.is_layer else run.placement:
        result, state = run()
    return result, state, run.arguments, derivatives(run, int(grad), result=[result])


@rows_where(lambda row: row.name not in NAME_THEIR_DEVICE)
def test_global_row(row):
    """The kernels have their own tests, so it saves the time to generate them."""
    try:
        expected = outcome("cpu", row, grad := True)
    except RuntimeError:  # It cannot record gradients.
        expected = outcome("cpu", row, grad := False)
    with configured(jit=False):
        actual = outcome("cuda", row, grad)
        assert_close(actual, expected, values="contents" not in row.differs, tolerance=1e-6)
        if "device" not in row.good[0].kwargs:
            shards = (x.to_local() for x in leaves(actual) if is_tensor(x) and x.is_global)
            assert all(x.is_cuda for x in shards)
