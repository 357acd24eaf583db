"""Which primitives are captured as other primitives, since ONNX has no operator for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.dispatch.primitive import Primitive
from rillflow.export._decompositions import DECOMPOSITIONS
from rillflow.export._onnx.lowerings.table import LOWERINGS
from rillflow.export._onnx.refusals import REFUSED


def _with_dropout(*operands: Any, **attrs: Any) -> Any:
    return DECOMPOSITIONS["attention"](*operands, **attrs) if attrs["p"] else NotImplemented


def expansion(primitive: Primitive[Any]) -> Callable[..., Any] | None:
    if primitive.name == "attention":
        return _with_dropout
    if primitive.name in LOWERINGS or primitive.formula or primitive.name in REFUSED:
        return None
    return DECOMPOSITIONS.get(primitive.name, primitive.decompose)
