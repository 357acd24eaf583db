"""Checking a program's nodes at some sizes. It works on metadata, and allocates no tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rillflow import _lazy
from rillflow._core.device import CPU
from rillflow._core.dispatch.call import spec_of
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.spec import Spec, make_spec
from rillflow.export._capture.expressions import evaluate
from rillflow.export._capture.ir import Draw, Node, Program, Value, mapped
from rillflow.export._capture.specs import specs_in
from rillflow.export._saved.operations import OPERATIONS, VIEWS

_HOMES = {"int8_linear": "rillflow.quantization"}
"""The modules of the primitives that `import rillflow` does not define."""


def _inferred(op: str, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Spec]:
    if op == "update":
        (x, new), attrs = operands, dict(attrs)
        if (name := attrs.pop("view")) not in VIEWS or name in ("view", "expand"):
            raise ValueError(f"it cannot write through {name!r:.80}")
        (view,) = _inferred(name, [x], attrs)
        if (view.shape, view.dtype) != (new.shape, new.dtype):
            raise ValueError(f"its view has shape {view.shape}, but its elements {new.shape}")
        return [x]
    if op not in OPERATIONS:
        raise ValueError("saved programs have no such operation")
    OPERATIONS[op].check(operands, attrs)
    if op == "detach":
        return operands
    if op in _HOMES:
        _lazy.module(_HOMES[op])
    primitive, specs = PRIMITIVES[op], list(map(spec_of, operands))
    attrs = {**attrs, "device": CPU} if "device" in attrs else attrs
    if primitive.promote is not None:
        for x, dtype in zip(operands, primitive.promote(*specs, **attrs), strict=True):
            if isinstance(x, Spec) and dtype not in (None, x.dtype):
                raise ValueError(f"an operand must be {dtype._name}, not {x.dtype._name}")
    return specs_in(primitive.infer(*specs, **attrs))


def check_nodes(program: Program, sizes: Mapping[str, int]) -> None:
    """Raise unless each node keeps its contract, and gives the results that it declares."""
    specs: dict[Value, Spec] = {}

    def resolved(x: Any) -> Any:
        if type(x) is Draw:
            return 0
        if type(x) is not Value:
            return evaluate(x, sizes)
        if x not in specs:
            shape = tuple([evaluate(n, sizes) for n in x.shape])
            if any(type(n) is not int for n in shape):
                raise ValueError(f"sizes must be integers, got {shape}")
            specs[x] = make_spec(shape, x.dtype)
        return specs[x]

    def check(node: Node) -> None:
        attrs = {key: mapped(resolved, x) for key, x in node.attrs.items()}
        inferred = _inferred(node.op, list(map(resolved, node.operands)), attrs)
        given, declared = (
            [(x.dtype._name, list(x.shape)) for x in some]
            for some in (inferred, map(resolved, node.results))
        )
        if given != declared:
            raise ValueError(f"it gives {given}, but declares {declared}")

    for position, node in enumerate(program.nodes):
        try:
            check(node)
        except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError) as error:
            at = "".join(f", with {name} = {size}" for name, size in sizes.items())
            raise RuntimeError(
                f"node {position}, {node.op:.80} from {node.origin.line}, is invalid{at}: {error}"
            ) from None
