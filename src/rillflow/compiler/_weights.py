"""For inference under `compile`: which inputs are weights, and what is prepared from them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._core.modes import default_modes
from rillflow._core.storage import Storage
from rillflow._graph import interpreter
from rillflow._graph.ir import Node, Program, Value
from rillflow._transforms.deferral.stretch import Stretch

_MOST_FORMS = 2
_FREE_RENEWALS, _RUNS_PER_RENEWAL = 64, 16

_prepared: weakref.WeakKeyDictionary[Storage, dict[str, tuple[Any, list[np.ndarray]]]]
_prepared = weakref.WeakKeyDictionary()
"""By the first weight and the program's text: all weights' stamps, and the arrays made of them.

So stretches for other batch sizes share those arrays, and they die with the model.
"""

forget_prepared = _prepared.clear


def _takes_as_weight(node: Node, position: int) -> bool:
    name, spec = node.primitive.name, node.operands[position].spec
    if name == "add":  # A convolution's bias.
        return spec.numel == max(spec.shape, default=1) < node.results[0].spec.numel
    is_product = name in ("conv", "conv_input_grad") or (name == "matmul" and spec.ndim == 2)
    return position > 0 and (is_product or name == "batch_norm")


def weights_of(program: Program) -> set[Value]:
    """The inputs that are used as weights and as nothing else, so that no real work is skipped."""
    others = {*program.kept, *program.updates}
    for node in reversed(program.nodes):
        passes_on = node.primitive.name in ("copy", "window") and node.results[0] not in others
        for position, x in enumerate(node.operands):
            if type(x) is Value and not (passes_on or _takes_as_weight(node, position)):
                others.add(x)
    return set(program.inputs) - others


class Preparation:
    """The part of a stretch's program that was hoisted."""

    def __init__(self, program: Program, inputs: Sequence[Value]) -> None:
        self._program, self._form = program, str(program)
        self._positions = list(map(inputs.index, program.inputs))
        self._constants: list[np.ndarray] | None = None
        self._runs = self._renewals = 0

    @property
    def is_wasted(self) -> bool:
        """Whether the weights change too often. Layers that are alike may share one stretch."""
        return self._renewals > _FREE_RENEWALS + self._runs / _RUNS_PER_RENEWAL

    def _evaluated(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        program = self._program
        given = {x: inputs[i] for x, i in zip(program.inputs, self._positions, strict=True)}
        with default_modes():
            return interpreter.evaluate(program.nodes, given, program.outputs)

    def arrays(self, stretch: Stretch, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._positions:
            self._constants = self._constants or self._evaluated(inputs)
            return self._constants
        weights = [stretch.inputs[i] for i in self._positions]
        stamps = [(weakref.ref(x), x.writes, spec.strides, at) for spec, x, at in weights]
        forms = _prepared.setdefault(weights[0][1], {})
        self._runs += 1
        if self._form in forms:
            if forms[self._form][0] == stamps:
                return forms[self._form][1]
            del forms[self._form]
            self._renewals += _RUNS_PER_RENEWAL  # It was no other layer's first run.
        while len(forms) >= _MOST_FORMS:
            del forms[next(iter(forms))]
        self._renewals += 1
        forms[self._form] = stamps, self._evaluated(inputs)
        return forms[self._form][1]
