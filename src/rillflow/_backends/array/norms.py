"""The sum of squares."""

from rillflow._backends.array.reduction import total
from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.spec import Shape, Spec
from rillflow._ops.reduce.norms import sum_of_squares_p


@array_kernel(sum_of_squares_p)
def _sum_of_squares(xp: Namespace, out: Spec, x: Array, *, dims: Shape, keepdim: bool) -> Array:
    return total(xp.square(x), dims, keepdim)
