"""Recurrent cells, by the same loops that run on tensors."""

from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._ops.nn.recurrence import Math, recurrent_backward_p, recurrent_p, scan, scan_backward


def _split(x: Array, count: int, axis: int) -> Array:
    """Equal parts of a matrix's columns, many times faster than `split` makes them."""
    return x.reshape(len(x), count, x.shape[axis] // count).swapaxes(0, axis)


def _math(xp: Namespace) -> Math:
    return Math(lambda x: 1 / (1 + xp.exp(-x)), xp.tanh, xp.where, _split, xp.concatenate, xp.stack)


@array_kernel(recurrent_p)
def _recurrence(xp: Namespace, out: object, *operands: Array, mode: str) -> tuple[Array, ...]:
    return scan(_math(xp), *operands, mode=mode)


@array_kernel(recurrent_backward_p)
def _backward(xp: Namespace, out: object, *operands: Array, mode: str) -> tuple[Array, ...]:
    return scan_backward(_math(xp), *operands, mode=mode)
