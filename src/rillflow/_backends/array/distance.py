"""Tables of distances, a few rows at a time so that the differences stay small."""

from collections.abc import Iterator

from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.spec import Spec
from rillflow._ops.reduce.distance import distances_backward_p, distances_p, norm_slopes

_BLOCK_ELEMENTS = 2**17


def _differences(a: Array, b: Array) -> Iterator[tuple[slice, Array]]:
    """Blocks of `a`'s rows, and their differences from all of `b`'s, as (batch, i, j, feature)."""
    step = max(1, _BLOCK_ELEMENTS // max(b.size, 1))
    for start in range(0, a.shape[1], step):
        rows = slice(start, start + step)
        yield rows, a[:, rows, None] - b[:, None]


@array_kernel(distances_p)
def _distances(xp: Namespace, out: Spec, a: Array, b: Array, *, p: float) -> Array:
    table = xp.zeros(out.shape, a.dtype)
    for rows, differences in _differences(a, b) if a.size else ():
        if p:
            table[:, rows] = xp.linalg.norm(differences, p, axis=-1)
        else:  # `norm` would count a NaN as one more element that differs.
            table[:, rows] = xp.sign(abs(differences)).sum(-1)
    return table


@array_kernel(distances_backward_p)
def _distances_backward(
    xp: Namespace, out: Spec, g: Array, a: Array, b: Array, distances: Array, *, p: float
) -> Array:
    grad = xp.empty(out.shape, a.dtype)
    for rows, differences in _differences(a, b):
        slopes = norm_slopes(xp, differences, distances[:, rows, :, None], p)
        grad[:, rows] = xp.einsum("bij,bijk->bik", g[:, rows], slopes)
    return grad
