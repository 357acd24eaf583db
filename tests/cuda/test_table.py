"""The sample table on a GPU: it must give the CPU's results, effects, gradients and refusals."""

import contextlib

import numpy as np
import pytest

import rillflow as flow
from tests.graph.test_table import GraphRun
from tests.ops.test_table import noting
from tests.settings import configured
from tests.table.derivatives import derivatives
from tests.table.passes import rows_where
from tests.table.rows import DTYPES
from tests.table.running import TOLERANCES, Run, assert_close, assert_raises, is_tensor, leaves
from tests.table.variants import VARIANTS

pytestmark = pytest.mark.usefixtures("gpu")

NAME_THEIR_DEVICE = {"Tensor.cpu", "Tensor.type", "get_device"}
"""Their results must differ from the CPU's, and have tests of their own."""


class OnGpu:
    """A call with no tensors goes by the default device. Any other must follow its tensors."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, device="cuda")

    def tensor(self, array, dtype):
        return super().tensor(array, dtype).cuda()

    def __call__(self, function=None):
        with contextlib.nullcontext() if self.arguments else flow.device("cuda"):
            return super().__call__(function)


class GpuRun(OnGpu, Run):
    pass


class CompiledGpuRun(OnGpu, GraphRun):
    pass


def outcome(run, order=0):
    flow.manual_seed(0)
    try:
        result, state = run()
        return result, state, run.arguments, derivatives(run, order, result=[result])
    finally:
        flow.cuda.synchronize()  # A refusal of values comes at the next wait.


def check(row, sample, dtype="float32", *, order=0, kind=GpuRun, **options):
    options["grad"] = order > 0
    with noting(row, sample, dtype, options):
        try:
            expected = outcome(Run(flow, row, sample, dtype, **options), order)
        except Exception as error:
            assert_raises(
                type(error), lambda: outcome(kind(flow, row, sample, dtype, **options), order)
            )
            return
        actual = outcome(kind(flow, row, sample, dtype, **options), order)
        tolerance = max(1e-4, TOLERANCES.get(dtype, 0))
        assert_close(actual, expected, values="contents" not in row.differs, tolerance=tolerance)
        has_own_device = "device" in sample.kwargs or (row.name, len(sample.args)) == ("normal", 3)
        if not has_own_device:
            assert all(x.is_cuda for x in leaves(actual) if is_tensor(x))


def check_compiled(row, sample):
    if any(isinstance(x, np.ndarray) for x in leaves(sample.args)) and not row.reads_values:
        with pytest.raises(RuntimeError, match="must be hashable, not ndarray"):
            CompiledGpuRun(flow, row, sample)()
        return
    before, after = (Run(flow, row, sample) for _ in range(2))
    after()
    layouts = [[(x.shape, x.stride()) for x in run.arguments] for run in (before, after)]
    if layouts[0] == layouts[1] and not row.reads_values:  # A graph can do neither.
        check(row, sample, kind=CompiledGpuRun)


def test_type_names_the_device():
    assert flow.ones(1).cuda().type() == "rillflow.cuda.FloatTensor"


@rows_where(lambda row: row.name not in NAME_THEIR_DEVICE)
def test_row(row, full):
    for sample in row.samples:
        check(row, sample)
    check(row, row.good[0], order=1, strided=True)
    for sample in row.good if full else ():
        for dtype in DTYPES:
            check(row, sample, dtype)
        for name in sorted(VARIANTS.keys() - row.differs.keys()):
            check(row, VARIANTS[name](sample))
        with configured(jit=False):
            check(row, sample, order=2)
        check_compiled(row, sample)
