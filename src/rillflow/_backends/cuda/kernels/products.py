"""Matrix products, as calls of cuBLAS on the operands as they lie wherever it can read them so."""

from __future__ import annotations

import math

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import ALIGNMENT, CommandList, Unsupported
from rillflow._backends.cuda.cublas import DATA_TYPES, Matrix, product_for
from rillflow._backends.cuda.mapping import assign, laid_out
from rillflow._backends.cuda.registry import builder
from rillflow._backends.loop_order import merged
from rillflow._core.dtype import float32
from rillflow._core.modes import settings
from rillflow._core.spec import Spec
from rillflow._ops.linalg.matmul import linear_p, linear_weight_grad_p, matmul_p

WORTH_PADDING = 256
"""From this least size on, a product takes far longer than copies of its matrices."""


def _joined(commands: CommandList, x: Buffer, count: int) -> Buffer:
    """With its first `count` dimensions as one."""
    axes = merged(zip(x.shape[:count], x.strides[:count], strict=True))
    if len(axes) > 1:
        last = [count + d for d in x.view(x.shape[count:], x.strides[count:]).order]
        return _joined(commands, laid_out(commands, x, [*range(count), *last]), count)
    size, stride = axes[0] if axes else (1, 0)
    return x.view((size, *x.shape[count:]), (stride, *x.strides[count:]))


def _as_matrix(x: Buffer) -> Matrix | None:
    (_, rows, columns), (batch_stride, down, across) = x.shape, x.strides
    alignment = math.gcd(x.alignment, batch_stride * x.dtype.itemsize)
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return Matrix(rows, columns, True, down if rows > 1 else columns, batch_stride, alignment)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return Matrix(rows, columns, False, across, batch_stride, alignment)
    return None


def _padded(commands: CommandList, x: Buffer, rows: int, columns: int) -> Buffer:
    """An aligned batch of larger matrices, with zeros round `x`."""
    matrix = _as_matrix(x)
    assert matrix is not None
    is_aligned = not (matrix.leading * x.dtype.itemsize | matrix.alignment) % ALIGNMENT
    if is_aligned and x.shape[1:] == (rows, columns):
        return x
    order = (0, 1, 2) if matrix.by_rows else (0, 2, 1)
    larger = commands.empty((x.shape[0], rows, columns), x.dtype, order)
    upper = larger.narrow(1, 0, matrix.rows)
    assign(commands, upper.narrow(2, 0, matrix.columns), x)
    right = upper.narrow(2, matrix.columns, columns - matrix.columns)
    for margin in right, larger.narrow(1, matrix.rows, rows - matrix.rows):
        if margin.numel:
            assign(commands, margin, 0.0)
    return larger


def _call(commands: CommandList, a: Buffer, b: Buffer, bias: Buffer | None) -> Buffer:
    c = commands.empty((a.shape[0], a.shape[1], b.shape[2]), a.dtype)
    geometry = commands.backend.index, a.dtype, a.shape[0], *map(_as_matrix, (a, b, c))
    try:
        product = product_for(*geometry, None if bias is None else "bias")
    except Unsupported:
        if bias is None:
            raise
        product = product_for(*geometry, "c")
        assign(commands, c, bias)
        bias = None
    workspace = commands.workspace(product.workspace_bytes) if product.workspace_bytes else None
    commands.call(product, a, b, c, bias and laid_out(commands, bias), workspace)
    return c


def multiply(commands: CommandList, a: Buffer, b: Buffer, bias: Buffer | None = None) -> Buffer:
    """`a @ b + bias` for equal batches of matrices, with the batch as one dimension.

    The tensor cores need rows that are multiples of 16 bytes, and are several times as fast as the
    kernels for others. So the matrices of a large product are padded.
    """
    if a.dtype not in DATA_TYPES or max(*a.shape, *b.shape) >= 2**31:
        raise Unsupported
    a, b = (_joined(commands, x, x.ndim - 2) for x in (a, b))
    a, b = (x if _as_matrix(x) else laid_out(commands, x) for x in (a, b))
    (_, m, k), n, unit = a.shape, b.shape[2], ALIGNMENT // a.dtype.itemsize
    uses_tf32 = a.dtype is float32 and settings.matmul_precision != "highest"
    if min(m, n, k) < WORTH_PADDING or not (a.dtype._is_half or uses_tf32):
        return _call(commands, a, b, bias)
    rows = m if a.strides[2] == 1 else m + -m % unit
    inner = k + -k % unit if a.strides[2] == 1 or b.strides[2] != 1 else k
    columns = n + -n % unit
    if bias is not None and columns != n:
        bias = _padded(commands, bias.view((1, 1, n), (0, 0, *bias.strides)), 1, columns)
    a, b = _padded(commands, a, rows, inner), _padded(commands, b, inner, columns)
    return _call(commands, a, b, bias).narrow(1, 0, m).narrow(2, 0, n)


def _shaped(commands: CommandList, c: Buffer, out: Spec) -> Buffer:
    return laid_out(commands, c).view(out.shape)


@builder(matmul_p)
def _matmul(commands: CommandList, out: Spec, a: Buffer, b: Buffer) -> Buffer:
    return _shaped(commands, multiply(commands, a, b), out)


@builder(linear_p)
def _linear(
    commands: CommandList, out: Spec, x: Buffer, weight: Buffer, bias: Buffer | None
) -> Buffer:
    rows = _joined(commands, x, x.ndim - 1)
    return _shaped(commands, multiply(commands, rows, weight.permute((1, 0)), bias), out)


@builder(linear_weight_grad_p)
def _linear_weight_grad(commands: CommandList, out: Spec, a: Buffer, b: Buffer) -> Buffer:
    a, b = (_joined(commands, x, x.ndim - 1) for x in (a, b))
    return _shaped(commands, multiply(commands, a.permute((1, 0)), b), out)
