"""The usual cases of linear layers and of the loss for class numbers."""

import numpy as np

from rillflow._backends.array.elementwise import NUMPY_MATH
from rillflow._backends.array.registry import Array, Namespace, host_kernel
from rillflow._core.spec import Spec
from rillflow._core.storage import empty_array
from rillflow._ops.loss.classes import nll_backward_p, nll_p
from rillflow._ops.loss.common import class_indices
from rillflow._ops.nn.linear import linear_p, linear_weight_grad_p


@host_kernel(linear_p)
def _linear(xp: Namespace, out: Spec, x: Array, weight: Array, bias: Array | None) -> Array:
    product = np.matmul(x.reshape(-1, x.shape[-1]), weight.T).reshape(out.shape)
    return product if bias is None else np.add(product, bias, out=product)


@host_kernel(linear_weight_grad_p)
def _linear_weight_grad(xp: Namespace, out: Spec, a: Array, b: Array) -> Array:
    return np.matmul(a.reshape(-1, a.shape[-1]).T, b.reshape(-1, b.shape[-1]))


def _counted(target: Array, classes: int, ignored: int) -> tuple[Array, Array]:
    """The rows that are not ignored, and their checked classes."""
    if not 0 <= ignored < classes and np.maximum.reduce(target.view(np.uint64)) < classes:
        return np.arange(len(target)), target
    rows = (target != ignored).nonzero()[0]
    labels = target[rows]
    if len(rows) and np.maximum.reduce(labels.view(np.uint64)) >= classes:
        class_indices(NUMPY_MATH, target, classes=classes, ignored=ignored)
    return rows, labels


@host_kernel(nll_p)
def _nll(
    xp: Namespace, out: Spec, log_probs: Array, target: Array, *, ignored: int, mean: bool
) -> Array:
    rows, labels = _counted(target, log_probs.shape[1], ignored)
    total = 0.0 - np.add.reduce(log_probs[rows, labels], dtype=np.float64)
    return total / len(rows) if mean else total


@host_kernel(nll_backward_p)
def _nll_backward(
    xp: Namespace, out: Spec, g: Array, target: Array, *, classes: int, ignored: int, mean: bool
) -> Array:
    rows, labels = _counted(target, classes, ignored)
    grad = empty_array(out)
    grad.fill(0)
    grad[rows, labels] = -g / len(rows) if mean else -g
    return grad
