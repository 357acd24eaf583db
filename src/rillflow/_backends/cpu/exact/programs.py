"""An exact kernel as one step of a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow._backends.cpu.elementwise import copy
from rillflow._backends.cpu.exact import (  # noqa: F401
    indexing,
    losses,
    movement,
    pointwise,
    reduction,
    searching,
    sorting,
)
from rillflow._backends.cpu.exact.registry import BINDERS, Unsuited
from rillflow._backends.cpu.runtime import allocator, replay
from rillflow._codegen.cpython import HAS_GIL
from rillflow._core.backend import ArrayLayout
from rillflow._core.dispatch.call import Call
from rillflow._core.modes import quietly


def specialize(
    call: Call, operands: Sequence[Any], results: Sequence[ArrayLayout], writes: bool
) -> Callable[..., Any] | None:
    """`Backend.specialize`, for a call whose own kernel cannot be replayed."""
    bind = BINDERS.get(call.primitive)
    if bind is None or (kernel := bind(call)) is None or not HAS_GIL:
        return None
    (result,) = results

    def function(*arrays: Any) -> np.ndarray:
        if writes:
            return kernel(*arrays[:-1], into=arrays[-1])
        return _in_layout(kernel(*arrays), result)

    arguments = [*operands, result] if writes else operands
    layouts = [x if type(x) is ArrayLayout else None for x in arguments]
    fallback = functools.partial(quietly, _on_arrays, call.kernel, layouts, result, writes)
    try:
        return replay.make_program(function, arguments, fallback).run
    except Unsuited:
        return None


def _in_layout(array: np.ndarray, layout: ArrayLayout) -> np.ndarray:
    """A result with the strides that the array kernel gave."""
    shape, dtype, strides = layout
    if all(n == 1 or a == b for n, a, b in zip(shape, array.strides, strides, strict=True)):
        return np.ndarray(shape, dtype, array.ravel("K"), 0, strides)
    copy(result := replay.empty(*layout), array)
    return result


def _on_arrays(
    kernel: Any,
    layouts: Sequence[ArrayLayout | None],
    result: ArrayLayout,
    writes: bool,
    *words: Any,
) -> np.ndarray:
    """Run the call's own kernel on a program's arguments. It is no ufunc, as those never fail."""
    arrays, rest = list[Any](), iter(words)
    for layout, word in zip(layouts, rest, strict=False):
        if layout is not None:
            shape, dtype, strides = layout
            word = np.ndarray(shape, dtype, word.ravel("K"), next(rest), strides)
        arrays.append(word)
    if writes:
        kernel(*arrays[:-1], into=arrays[-1:])
        return arrays[-1]
    target = allocator.empty(*result)
    target[...] = kernel(*arrays)
    return target
