"""Copies, casts, fills, joins, flips and borders."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillflow._backends.cpu import movement
from rillflow._backends.cpu.elementwise import copy, evaluate, identity
from rillflow._backends.cpu.exact.pointwise import number_kind
from rillflow._backends.cpu.exact.registry import exact
from rillflow._backends.cpu.movement import empty_for
from rillflow._backends.cpu.runtime.kernel import Int, Ints, Kernel, Task
from rillflow._codegen.language import loop
from rillflow._core.dispatch.call import Call
from rillflow._core.spec import Spec
from rillflow._ops.creation.factories import full_p, iota_p
from rillflow._ops.shape.conversion import assign_p, copy_p
from rillflow._ops.shape.padding import pad_p
from rillflow._ops.shape.rearranging import flip_p
from rillflow._ops.shape.shaping import cat_p


@exact(copy_p)
@exact(full_p)
def _filled(out: Spec, source: Any, into: np.ndarray | None = None, **attrs: Any) -> np.ndarray:
    result = empty_for(out) if into is None else into
    if isinstance(source, np.ndarray):
        copy(result, source)
    elif source is not None:
        evaluate(identity, [source], out.shape, into=[result], numbers=number_kind(out.dtype))
    return result


@exact(assign_p)
def _assign(out: Spec, target: Any, source: Any, into: np.ndarray | None = None) -> np.ndarray:
    return _filled(out, source, into)


@Kernel
def _count(task: Task, result: Ints, count: Int) -> None:
    for i in loop(0, count):
        result[i] = i


@exact(iota_p)
def _iota(out: Spec, **attrs: Any) -> np.ndarray:
    _count(1, result := empty_for(out), out.numel)
    return result


def _work(call: Call) -> int:
    is_plain = call.out.ndim > 0 and all(x.dtype is call.out.dtype for x in call.operands)
    return call.out.numel * is_plain


exact(cat_p, _work, moves_bits=True)(movement.concatenate)
exact(flip_p, _work, moves_bits=True)(movement.flip)
exact(pad_p, _work, moves_bits=True)(movement.pad)
