"""Borders made of an array's own elements."""

from collections.abc import Callable

from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.spec import Spec
from rillflow._ops.shape.padding import Widths, pad_p


def fill_with_borders(
    result: Array, x: Array, widths: Widths, mode: str, copy: Callable[[Array, Array], None]
) -> Array:
    """Copy the middle, and then each dimension's borders from what the result already has."""
    filled = [slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True)]
    copy(result[tuple(filled)], x)
    for dim in reversed(range(x.ndim)):
        (before, after), size, filled[dim] = widths[dim], x.shape[dim], slice(None)
        lines = result[tuple(filled)].swapaxes(dim, 0)
        body = lines[before : before + size]
        head, tail = {
            "reflect": (body[before:0:-1], body[::-1][1 : after + 1]),
            "replicate": (body[:1], body[-1:]),
            "circular": (body[size - before :], body[:after]),
        }[mode]
        if before:
            copy(lines[:before], head)
        if after:
            copy(lines[before + size :], tail)
    return result


@array_kernel(pad_p)
def _pad(xp: Namespace, out: Spec, x: Array, *, widths: Widths, mode: str) -> Array:
    return fill_with_borders(xp.empty_like(x, shape=out.shape), x, widths, mode, xp.copyto)
