"""Products with sparse matrices."""

from rillflow._backends.array.indexing import check_positions
from rillflow._backends.array.registry import (
    Array,
    Namespace,
    array_kernel,
    host_kernel,
    scipy_function,
)
from rillflow._core.spec import Spec
from rillflow._ops.sparse.products import sddmm_p, spmm_p

_BLOCK_ELEMENTS = 2**17


def check_places(rows: Array, columns: Array, height: int, width: int) -> None:
    check_positions(rows, 0, height)
    check_positions(columns, 1, width)


@host_kernel(spmm_p)
def _spmm(
    xp: Namespace, out: Spec, rows: Array, columns: Array, values: Array, dense: Array, height: int
) -> Array:
    check_places(rows, columns, height, len(dense))
    if not (values.size and dense.size):
        return xp.zeros(out.shape, dense.dtype)
    matrix = scipy_function(xp, "sparse", "coo_matrix")
    return matrix((values, (rows, columns)), (height, len(dense))).dot(dense).reshape(out.shape)


@array_kernel(sddmm_p)
def _sddmm(xp: Namespace, out: Spec, rows: Array, columns: Array, a: Array, b: Array) -> Array:
    check_places(rows, columns, len(a), len(b))
    result, step = xp.empty(out.shape, a.dtype), max(1, _BLOCK_ELEMENTS // max(a.shape[1], 1))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        result[part] = (a[rows[part]] * b[columns[part]]).sum(1)
    return result
