"""Tracing functions by hand, for the tests of single passes."""

import collections

import numpy as np

import rillflow as flow
from rillflow._graph import interpreter
from rillflow._graph.executable import executable_for
from rillflow._graph.passes.dead_code import drop_dead_code
from rillflow.compiler._recording import Recording


class Traced:
    """A function's program. Whatever passes do to it, `check` must find eager mode's results."""

    def __init__(self, function, *tensors):
        self.function, self.tensors, recording = function, tensors, Recording()
        with flow.no_grad(), recording.tracing(tensors):
            recording.returns(function(*recording.arguments(tensors, tensors)))
        self.program, self._captured = recording.program, recording.captured
        self.weights = self.program.inputs[len(tensors) :]

    def after(self, *passes):
        for improve in passes:
            improve(self.program)
        drop_dead_code(self.program)
        self.check()
        return self

    @property
    def names(self):
        """Of the nodes that compute."""
        return [x.primitive.name for x in self.program.nodes if x.primitive.name != "window"]

    @property
    def counts(self):
        return collections.Counter(self.names)

    def arrays(self):
        return [x._array() for x in self.tensors] + [storage.array for storage in self._captured]

    def check(self, prepared=()):
        with flow.no_grad():
            expected = self.function(*self.tensors)
        program, arrays = self.program, [*self.arrays(), *prepared]
        known = dict(zip(program.inputs, arrays, strict=True))
        interpreted = interpreter.evaluate(program.nodes, known, program.outputs)
        for results in interpreted, executable_for(program, {})(arrays, []):
            wanted = expected if isinstance(expected, tuple) else [expected]
            for actual, value in zip(results, wanted, strict=True):
                np.testing.assert_allclose(actual, value.numpy(), 1e-4, 1e-5)
