"""The sample table, in graphs: it must give eager mode's results, effects and gradients."""

import contextlib
import copy

import numpy as np
import pytest

import rillflow as flow
from tests.ops.test_table import noting
from tests.table.derivatives import derivatives
from tests.table.passes import rows_where
from tests.table.running import Run, assert_close, assert_raises, is_tensor, leaves


class StepRun(Run):
    """The call and its gradients are one function, which goes through `wrap`."""

    wrap = staticmethod(lambda function: function)

    def _step(self, function, parameters):
        def step(*args, **kwargs):
            inside = copy.copy(self)
            inside.tensors = [*filter(is_tensor, leaves([args, kwargs])), *parameters]
            result = function(*args, **kwargs)
            return result, derivatives(inside, 1, result=[result])

        def call(*args, **kwargs):
            result, self.gradients = self.wrap(step)(*args, **kwargs)
            return result

        return call

    def _function(self, name):
        function = super()._function(name)
        return function if self.row.is_layer else self._step(function, [])

    def _layer(self):
        layer = super()._layer()
        layer.forward = self._step(layer.forward, list(layer.parameters()))
        return layer


class GraphRun(StepRun):
    wrap = staticmethod(flow.nn.Graph.trace)


def outcome(run):
    flow.manual_seed(0)
    return run(), run.arguments, run.gradients, flow.get_rng_state()


@rows_where(lambda row: not row.reads_values)
def test_operators(row, full):
    for sample in row.good if full else row.good[:1]:
        for grad in True, False:  # A graph's arguments cannot be given a history.
            with contextlib.suppress(RuntimeError):  # It cannot record gradients.
                expected = outcome(eager := StepRun(flow, row, sample, grad=grad))
                if all(x.is_leaf for x in eager.arguments):
                    break
        run = GraphRun(flow, row, sample, grad=grad)
        if [(x.shape, x.stride()) for x in run.arguments] != [
            (x.shape, x.stride()) for x in eager.arguments
        ]:
            assert_raises(RuntimeError, run, match="must not be given another shape")
            continue
        if any(isinstance(x, np.ndarray) for x in leaves([sample.args, sample.kwargs])):
            assert_raises(RuntimeError, run, match="no tensor must be hashable, not ndarray")
            continue
        with noting(row, sample):
            assert_close(
                outcome(run), expected, values="contents" not in row.differs, tolerance=1e-4
            )


class CompiledRun(StepRun):
    wrap = staticmethod(flow.compile)


@pytest.mark.filterwarnings("error:compile")
def test_operators_under_compile(row, full):
    for sample in row.good if full else row.good[:1]:
        for grad in True, False:
            with contextlib.suppress(RuntimeError):  # It cannot record gradients.
                expected = outcome(StepRun(flow, row, sample, grad=grad))
                break
        with noting(row, sample):
            found = outcome(CompiledRun(flow, row, sample, grad=grad))
            assert_close(found, expected, values="contents" not in row.differs, tolerance=1e-4)
