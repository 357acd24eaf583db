# Written by `make stubs`.
# mypy: disable-error-code="override, misc"
import builtins
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from rillflow._core.annotations import (
    Device,
    DeviceLike,
    DType,
    Ints,
    Layout,
    MemoryFormat,
    Number,
    Operand,
    Size,
    Tensor,
)
from rillflow._ops.creation.factories import Options
from rillflow._ops.linalg.determinant import SignAndLogarithm
from rillflow._ops.linalg.lu import PLU
from rillflow._ops.linalg.qr import QR, Reflectors
from rillflow._ops.linalg.svd import USV
from rillflow._ops.linalg.triangular import TriangularSolution
from rillflow._ops.nn.adaptive_pooling import OutputSize
from rillflow._ops.nn.dropout import Generator
from rillflow._ops.pointwise.floats import MantissaAndExponent
from rillflow._ops.reduce.extremes import MinAndMax
from rillflow._ops.reduce.histograms import Histogram, JointHistogram
from rillflow._ops.reduce.reduction import ValuesAndIndices
from rillflow._tensor.storage import TypedStorage, os

def BFloat16Storage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of bfloat16."""

def BFloat16Tensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in bfloat16."""

def BoolStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of bool."""

def BoolTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in bool."""

def ByteStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of uint8."""

def ByteTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in uint8."""

def CharStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of int8."""

def CharTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in int8."""

def ComplexDoubleStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of complex128."""

def ComplexDoubleTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in complex128."""

def ComplexFloatStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of complex64."""

def ComplexFloatTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in complex64."""

def DoubleStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of float64."""

def DoubleTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in float64."""

def FloatStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of float32."""

def FloatTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in float32."""

def HalfStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of float16."""

def HalfTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in float16."""

def IntStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of int32."""

def IntTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in int32."""

def LongStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of int64."""

def LongTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in int64."""

def ShortStorage(source: builtins.int | Any = 0) -> TypedStorage:
    """A `TypedStorage` of int16."""

def ShortTensor(*args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, in int16."""

def _sample_dirichlet(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from Dirichlet distributions, differentiable in the rows of concentrations."""

def _standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from gamma distributions of rate 1, differentiable in their concentrations."""

def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The magnitude of each element."""

def abs_(input: Tensor) -> Tensor:
    """Like `abs`, but writes the result into its first tensor."""

def absolute(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The magnitude of each element."""

def acos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse cosine."""

def acos_(input: Tensor) -> Tensor:
    """Like `acos`, but writes the result into its first tensor."""

def acosh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic cosine."""

def acosh_(input: Tensor) -> Tensor:
    """Like `acosh`, but writes the result into its first tensor."""

def adaptive_avg_pool1d(
    input: Tensor, output_size: OutputSize, data_format: str | None = None
) -> Tensor:
    """Average 1-d images to `output_size`; None keeps a size.

    >>> F.adaptive_avg_pool1d(flow.arange(5.0).view(1, 5), (2,)).flatten()
    tensor([1., 3.])"""

def adaptive_avg_pool2d(
    input: Tensor, output_size: OutputSize, data_format: str | None = None
) -> Tensor:
    """Average 2-d images to `output_size`; None keeps a size.

    >>> F.adaptive_avg_pool2d(flow.arange(5.0).view(1, 1, 5), (None, 2,)).flatten()
    tensor([1., 3.])"""

def adaptive_avg_pool3d(
    input: Tensor, output_size: OutputSize, data_format: str | None = None
) -> Tensor:
    """Average 3-d images to `output_size`; None keeps a size.

    >>> F.adaptive_avg_pool3d(flow.arange(5.0).view(1, 1, 1, 5), (None, None, 2,)).flatten()
    tensor([1., 3.])"""

def adaptive_max_pool1d(input: Tensor, output_size: Ints) -> tuple[Tensor, ...]:
    """Both the values and the positions of `functional.adaptive_max_pool1d`."""

def add(
    input: Operand,
    other: Operand,
    _last: Tensor | None = None,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input + alpha * other`.

    >>> flow.add(flow.tensor([1.0, 2.0]), 10, alpha=2)
    tensor([21., 22.])"""

def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for the sum of a batch of products."""

def addcdiv(
    input: Tensor,
    tensor1: Operand,
    tensor2: Tensor,
    _last: Tensor | None = None,
    *,
    value: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input + value * tensor1 / tensor2`, in one pass."""

def addcmul(
    input: Tensor,
    tensor1: Operand,
    tensor2: Tensor,
    _last: Tensor | None = None,
    *,
    value: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input + value * tensor1 * tensor2`, in one pass."""

def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, alpha: Number = 1, beta: Number = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`. With a `beta` of zero, the input is not read.

    By position, as in OneFlow, `alpha` comes before `beta`.

    >>> flow.addmm(flow.ones(1), flow.ones(1, 2), flow.ones(2, 2), alpha=10)
    tensor([[21., 21.]])"""

def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for a matrix and a vector."""

def addmv_(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Like `addmv`, but writes the result into its first tensor."""

def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for the outer product of two vectors. Their dtypes may differ."""

def adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of the last two dimensions: a view, if the input is real."""

def alias_copy(input: Tensor) -> Tensor:
    """A contiguous copy."""

def all(input: Tensor, dim: Ints | None = None, keepdim: builtins.bool = False) -> Tensor:
    """Whether every element is non-zero. The answer for uint8 is uint8."""

def allclose(
    input: Tensor,
    other: Tensor,
    rtol: builtins.float = 1e-05,
    atol: builtins.float = 1e-08,
    equal_nan: builtins.bool = False,
) -> builtins.bool:
    """Whether `isclose` holds for every element.

    >>> flow.allclose(flow.tensor([1.0]), flow.tensor([1.000001]))
    True"""

def alpha_dropout(input: Tensor, p: builtins.float, train: builtins.bool) -> Tensor:
    """`nn.functional.alpha_dropout`."""

def alpha_dropout_(input: Tensor, p: builtins.float, train: builtins.bool) -> Tensor:
    """`nn.functional.alpha_dropout`, in place."""

def amax(input: Tensor, dim: Ints | None = None, keepdim: builtins.bool = False) -> Tensor:
    """The largest element over some dimensions, or all. Ties share the gradient."""

def amin(input: Tensor, dim: Ints | None = None, keepdim: builtins.bool = False) -> Tensor:
    """The smallest element over some dimensions, or all. Ties share the gradient."""

def aminmax(
    input: Tensor, *, dim: builtins.int | None = None, keepdim: builtins.bool = False
) -> MinAndMax:
    """The smallest and the largest element, along a dimension or overall.

    >>> flow.tensor([3, 1, 2]).aminmax()
    MinAndMax(min=tensor(1), max=tensor(3))"""

def angle(input: Tensor) -> Tensor:
    """The angle of each element in the complex plane, from -pi to pi."""

def any(input: Tensor, dim: Ints | None = None, keepdim: builtins.bool = False) -> Tensor:
    """Whether some element is non-zero. The answer for uint8 is uint8."""

def arange(
    start: builtins.float = 0,
    end: builtins.float | None = None,
    step: builtins.float = 1,
    **options: Unpack[Options],
) -> Tensor:
    """Values from `start` up to, but without, `end`. A single number is the end.

    >>> flow.arange(1, 2, 0.25)
    tensor([1.0000, 1.2500, 1.5000, 1.7500])"""

def arccos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse cosine."""

def arccos_(input: Tensor) -> Tensor:
    """Like `arccos`, but writes the result into its first tensor."""

def arccosh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic cosine."""

def arccosh_(input: Tensor) -> Tensor:
    """Like `arccosh`, but writes the result into its first tensor."""

def arcsin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse sine."""

def arcsin_(input: Tensor) -> Tensor:
    """Like `arcsin`, but writes the result into its first tensor."""

def arcsinh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic sine."""

def arcsinh_(input: Tensor) -> Tensor:
    """Like `arcsinh`, but writes the result into its first tensor."""

def arctan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse tangent."""

def arctan2(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The angle of the point whose y is `input` and whose x is `other`."""

def arctan_(input: Tensor) -> Tensor:
    """Like `arctan`, but writes the result into its first tensor."""

def arctanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic tangent."""

def arctanh_(input: Tensor) -> Tensor:
    """Like `arctanh`, but writes the result into its first tensor."""

def are_deterministic_algorithms_enabled() -> builtins.bool:
    """The `mode` that `use_deterministic_algorithms` was last given."""

def argmax(
    input: Tensor,
    dim: builtins.int | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The position of the first largest element, along a dimension or overall."""

def argmin(
    input: Tensor,
    dim: builtins.int | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The position of the first smallest element, along a dimension or overall."""

def argsort(
    input: Tensor,
    dim: builtins.int = -1,
    descending: builtins.bool = False,
    *,
    stable: builtins.bool = False,
) -> Tensor:
    """The positions that would sort a dimension. The sort is always stable."""

def argwhere(input: Tensor, dtype: DType = ...) -> Tensor:
    """The position of each non-zero element, one to a row."""

def as_strided(
    input: Tensor, size: Ints, stride: Ints, storage_offset: builtins.int | None = None
) -> Tensor:
    """A view of the input's storage with any shape, strides and offset that stay inside it."""

def as_strided_copy(
    input: Tensor, size: Ints, stride: Ints, storage_offset: builtins.int | None = None
) -> Tensor:
    """Like `as_strided`, but gives contiguous copies instead of views."""

def as_strided_scatter(
    input: Tensor, src: Tensor, size: Ints, stride: Ints, storage_offset: builtins.int | None = None
) -> Tensor:
    """A copy of `input` with `src` in the place of `input.as_strided(size, stride, ...)`.

    The parts of the window that lie outside `input` are dropped.

    >>> flow.zeros(4).as_strided_scatter(flow.ones(2), [2], [2], 1)
    tensor([0., 1., 0., 1.])"""

def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike | None = None) -> Tensor:
    """`data` as a tensor, sharing its memory and history where that is possible."""

def asarray(
    obj: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    copy: builtins.bool | None = None,
    requires_grad: builtins.bool | None = None,
) -> Tensor:
    """Like `as_tensor`, and for storages, buffers and DLPack. `copy` demands or forbids a copy."""

def asin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse sine."""

def asin_(input: Tensor) -> Tensor:
    """Like `asin`, but writes the result into its first tensor."""

def asinh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic sine."""

def asinh_(input: Tensor) -> Tensor:
    """Like `asinh`, but writes the result into its first tensor."""

def atan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse tangent."""

def atan2(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The angle of the point whose y is `input` and whose x is `other`."""

def atan_(input: Tensor) -> Tensor:
    """Like `atan`, but writes the result into its first tensor."""

def atanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic tangent."""

def atanh_(input: Tensor) -> Tensor:
    """Like `atanh`, but writes the result into its first tensor."""

def atleast_1d(*tensors: Any) -> Any:
    """Each tensor, with dimensions of size 1 added until it has 1."""

def atleast_2d(*tensors: Any) -> Any:
    """Each tensor, with dimensions of size 1 added until it has 2."""

def atleast_3d(*tensors: Any) -> Any:
    """Each tensor, with dimensions of size 1 added until it has 3."""

def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: builtins.bool = False,
    count_include_pad: builtins.bool = True,
    divisor_override: builtins.int | None = None,
    data_format: str = "channels_first",
) -> Tensor:
    """The average of each window of 1-d images.

    >>> F.avg_pool1d(flow.arange(2.0).view(1, 2), 2).item()
    0.5"""

def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for batches of matrices."""

def bartlett_window(
    window_length: builtins.int, periodic: builtins.bool = True, **options: Unpack[Options]
) -> Tensor:
    """A triangle, laid out like `hann_window`.

    >>> flow.bartlett_window(4)
    tensor([0.0000, 0.5000, 1.0000, 0.5000])"""

def batch_gather(input: Tensor, indices: Tensor) -> Tensor:
    """Pick slices along the last dimension of `indices`. Those before it are batch dimensions.

    >>> flow.batch_gather(flow.tensor([[1, 2], [3, 4]]), flow.tensor([[1], [0]]))
    tensor([[2],
            [3]])"""

def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: builtins.bool,
    momentum: builtins.float,
    eps: builtins.float,
    cudnn_enabled: builtins.bool,
) -> Tensor:
    """`functional.batch_norm` in another order. `cudnn_enabled` is a hint, and does nothing."""

def bernoulli(
    input: Tensor,
    p: builtins.float | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
) -> Tensor:
    """Ones with probability `p`, or with the input's own elements as probabilities; else zeros.

    >>> flow.tensor([0.0, 1.0]).bernoulli()
    tensor([0., 1.])"""

def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[i] @ input2 + bias[i]` for each output feature, over the last dimensions.

    >>> F.bilinear(flow.ones(2), flow.ones(3), flow.ones(1, 2, 3))
    tensor([6.])"""

def bincount(input: Tensor, weights: Tensor | None = None, minlength: builtins.int = 0) -> Tensor:
    """How often each of 0, 1, 2 and so on occurs in a vector, or the sum of its `weights`.

    >>> flow.tensor([1, 1, 3]).bincount()
    tensor([0, 2, 0, 1])"""

def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """The numbers of successes in `count` trials, each of which succeeds with probability `prob`.

    A count below 0, or a probability outside 0 to 1, stands for the nearest valid one.

    >>> flow.binomial(flow.tensor([5.0, 5.0]), flow.tensor([0.0, 1.0]))
    tensor([0., 5.])"""

def bitwise_and(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """The bits that both elements have.

    >>> flow.tensor([0b1100, -1]) & 0b1010
    tensor([ 8, 10])"""

def bitwise_left_shift(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input << other`. A negative count, or one of the dtype's width or more, gives 0.

    >>> flow.tensor([1, 1, 1]) << flow.tensor([3, 64, -1])
    tensor([8, 0, 0])"""

def bitwise_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element with its bits flipped.

    >>> ~flow.tensor([0, 5]), ~flow.tensor([True, False])
    (tensor([-1, -6]), tensor([False,  True]))"""

def bitwise_or(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """The bits that either element has."""

def bitwise_right_shift(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input >> other`, keeping the sign. A negative or oversized count leaves only the sign.

    >>> flow.tensor([-8, -8, 8]) >> flow.tensor([1, 64, 64])
    tensor([-4, -1,  0])"""

def bitwise_xor(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """The bits that exactly one element has."""

def blackman_window(
    window_length: builtins.int, periodic: builtins.bool = True, **options: Unpack[Options]
) -> Tensor:
    """A sum of three cosines, with lower side lobes than `hann_window`.

    >>> flow.blackman_window(4)[1:]
    tensor([0.3400, 1.0000, 0.3400])"""

def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with the tensors along its diagonal. A vector counts as one row.

    >>> flow.block_diag(flow.ones(2), flow.full((2, 1), 2.0))
    tensor([[1., 1., 0.],
            [0., 0., 2.],
            [0., 0., 2.]])"""

def bmm(
    input: Tensor,
    mat2: Tensor,
    transpose_a: builtins.bool = False,
    transpose_b: builtins.bool = False,
    alpha: Number = 1,
) -> Tensor:
    """The products of two equally long batches of matrices. `matmul` explains the rest."""

def broadcast_like(
    x: Tensor, like_tensor: Tensor, broadcast_axes: Sequence[builtins.int] | None = None
) -> Tensor:
    """OneFlow's copying `expand_as`. `broadcast_axes` are the result's dimensions that `x` lacks.

    >>> flow.broadcast_like(flow.tensor([1, 2]), flow.empty(2, 3), [1])
    tensor([[1, 1, 1],
            [2, 2, 2]])"""

def broadcast_shapes(*shapes: Ints) -> Size:
    """The shape that tensors of these shapes broadcast to.

    >>> flow.broadcast_shapes((3, 1), (2,))
    rillflow.Size([3, 2])"""

def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, all expanded to the shape that they broadcast to."""

def broadcast_to(
    input: Tensor, *sizes: Ints, size: Ints | None = None, shape: Ints | None = None
) -> Tensor:
    """`expand`, under NumPy's name."""

def bucketize(
    input: Operand,
    boundaries: Tensor,
    *,
    out_int32: builtins.bool = False,
    right: builtins.bool = False,
) -> Tensor:
    """The bucket of each value. One on a boundary goes in the lower, or with `right` the upper.

    >>> flow.bucketize(flow.tensor([0.5, 2.0, 9.0]), flow.tensor([1.0, 2.0]))
    tensor([0, 1, 2])"""

def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way of taking one element from every vector. One vector is its own product.

    >>> flow.cartesian_prod(flow.tensor([1, 2]), flow.tensor([7]))
    tensor([[1, 7],
            [2, 7]])"""

def cast(input: Tensor, dtype: DType) -> Tensor:
    """OneFlow's name for `input.to(dtype)`."""

def cat(tensors: Sequence[Tensor], dim: builtins.int = 0) -> Tensor:
    """Join tensors along an existing dimension.

    >>> flow.cat([flow.zeros(2), flow.ones(1)])
    tensor([0., 0., 1.])"""

def cdist(
    x1: Tensor,
    x2: Tensor,
    p: builtins.float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """The p-norm distance from each row of `x1` to each row of `x2`. Batches broadcast.

    By default, Euclidean distances among more than 25 rows come from a matrix product, which is
    fast but loses digits for points that are close. `compute_mode` can force or forbid that.

    >>> flow.cdist(flow.zeros(1, 2), flow.tensor([[3.0, 4.0], [0.0, 1.0]]))
    tensor([[5., 1.]])"""

def ceil(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element rounded up."""

def ceil_(input: Tensor) -> Tensor:
    """Like `ceil`, but writes the result into its first tensor."""

def celu(
    input: Tensor,
    alpha: builtins.float = 1.0,
    inplace: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""

def celu_(input: Tensor, alpha: builtins.float = 1.0, inplace: builtins.bool = False) -> Tensor:
    """Like `celu`, but writes the result into its first tensor."""

def chain_matmul(*matrices: Tensor) -> Tensor:
    """The older form of `linalg.multi_dot`, for one or more matrices."""

def channel_shuffle(input: Tensor, groups: builtins.int) -> Tensor:
    """Interleave the groups of channels in (batch, channels, *size).

    >>> F.channel_shuffle(flow.arange(6).view(1, 6, 1), 2).flatten()
    tensor([0, 3, 1, 4, 2, 5])"""

def cholesky(input: Tensor, upper: builtins.bool = False) -> Tensor:
    """The lower triangular `L` for which `L @ L.mH == input`, or with `upper` its adjoint.

    Only that triangle of the input is read. Raises `LinAlgError` unless it is positive definite.

    >>> flow.linalg.cholesky(flow.tensor([[4.0, 2.0], [2.0, 10.0]]))
    tensor([[2., 0.],
            [1., 3.]])"""

def cholesky_inverse(input: Tensor, upper: builtins.bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is the input."""

def cholesky_solve(input: Tensor, input2: Tensor, upper: builtins.bool = False) -> Tensor:
    """The `X` for which `A @ X == input`, where `input2` is the Cholesky factor of `A`."""

def chunk(input: Tensor, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` pieces of one size; the last may be smaller."""

def clamp(
    input: Tensor,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Limit each element to lie from `min` to `max`.

    >>> flow.tensor([-2, 0, 5]).clamp(-1, 1)
    tensor([-1,  0,  1])"""

def clamp_(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Like `clamp`, but writes the result into its first tensor."""

def clamp_max(input: Tensor, max: Operand, *, out: Tensor | None = None) -> Tensor:
    """Lower each element to at most `max`."""

def clamp_max_(input: Tensor, max: Operand) -> Tensor:
    """Like `clamp_max`, but writes the result into its first tensor."""

def clamp_min(input: Tensor, min: Operand, *, out: Tensor | None = None) -> Tensor:
    """Raise each element to at least `min`."""

def clamp_min_(input: Tensor, min: Operand) -> Tensor:
    """Like `clamp_min`, but writes the result into its first tensor."""

def clip(
    input: Tensor,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Limit each element to lie from `min` to `max`.

    >>> flow.tensor([-2, 0, 5]).clamp(-1, 1)
    tensor([-1,  0,  1])"""

def clip_(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Like `clip`, but writes the result into its first tensor."""

def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy with its own memory, through which gradients flow."""

def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along dimension 1. A vector counts as one column."""

def combinations(
    input: Tensor, r: builtins.int = 2, with_replacement: builtins.bool = False
) -> Tensor:
    """A row for each way of choosing `r` of a vector's elements, regardless of order.

    >>> flow.combinations(flow.tensor([1, 2, 3]))
    tensor([[1, 2],
            [1, 3],
            [2, 3]])"""

def complex(real: Tensor, imag: Tensor) -> Tensor:
    """Complex numbers from their parts.

    >>> flow.complex(flow.tensor([3.0]), flow.tensor([4.0])).abs()
    tensor([5.])"""

def concat(tensors: Sequence[Tensor], dim: builtins.int = 0) -> Tensor:
    """Join tensors along an existing dimension.

    >>> flow.cat([flow.zeros(2), flow.ones(1)])
    tensor([0., 0., 1.])"""

def concatenate(tensors: Sequence[Tensor], dim: builtins.int = 0) -> Tensor:
    """Join tensors along an existing dimension.

    >>> flow.cat([flow.zeros(2), flow.ones(1)])
    tensor([0., 0., 1.])"""

def conj(input: Tensor) -> Tensor:
    """The complex conjugate, as a new tensor. A real tensor is its own."""

def conj_physical(input: Tensor) -> Tensor:
    """The same as `conj`."""

def conj_physical_(input: Tensor) -> Tensor:
    """Like `conj_physical`, but writes the result into its first tensor."""

def constant_pad_nd(input: Tensor, pad: Sequence[builtins.int], value: Number = 0) -> Tensor:
    """`pad` in its constant mode."""

def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: builtins.int = 1,
) -> Tensor:
    """Slide filters over 1-d images, and sum the products in each window.

    The input is (batch, channels, *size) or (channels, *size), and the weight is
    (filters, channels / groups, *kernel). `padding` may be "same" or "valid".

    >>> F.conv1d(flow.ones(1, 3, 1), flow.ones(2, 3, 1)).flatten()
    tensor([3., 3.])"""

def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: builtins.int = 1,
) -> Tensor:
    """Slide filters over 2-d images, and sum the products in each window.

    The input is (batch, channels, *size) or (channels, *size), and the weight is
    (filters, channels / groups, *kernel). `padding` may be "same" or "valid".

    >>> F.conv2d(flow.ones(1, 3, 1, 1), flow.ones(2, 3, 1, 1)).flatten()
    tensor([3., 3.])"""

def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: builtins.int = 1,
) -> Tensor:
    """Slide filters over 3-d images, and sum the products in each window.

    The input is (batch, channels, *size) or (channels, *size), and the weight is
    (filters, channels / groups, *kernel). `padding` may be "same" or "valid".

    >>> F.conv3d(flow.ones(1, 3, 1, 1, 1), flow.ones(2, 3, 1, 1, 1)).flatten()
    tensor([3., 3.])"""

def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: builtins.int = 0) -> Tensor:
    """`conv1d` of (time, batch, channels) with a weight of (kernel, channels, filters)."""

def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: builtins.int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The transpose of `conv1d`: spread each position over a window.

    The weight is (channels, filters / groups, *kernel). `output_padding` adds to the output's end.

    >>> F.conv_transpose1d(flow.ones(1, 2), flow.ones(1, 1, 1), stride=3).shape
    rillflow.Size([1, 4])"""

def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: builtins.int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The transpose of `conv2d`: spread each position over a window.

    The weight is (channels, filters / groups, *kernel). `output_padding` adds to the output's end.

    >>> F.conv_transpose2d(flow.ones(1, 2, 2), flow.ones(1, 1, 1, 1), stride=3).shape
    rillflow.Size([1, 4, 4])"""

def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: builtins.int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The transpose of `conv3d`: spread each position over a window.

    The weight is (channels, filters / groups, *kernel). `output_padding` adds to the output's end.

    >>> F.conv_transpose3d(flow.ones(1, 2, 2, 2), flow.ones(1, 1, 1, 1, 1), stride=3).shape
    rillflow.Size([1, 4, 4, 4])"""

def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: builtins.bool,
    output_padding: Ints,
    groups: builtins.int,
) -> Tensor:
    """A plain or transposed convolution of a batch, in as many dimensions as the weight has."""

def copysign(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """The magnitudes of `input` with the signs of `other`."""

def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlation of each pair of rows."""

def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The cosine of each element."""

def cos_(input: Tensor) -> Tensor:
    """Like `cos`, but writes the result into its first tensor."""

def cosh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic cosine."""

def cosh_(input: Tensor) -> Tensor:
    """Like `cosh`, but writes the result into its first tensor."""

def cosine_similarity(
    x1: Tensor, x2: Tensor, dim: builtins.int = 1, eps: builtins.float = 1e-08
) -> Tensor:
    """The cosine of the angle between vectors along `dim`. Lengths count as at least `eps`."""

def count_nonzero(input: Tensor, dim: Ints | None = None) -> Tensor:
    """The number of non-zero elements over some dimensions, or all."""

def cov(
    input: Tensor,
    *,
    correction: builtins.int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """The covariance of each pair of rows. A column is one observation of them all.

    `fweights` says how often each observation was made, and `aweights` how much it matters.

    >>> flow.tensor([[0.0, 1.0, 2.0], [4.0, 2.0, 0.0]]).cov()
    tensor([[ 1., -2.],
            [-2.,  4.]])"""

def cross(input: Tensor, other: Tensor, dim: builtins.int | None = None) -> Tensor:
    """`linalg.cross`, by default along the input's first dimension of size 3."""

def cummax(input: Tensor, dim: builtins.int) -> ValuesAndIndices:
    """The largest element so far along a dimension, and where it was last seen.

    >>> flow.tensor([1, 3, 2]).cummax(0).values
    tensor([1, 3, 3])"""

def cummin(input: Tensor, dim: builtins.int) -> ValuesAndIndices:
    """The smallest element so far along a dimension, and where it was last seen."""

def cumprod(input: Tensor, dim: builtins.int, *, dtype: DType | None = None) -> Tensor:
    """The running product along a dimension.

    >>> flow.tensor([1, 2, 3]).cumprod(0)
    tensor([1, 2, 6])"""

def cumsum(input: Tensor, dim: builtins.int, *, dtype: DType | None = None) -> Tensor:
    """The running sum along a dimension.

    >>> flow.tensor([1, 2, 3]).cumsum(0)
    tensor([1, 3, 6])"""

def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, dim: builtins.int = -1, *, dx: builtins.float | None = None
) -> Tensor:
    """The `trapezoid` integral up to each sample after the first."""

def deg2rad(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Degrees as radians."""

def deg2rad_(input: Tensor) -> Tensor:
    """Like `deg2rad`, but writes the result into its first tensor."""

def det(input: Tensor) -> Tensor:
    """The older name of `linalg.det`."""

def detach(input: Tensor) -> Tensor:
    """The same elements, outside the autograd graph. Writes through either tensor reach both."""

def detach_(input: Tensor) -> Tensor:
    """Take the tensor out of the autograd graph."""

def diag(input: Tensor, diagonal: builtins.int = 0) -> Tensor:
    """A matrix with a vector on one diagonal, or a copy of a matrix's diagonal.

    >>> flow.tensor([1, 2]).diag()
    tensor([[1, 0],
            [0, 2]])"""

def diag_embed(
    input: Tensor, offset: builtins.int = 0, dim1: builtins.int = -2, dim2: builtins.int = -1
) -> Tensor:
    """Square matrices in `dim1` and `dim2`, with the input's last dimension on a diagonal."""

def diagflat(input: Tensor, offset: builtins.int = 0) -> Tensor:
    """A matrix with all of the input's elements on one diagonal."""

def diagonal(
    input: Tensor, offset: builtins.int = 0, dim1: builtins.int = 0, dim2: builtins.int = 1
) -> Tensor:
    """A view of a diagonal of two dimensions, as the last dimension.

    >>> flow.arange(4).view(2, 2).diagonal()
    tensor([0, 3])"""

def diagonal_copy(
    input: Tensor, offset: builtins.int = 0, dim1: builtins.int = 0, dim2: builtins.int = 1
) -> Tensor:
    """Like `diagonal`, but gives contiguous copies instead of views."""

def diagonal_scatter(
    input: Tensor,
    src: Tensor,
    offset: builtins.int = 0,
    dim1: builtins.int = 0,
    dim2: builtins.int = 1,
) -> Tensor:
    """A copy of `input` with `src` in the place of `input.diagonal(offset, dim1, dim2)`."""

def diff(
    input: Tensor,
    n: builtins.int = 1,
    dim: builtins.int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Each element less the one before it, `n` times over. The two extras are joined on first.

    >>> flow.tensor([1, 4, 9]).diff()
    tensor([3, 5])"""

def digamma(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The derivative of `lgamma`."""

def dist(input: Tensor, other: Tensor, p: builtins.float = 2) -> Tensor:
    """The p-norm of `input - other`, over all elements."""

def div(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """`input / other`, exact or rounded down (`"floor"`) or towards zero (`"trunc"`).

    Exact division of integers gives floats. Rounded division keeps the dtype, refuses an integer
    divisor of zero, and has a gradient of zero.

    >>> flow.div(flow.tensor([7, -7]), 2, rounding_mode="trunc")
    tensor([ 3, -3])"""

def divide(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """`input / other`, exact or rounded down (`"floor"`) or towards zero (`"trunc"`).

    Exact division of integers gives floats. Rounded division keeps the dtype, refuses an integer
    divisor of zero, and has a gradient of zero.

    >>> flow.div(flow.tensor([7, -7]), 2, rounding_mode="trunc")
    tensor([ 3, -3])"""

def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""

def dropout(input: Tensor, p: builtins.float, train: builtins.bool) -> Tensor:
    """`nn.functional.dropout`."""

def dropout_(input: Tensor, p: builtins.float, train: builtins.bool) -> Tensor:
    """`nn.functional.dropout`, in place."""

def dsmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`mm`, under an older name for sparse matrices."""

def dsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 2. A number of pieces must divide the size."""

def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along dimension 2. A matrix counts as one plane."""

def einsum(*args: Any) -> Tensor:
    """A sum of products, in Einstein's notation: `einsum(equation, *operands)`.

    Letters name dimensions, and those that the output leaves out are summed over. `...` stands for
    any further dimensions, and sizes of 1 broadcast. Without `->`, the output has the letters that
    occur once. In `einsum(a, [0, 1], b, [1, 2], [0, 2])`, numbers take the letters' place.

    >>> flow.einsum("ij,j->i", flow.ones(2, 3), flow.arange(3.0))
    tensor([3., 3.])
    >>> flow.einsum("ii", flow.eye(3))
    tensor(3.)"""

def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: builtins.int = -1,
    scale_grad_by_freq: builtins.bool = False,
    sparse: builtins.bool = False,
) -> Tensor:
    """`nn.functional.embedding`, with the table first. A negative `padding_idx` names no row."""

def empty(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of uninitialised memory, of the given size."""

def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """A tensor of uninitialised memory, with another's shape, dtype, device and order."""

def empty_permuted(size: Ints, physical_layout: Ints, **options: Unpack[Options]) -> Tensor:
    """A dense tensor of uninitialised memory. `physical_layout` lists dimensions, outermost first.

    >>> flow.empty_permuted((2, 3, 4), (0, 2, 1)).stride()
    (12, 1, 3)"""

def empty_strided(size: Ints, stride: Ints, **options: Unpack[Options]) -> Tensor:
    """A tensor of uninitialised memory, with the given strides."""

def eq(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """Whether each pair of elements is equal."""

def equal(input: Tensor, other: Tensor) -> builtins.bool:
    """Whether two tensors have the same shape and elements."""

def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The error function."""

def erf_(input: Tensor) -> Tensor:
    """Like `erf`, but writes the result into its first tensor."""

def erfc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 - erf(x)`, accurate for large x."""

def erfc_(input: Tensor) -> Tensor:
    """Like `erfc`, but writes the result into its first tensor."""

def erfinv(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of the error function."""

def exp(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """e to the power of each element."""

def exp2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """2 to the power of each element."""

def exp2_(input: Tensor) -> Tensor:
    """Like `exp2`, but writes the result into its first tensor."""

def exp_(input: Tensor) -> Tensor:
    """Like `exp`, but writes the result into its first tensor."""

def expand(input: Tensor, *sizes: Ints, size: Ints | None = None) -> Tensor:
    """A view that repeats dimensions of size 1, and adds new ones in front. -1 keeps a size.

    >>> flow.tensor([1, 2]).expand(2, -1)
    tensor([[1, 2],
            [1, 2]])"""

def expand_copy(input: Tensor, *sizes: Ints, size: Ints | None = None) -> Tensor:
    """Like `expand`, but gives contiguous copies instead of views."""

def expm1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""

def expm1_(input: Tensor) -> Tensor:
    """Like `expm1`, but writes the result into its first tensor."""

def eye(n: builtins.int, m: builtins.int | None = None, **options: Unpack[Options]) -> Tensor:
    """A matrix of `n` rows with ones on its diagonal and zeros elsewhere."""

def fake_quantize_per_channel_affine(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: builtins.int,
    quant_min: builtins.int,
    quant_max: builtins.int,
) -> Tensor:
    """`fake_quantize_per_tensor_affine` with a scale and a zero point for each slice of `axis`."""

def fake_quantize_per_tensor_affine(
    input: Tensor,
    scale: Operand,
    zero_point: Operand,
    quant_min: builtins.int,
    quant_max: builtins.int,
) -> Tensor:
    """Round to `(level - zero_point) * scale`, for levels from `quant_min` to `quant_max`.

    The gradient passes unchanged wherever the input was not clamped.

    >>> flow.fake_quantize_per_tensor_affine(flow.tensor([-1.0, 0.3, 9.0]), 0.25, 0, 0, 15)
    tensor([0.0000, 0.2500, 3.7500])"""

def feature_alpha_dropout(input: Tensor, p: builtins.float, train: builtins.bool) -> Tensor:
    """`nn.functional.feature_alpha_dropout`."""

def feature_alpha_dropout_(input: Tensor, p: builtins.float, train: builtins.bool) -> Tensor:
    """`nn.functional.feature_alpha_dropout`, in place."""

def feature_dropout(input: Tensor, p: builtins.float, train: builtins.bool) -> Tensor:
    """`nn.functional.dropout2d`."""

def feature_dropout_(input: Tensor, p: builtins.float, train: builtins.bool) -> Tensor:
    """`nn.functional.dropout2d`, in place."""

def fill(input: Tensor, value: Operand) -> Tensor:
    """A tensor like `input`, with every element set to one value."""

def fill_(input: Tensor, value: Operand) -> Tensor:
    """Set every element to one value."""

def fix(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element rounded towards zero."""

def fix_(input: Tensor) -> Tensor:
    """Like `fix`, but writes the result into its first tensor."""

def flatten(input: Tensor, start_dim: builtins.int = 0, end_dim: builtins.int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim` into one.

    >>> flow.zeros(2, 3, 4).flatten(1).shape
    rillflow.Size([2, 12])"""

def flip(input: Tensor, *which: Ints, dims: Ints | None = None) -> Tensor:
    """A copy with the order reversed along some dimensions.

    >>> flow.arange(3).flip(0)
    tensor([2, 1, 0])"""

def fliplr(input: Tensor) -> Tensor:
    """A copy with the columns, dimension 1, reversed."""

def flipud(input: Tensor) -> Tensor:
    """A copy with the rows, dimension 0, reversed."""

def float_power(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    """`pow` in double precision, whatever the operands' dtypes."""

def floor(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element rounded down."""

def floor_(input: Tensor) -> Tensor:
    """Like `floor`, but writes the result into its first tensor."""

def floor_divide(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input / other`, rounded down."""

def fmax(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The greater of each pair of elements. NaN loses."""

def fmin(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The lesser of each pair of elements. NaN loses."""

def fmod(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """What is left after dividing and rounding towards zero. It has the sign of `input`."""

def frac(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """What `trunc` takes away."""

def frac_(input: Tensor) -> Tensor:
    """Like `frac`, but writes the result into its first tensor."""

def frexp(input: Tensor) -> MantissaAndExponent:
    """Each element as a mantissa, of magnitude from 0.5 up to 1, and a power of two.

    >>> mantissa, exponent = flow.tensor([6.0]).frexp()
    >>> mantissa, exponent
    (tensor([0.7500]), tensor([3], dtype=rillflow.int32))"""

def from_dlpack(
    ext_tensor: Any, *, device: DeviceLike | None = None, copy: builtins.bool | None = None
) -> Tensor:
    """A tensor that shares the memory of any object, or capsule, that follows DLPack.

    On a GPU, the current stream waits for the work that the object's library has queued.

    >>> flow.from_dlpack(np.arange(2))
    tensor([0, 1])"""

def from_file(
    filename: str | os.PathLike[str],
    shared: builtins.bool | None = None,
    size: builtins.int = 0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
    requires_grad: builtins.bool = False,
    pin_memory: builtins.bool | None = False,
) -> Tensor:
    """A vector of `size` elements mapped from a file, which sees its writes if it is `shared`."""

def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor that shares an array's memory.

    If the array is read-only, the tensor's first write moves it to a copy, with a warning.

    >>> array = np.zeros(2)
    >>> shared = flow.from_numpy(array)
    >>> array[0] = 5
    >>> shared
    tensor([5., 0.], dtype=rillflow.float64)"""

def frombuffer(
    buffer: Any,
    *,
    dtype: DType,
    count: builtins.int = -1,
    offset: builtins.int = 0,
    requires_grad: builtins.bool = False,
) -> Tensor:
    """A vector that shares the memory of a Python buffer, from `offset` bytes on.

    >>> flow.frombuffer(bytearray([1, 2, 3]), dtype=flow.uint8, offset=1)
    tensor([2, 3], dtype=rillflow.uint8)"""

def full(size: Ints, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor with one value everywhere.

    >>> flow.full((2,), 7)
    tensor([7, 7])"""

def full_like(input: Tensor, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor of one value, with another's shape, dtype, device and order."""

def gather(
    input: Tensor, dim: builtins.int, index: Tensor, *, sparse_grad: builtins.bool = False
) -> Tensor:
    """Pick elements along a dimension: in a matrix, `out[i, j] = input[i, index[i, j]]` for dim 1.

    >>> flow.tensor([[1, 2], [3, 4]]).gather(1, flow.tensor([[1], [0]]))
    tensor([[2],
            [3]])"""

def gather_nd(input: Tensor, index: Tensor) -> Tensor:
    """The element or slice at each row of coordinates in `index`.

    >>> flow.gather_nd(flow.tensor([[1, 2], [3, 4]]), flow.tensor([[1, 0], [0, 1]]))
    tensor([3, 2])"""

def gcd(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The greatest common divisor, which is never negative."""

def gcd_(input: Tensor, other: Tensor) -> Tensor:
    """Like `gcd`, but writes the result into its first tensor."""

def ge(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input >= other`, for each element."""

def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function at `x`, exact or in its `"tanh"` form.

    >>> F.gelu(flow.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.1587,  0.0000,  0.8413])"""

def geqrf(input: Tensor) -> Reflectors:
    """The QR factorization with `Q` left as reflections, for `ormqr`. It has no gradient."""

def ger(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of products of two vectors' elements."""

def get_default_device() -> Device:
    """Where factories put a tensor when they are given no device."""

def get_default_dtype() -> DType:
    """The dtype that Python floats, and factories, take by default."""

def get_deterministic_debug_mode() -> builtins.int:
    """The level that `set_deterministic_debug_mode` set, as 0, 1 or 2."""

def get_device(input: Tensor) -> builtins.int:
    """The number of the tensor's GPU, or -1 if it is on none."""

def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` last allowed."""

def get_num_interop_threads() -> builtins.int:
    """The limit that `set_num_interop_threads` set."""

def get_num_threads() -> builtins.int:
    """How many threads a kernel runs on."""

def get_rng_state() -> Tensor:
    """The default generator's state."""

def gradient(
    input: Tensor,
    *,
    spacing: Operand | Sequence[Operand] | None = None,
    dim: Ints | None = None,
    edge_order: builtins.int = 1,
) -> tuple[Tensor, ...]:
    """Estimates of a sampled function's partial derivatives, by central differences.

    `spacing` is the distance between samples or, for each dimension, a distance or a vector of
    coordinates. The two ends use one-sided differences of `edge_order`, 1 or 2.

    >>> flow.gradient(flow.tensor([0.0, 1.0, 4.0, 9.0]), edge_order=2)
    (tensor([0., 2., 4., 6.]),)"""

def greater(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input > other`, for each element."""

def greater_equal(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input >= other`, for each element."""

def grid_sampler(
    input: Tensor,
    grid: Tensor,
    interpolation_mode: builtins.int,
    padding_mode: builtins.int,
    align_corners: builtins.bool,
) -> Tensor:
    """`nn.functional.grid_sample`, with the modes by number, in the order that it lists them."""

def grid_sampler_2d(
    input: Tensor,
    grid: Tensor,
    interpolation_mode: builtins.int,
    padding_mode: builtins.int,
    align_corners: builtins.bool,
) -> Tensor:
    """`grid_sampler`, for 2-d images only."""

def grid_sampler_3d(
    input: Tensor,
    grid: Tensor,
    interpolation_mode: builtins.int,
    padding_mode: builtins.int,
    align_corners: builtins.bool,
) -> Tensor:
    """`grid_sampler`, for 3-d images only."""

def group_norm(
    input: Tensor,
    num_groups: builtins.int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: builtins.float = 1e-05,
    cudnn_enabled: builtins.bool = True,
) -> Tensor:
    """Standardise each sample's groups of channels, then scale and shift each channel.

    Channels are dimension 1. `cudnn_enabled` is a speed hint that does nothing.

    >>> F.group_norm(flow.tensor([[0.0, 2.0, 10.0, 50.0]]), 2, eps=0)
    tensor([[-1.,  1., -1.,  1.]])"""

def gt(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input > other`, for each element."""

def hamming_window(
    window_length: builtins.int,
    periodic: builtins.bool = True,
    alpha: builtins.float = 0.54,
    beta: builtins.float = 0.46,
    **options: Unpack[Options],
) -> Tensor:
    """One period of `alpha - beta * cos`, laid out like `hann_window`.

    >>> flow.hamming_window(4)
    tensor([0.0800, 0.5400, 1.0000, 0.5400])"""

def hann_window(
    window_length: builtins.int, periodic: builtins.bool = True, **options: Unpack[Options]
) -> Tensor:
    """One period of a raised cosine. A `periodic` window suits `stft`; the other is symmetric.

    >>> flow.hann_window(4), flow.hann_window(3, periodic=False)
    (tensor([0.0000, 0.5000, 1.0000, 0.5000]), tensor([0., 1., 0.]))"""

def hardshrink(input: Tensor, lambd: builtins.float = 0.5) -> Tensor:
    """0 within `lambd` of zero, and `x` elsewhere."""

def hash_tensor(
    input: Tensor, dim: Ints = (), *, keepdim: builtins.bool = False, mode: builtins.int = 0
) -> Tensor:
    """The exclusive or of the elements' bits as int64 or float64, over some dimensions, or all.

    That is `mode` 0, the only one. It does not see the elements' order, and equal pairs cancel.

    >>> flow.tensor([1, 2, 4, 1]).hash_tensor().item()
    6"""

def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """A step: 0 below zero, 1 above it, and `values` at zero."""

def histc(
    input: Tensor, bins: builtins.int = 100, min: builtins.float = 0, max: builtins.float = 0
) -> Tensor:
    """The counts in equal bins from `min` to `max` or, if those are equal, across the data.

    >>> flow.tensor([1.0, 2.0, 1.0]).histc(4, min=0, max=3)
    tensor([0., 2., 1., 0.])"""

def histogram(
    input: Tensor,
    bins: builtins.int | Tensor = 100,
    *,
    range: Sequence[builtins.float] | None = None,
    weight: Tensor | None = None,
    density: builtins.bool = False,
) -> Histogram:
    """The counts, or sums of `weight`, in a number of equal bins or between given edges.

    With `density`, the result is scaled to integrate to one.

    >>> flow.tensor([1.0, 2.0, 1.0]).histogram(2).hist
    tensor([2., 1.])"""

def histogramdd(
    input: Tensor,
    bins: builtins.int | Sequence[builtins.int] | Sequence[Tensor],
    range: Sequence[builtins.float] | None = None,
    weight: Tensor | None = None,
    density: builtins.bool = False,
) -> JointHistogram:
    """`histogram` of points, whose coordinates are the last dimension of `input`.

    `bins` gives each coordinate its number of bins or its edges, and `range` its two ends in turn.

    >>> flow.histogramdd(flow.tensor([[0.0, 0.0], [1.0, 1.0], [0.9, 0.8]]), 2).hist
    tensor([[1., 0.],
            [0., 2.]])"""

def hsmm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """A sparse matrix times a dense one, as a COO tensor of dense rows."""

def hsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 1, or along a vector. A number of pieces must divide the size."""

def hspmm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """A sparse matrix times a dense one, as a COO tensor of dense rows."""

def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors side by side: vectors end to end, and others along dimension 1."""

def hypot(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sqrt(input ** 2 + other ** 2)`, without overflow."""

def i0(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 0."""

def i0_(input: Tensor) -> Tensor:
    """Like `i0`, but writes the result into its first tensor."""

def igamma(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The chance that a gamma variable, whose shape is `input`, lies below `other`."""

def igammac(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 - igamma(input, other)`, accurate where it is small."""

def imag(input: Tensor) -> Tensor:
    """A view of a complex tensor's imaginary parts."""

def in_top_k(targets: Tensor, predictions: Tensor, k: builtins.int) -> Tensor:
    """Whether each row's target is among its `k` best classes, or ties with one of them.

    A row that is not finite gives false.

    >>> flow.in_top_k(flow.tensor([0, 0]), flow.tensor([[0.9, 0.1], [0.2, 0.8]]), 1)
    tensor([ True, False])"""

def index_add(
    input: Tensor,
    dim: builtins.int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `alpha` times each slice of `source` added at the position that `index` gives.

    >>> flow.zeros(3).index_add(0, flow.tensor([2, 2]), flow.ones(2))
    tensor([0., 0., 2.])"""

def index_copy(
    input: Tensor, dim: builtins.int, index: Tensor, source: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`input` with each slice of `source` written at the position that `index` gives."""

def index_fill(
    input: Tensor, dim: builtins.int, index: Tensor, value: Operand, *, out: Tensor | None = None
) -> Tensor:
    """`input` with `value` throughout the slices at the given positions.

    >>> flow.zeros(3).index_fill(0, flow.tensor([0, -1]), 5)
    tensor([5., 0., 5.])"""

def index_put(
    input: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `values` written at `input[indices]`, or added there.

    >>> flow.zeros(3).index_put((flow.tensor([0, 0]),), flow.ones(2), accumulate=True)
    tensor([2., 0., 0.])"""

def index_put_(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: builtins.bool = False
) -> Tensor:
    """Like `index_put`, but writes the result into its first tensor."""

def index_reduce(
    input: Tensor,
    dim: builtins.int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: builtins.bool = True,
) -> Tensor:
    """Like `scatter_reduce` for whole slices. For their sum, there is `index_add`."""

def index_select(input: Tensor, dim: builtins.int, index: Tensor) -> Tensor:
    """The slices at the given positions along a dimension.

    >>> flow.tensor([10, 20, 30]).index_select(0, flow.tensor([2, 0]))
    tensor([30, 10])"""

def initial_seed() -> builtins.int:
    """The default generator's seed."""

def inner(input: Tensor, other: Tensor) -> Tensor:
    """The sums of products over both tensors' last dimensions. A 0-d tensor just multiplies."""

def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: builtins.bool,
    momentum: builtins.float,
    eps: builtins.float,
    cudnn_enabled: builtins.bool,
) -> Tensor:
    """`functional.instance_norm` in another order. `cudnn_enabled` is a hint, and does nothing."""

def inverse(input: Tensor) -> Tensor:
    """The older name of `linalg.inv`."""

def is_complex(input: Tensor) -> builtins.bool:
    """Whether the elements are complex numbers."""

def is_conj(input: Tensor) -> builtins.bool:
    """False, since conjugates and negations are never left pending."""

def is_deterministic_algorithms_warn_only_enabled() -> builtins.bool:
    """The `warn_only` that `use_deterministic_algorithms` was last given."""

def is_floating_point(input: Tensor) -> builtins.bool:
    """Whether the elements are real floating-point numbers."""

def is_inference(input: Tensor) -> builtins.bool:
    """Whether the tensor is barred from autograd for having been made in `inference_mode`."""

def is_neg(input: Tensor) -> builtins.bool:
    """False, since conjugates and negations are never left pending."""

def is_nonzero(input: Tensor) -> builtins.bool:
    """Whether the only element is non-zero."""

def is_same_size(input: Tensor, other: Tensor) -> builtins.bool:
    """Whether two tensors have one shape."""

def is_signed(input: Tensor) -> builtins.bool:
    """Whether the elements can be negative."""

def is_storage(obj: builtins.object) -> builtins.bool:
    """Whether an object is a storage."""

def is_tensor(obj: builtins.object) -> builtins.bool:
    """Whether an object is a tensor."""

def is_warn_always_enabled() -> builtins.bool:
    """What `set_warn_always` was last given."""

def isclose(
    input: Tensor,
    other: Tensor,
    rtol: builtins.float = 1e-05,
    atol: builtins.float = 1e-08,
    equal_nan: builtins.bool = False,
) -> Tensor:
    """Whether `|input - other| <= atol + rtol * |other|`, for each element."""

def isfinite(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is neither infinite nor NaN."""

def isin(
    elements: Operand,
    test_elements: Operand,
    *,
    assume_unique: builtins.bool = False,
    invert: builtins.bool = False,
) -> Tensor:
    """Whether each element occurs among `test_elements`. `assume_unique` is only a hint.

    >>> flow.isin(flow.tensor([1, 2, 3]), flow.tensor([3, 1]))
    tensor([ True, False,  True])"""

def isinf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is infinite."""

def isnan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is NaN."""

def isneginf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is minus infinity."""

def isposinf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is infinity."""

def isreal(input: Tensor) -> Tensor:
    """Whether each element has no imaginary part."""

def istft(
    input: Tensor,
    n_fft: builtins.int,
    hop_length: builtins.int | None = None,
    win_length: builtins.int | None = None,
    window: Tensor | None = None,
    center: builtins.bool = True,
    normalized: builtins.bool = False,
    onesided: builtins.bool | None = None,
    length: builtins.int | None = None,
    return_complex: builtins.bool = False,
) -> Tensor:
    """The signal whose `stft`, with the same arguments, is nearest to the input.

    Some window must give weight to each sample. The signal is cut short or padded to `length`.

    >>> spectra = flow.stft(flow.arange(1.0, 7.0), 4, return_complex=True)
    >>> flow.istft(spectra, 4, length=6)
    tensor([1., 2., 3., 4., 5., 6.])"""

def kaiser_window(
    window_length: builtins.int,
    periodic: builtins.bool = True,
    beta: builtins.float = 12.0,
    **options: Unpack[Options],
) -> Tensor:
    """The Kaiser window, laid out like `hann_window`. A larger `beta` makes it narrower.

    >>> flow.kaiser_window(4, beta=2.0)
    tensor([0.4387, 0.8348, 1.0000, 0.8348])"""

def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block of `other` for each element of the input, scaled by it.

    >>> flow.kron(flow.tensor([1, 10]), flow.tensor([1, 2, 3]))
    tensor([ 1,  2,  3, 10, 20, 30])"""

def kthvalue(
    input: Tensor, k: builtins.int, dim: builtins.int = -1, keepdim: builtins.bool = False
) -> ValuesAndIndices:
    """The `k`th smallest element along a dimension, counted from 1, and its position.

    >>> flow.tensor([3, 9, 5]).kthvalue(2).values
    tensor(5)"""

def layer_norm(
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: builtins.float = 1e-05,
    cudnn_enable: builtins.bool = True,
) -> Tensor:
    """Standardise over the last dimensions, then scale and shift each element.

    `normalized_shape` is the shape of those dimensions, and of `weight` and `bias`.
    `cudnn_enable` is a speed hint that does nothing.

    >>> F.layer_norm(flow.tensor([[0.0, 2.0], [10.0, 50.0]]), [2], eps=0)
    tensor([[-1.,  1.],
            [-1.,  1.]])"""

def lcm(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The least common multiple."""

def lcm_(input: Tensor, other: Tensor) -> Tensor:
    """Like `lcm`, but writes the result into its first tensor."""

def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`. Whole exponents are exact, even if the power alone would overflow."""

def ldexp_(input: Tensor, other: Tensor) -> Tensor:
    """Like `ldexp`, but writes the result into its first tensor."""

def le(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input <= other`, for each element."""

def lerp(input: Tensor, end: Tensor, weight: Operand, *, out: Tensor | None = None) -> Tensor:
    """The point that lies the fraction `weight` of the way from `input` to `end`.

    >>> flow.lerp(flow.zeros(2), flow.tensor([4.0, 8.0]), 0.25)
    tensor([1., 2.])"""

def lerp_(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Like `lerp`, but writes the result into its first tensor."""

def less(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input < other`, for each element."""

def less_equal(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input <= other`, for each element."""

def lgamma(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of the gamma function's magnitude."""

def linspace(start: Number, end: Number, steps: builtins.int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced values, from `start` to `end` inclusive.

    >>> flow.linspace(0, 1, 3)
    tensor([0.0000, 0.5000, 1.0000])"""

def log(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The natural logarithm of each element."""

def log10(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm to base 10."""

def log10_(input: Tensor) -> Tensor:
    """Like `log10`, but writes the result into its first tensor."""

def log1p(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log(1 + x)`, accurate near zero."""

def log1p_(input: Tensor) -> Tensor:
    """Like `log1p`, but writes the result into its first tensor."""

def log2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm to base 2."""

def log2_(input: Tensor) -> Tensor:
    """Like `log2`, but writes the result into its first tensor."""

def log_(input: Tensor) -> Tensor:
    """Like `log`, but writes the result into its first tensor."""

def log_softmax(
    input: Tensor, dim: builtins.int | None = None, dtype: DType | None = None
) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""

def logaddexp(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""

def logaddexp2(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log2(2 ** input + 2 ** other)`, without overflow."""

def logcumsumexp(input: Tensor, dim: builtins.int) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow: each sum is kept relative to its largest term."""

def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant: NaN if that is negative."""

def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both elements are non-zero."""

def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""

def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either element is non-zero."""

def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one of the elements is non-zero."""

def logit(input: Tensor, eps: builtins.float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""

def logit_(input: Tensor, eps: builtins.float | None = None) -> Tensor:
    """Like `logit`, but writes the result into its first tensor."""

def logspace(
    start: Number,
    end: Number,
    steps: builtins.int,
    base: builtins.float = 10.0,
    **options: Unpack[Options],
) -> Tensor:
    """The powers of `base` whose exponents `linspace` gives.

    >>> flow.logspace(0, 3, 4, base=2)
    tensor([1., 2., 4., 8.])"""

def logsumexp(input: Tensor, dim: Ints, keepdim: builtins.bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow.

    >>> flow.tensor([1000.0, 1000.0]).logsumexp(0)
    tensor(1000.6932)"""

def lt(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input < other`, for each element."""

def lu(
    A: Tensor, pivot: builtins.bool = True, get_infos: builtins.bool = False
) -> tuple[Tensor, ...]:
    """The older form of `linalg.lu_factor_ex`."""

def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """The older form of `linalg.lu_solve`, with the right-hand side first."""

def lu_unpack(
    LU_data: Tensor,
    LU_pivots: Tensor,
    unpack_data: builtins.bool = True,
    unpack_pivots: builtins.bool = True,
) -> PLU:
    """The matrices of a packed factorization. Those that are not asked for are empty."""

def manual_seed(seed: builtins.int) -> Generator:
    """Seed the default generators of all devices, and return the CPU's."""

def masked_fill(
    input: Tensor, mask: Tensor, value: Operand, *, out: Tensor | None = None
) -> Tensor:
    """`input` with `value` wherever the mask is true.

    >>> flow.ones(3).masked_fill(flow.tensor([True, False, True]), 0)
    tensor([0., 1., 0.])"""

def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`input` with the elements of `source`, one after another, wherever the mask is true.

    >>> flow.zeros(3).masked_scatter(flow.tensor([True, False, True]), flow.tensor([1.0, 2.0]))
    tensor([1., 0., 2.])"""

def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where the mask is true."""

def matmul(
    input: Tensor,
    other: Tensor,
    transpose_a: builtins.bool = False,
    transpose_b: builtins.bool = False,
    alpha: Number = 1,
) -> Tensor:
    """The matrix product. A vector counts as a row or a column, and batch dimensions broadcast.

    As in OneFlow, either operand's matrices may be transposed first, and `alpha` scales the result.

    >>> flow.matmul(flow.ones(2, 3), flow.arange(3.0))
    tensor([3., 3.])"""

def matrix_exp(input: Tensor) -> Tensor:
    """The matrix exponential: the sum of `matrix_power(input, k) / k!`.

    >>> flow.linalg.matrix_exp(flow.tensor([[0.0, 3.0], [0.0, 0.0]]))
    tensor([[1., 3.],
            [0., 1.]])"""

def matrix_power(input: Tensor, n: builtins.int) -> Tensor:
    """The product of `n` copies of a matrix or, for a negative `n`, of its inverse.

    >>> flow.linalg.matrix_power(flow.tensor([[1, 1], [1, 0]]), 10)
    tensor([[89, 55],
            [55, 34]])"""

def max(
    input: Tensor,
    dim: builtins.int | Tensor | None = None,
    keepdim: builtins.bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """The largest element; along `dim`, with its position; or of each pair with `other`."""

def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """The largest value in each window of 1-d images.

    `return_indices` adds each one's flat position in its plane. With `ceil_mode`, a last window
    may hang over the end. OneFlow's `data_format` may be "channels_last".

    >>> F.max_pool1d(flow.arange(2.0).view(1, 2), 2).item()
    1.0"""

def max_pool1d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """`max_pool1d`, which returns the positions whatever `return_indices` is."""

def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """The largest value in each window of 2-d images.

    `return_indices` adds each one's flat position in its plane. With `ceil_mode`, a last window
    may hang over the end. OneFlow's `data_format` may be "channels_last".

    >>> F.max_pool2d(flow.arange(4.0).view(1, 2, 2), 2).item()
    3.0"""

def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """The largest value in each window of 3-d images.

    `return_indices` adds each one's flat position in its plane. With `ceil_mode`, a last window
    may hang over the end. OneFlow's `data_format` may be "channels_last".

    >>> F.max_pool3d(flow.arange(8.0).view(1, 2, 2, 2), 2).item()
    7.0"""

def maximum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The greater of each pair of elements. NaN wins."""

def mean(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The average over some dimensions, or all.

    >>> flow.tensor([1.0, 2.0]).mean()
    tensor(1.5000)"""

def median(input: Tensor, dim: builtins.int | None = None, keepdim: builtins.bool = False) -> Any:
    """The middle element, or the lower of two; along `dim`, with its position. NaN wins.

    >>> flow.tensor([4, 1, 3, 2]).median()
    tensor(2)"""

def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views of the vectors, each running along its own dimension of a common grid.

    With `indexing="xy"`, the first two vectors exchange their dimensions.

    >>> flow.meshgrid(flow.arange(2), flow.arange(3), indexing="ij")[1]
    tensor([[0, 1, 2],
            [0, 1, 2]])"""

def min(
    input: Tensor,
    dim: builtins.int | Tensor | None = None,
    keepdim: builtins.bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """The smallest element; along `dim`, with its position; or of each pair with `other`."""

def minimum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The lesser of each pair of elements. NaN wins."""

def mish(input: Tensor, inplace: builtins.bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""

def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""

def mode(input: Tensor, dim: builtins.int = -1, keepdim: builtins.bool = False) -> ValuesAndIndices:
    """The commonest element along a dimension, or the smallest of those, and its last position.

    >>> flow.tensor([2, 7, 7, 5]).mode()
    ValuesAndIndices(values=tensor(7), indices=tensor(2))"""

def moveaxis(input: Tensor, source: Ints, destination: Ints) -> Tensor:
    """A view with some dimensions moved to new positions, and the rest in their old order."""

def movedim(input: Tensor, source: Ints, destination: Ints) -> Tensor:
    """A view with some dimensions moved to new positions, and the rest in their old order."""

def msort(input: Tensor) -> Tensor:
    """The elements in order along the first dimension."""

def mul(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """The product of each pair of elements."""

def multinomial(
    input: Tensor,
    num_samples: builtins.int,
    replacement: builtins.bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """For each row of weights, positions drawn with probabilities in proportion to them.

    >>> flow.tensor([0.0, 3.0, 0.0]).multinomial(2, replacement=True)
    tensor([1, 1])"""

def multiply(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """The product of each pair of elements."""

def mv(input: Tensor, vec: Tensor) -> Tensor:
    """A matrix times a vector."""

def mvlgamma(input: Tensor, p: builtins.int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`."""

def nan_to_num(
    input: Tensor,
    nan: builtins.float | None = 0.0,
    posinf: builtins.float | None = None,
    neginf: builtins.float | None = None,
) -> Tensor:
    """Replace NaN and the infinities; those by default with the dtype's limits.

    >>> flow.tensor([1.0, float("nan"), float("inf")]).nan_to_num(posinf=9)
    tensor([1., 0., 9.])"""

def nan_to_num_(
    input: Tensor,
    nan: builtins.float | None = 0.0,
    posinf: builtins.float | None = None,
    neginf: builtins.float | None = None,
) -> Tensor:
    """Like `nan_to_num`, but writes the result into its first tensor."""

def nanmean(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The average of the elements that are not NaN."""

def nanmedian(
    input: Tensor, dim: builtins.int | None = None, keepdim: builtins.bool = False
) -> Any:
    """The `median` of the elements that are not NaN."""

def nanquantile(
    input: Tensor,
    q: Tensor | builtins.float,
    dim: builtins.int | None = None,
    keepdim: builtins.bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The `quantile` of the elements that are not NaN."""

def nansum(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The sum of the elements that are not NaN.

    >>> flow.tensor([1.0, float("nan"), 2.0]).nansum()
    tensor(3.)"""

def narrow(
    input: Tensor, dim: builtins.int, start: builtins.int | Tensor, length: builtins.int
) -> Tensor:
    """A view of `length` positions along a dimension, from `start`.

    >>> flow.arange(5).narrow(0, 1, 3)
    tensor([1, 2, 3])"""

def narrow_copy(
    input: Tensor, dim: builtins.int, start: builtins.int | Tensor, length: builtins.int
) -> Tensor:
    """Like `narrow`, but gives contiguous copies instead of views."""

def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: builtins.bool,
    momentum: builtins.float,
    eps: builtins.float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm`, with the batch's mean and inverse deviation, or empty ones if not training."""

def native_channel_shuffle(input: Tensor, groups: builtins.int) -> Tensor:
    """Interleave the groups of channels in (batch, channels, *size).

    >>> F.channel_shuffle(flow.arange(6).view(1, 6, 1), 2).flatten()
    tensor([0, 3, 1, 4, 2, 5])"""

def native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: builtins.int,
    C: builtins.int,
    HxW: builtins.int,
    group: builtins.int,
    eps: builtins.float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`group_norm` of `N` samples with `C` channels of `HxW` positions, in `group` groups.

    The mean and the inverse deviation follow, with the shape (N, group)."""

def native_layer_norm(
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: builtins.float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`layer_norm`, with each row's mean and inverse deviation, shaped to broadcast.

    >>> flow.native_layer_norm(flow.tensor([0.0, 4.0]), [2], None, None, 0.0)
    (tensor([-1.,  1.]), tensor([2.]), tensor([0.5000]))"""

def ne(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """Whether each pair of elements differs."""

def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element with its sign changed."""

def neg_(input: Tensor) -> Tensor:
    """Like `neg`, but writes the result into its first tensor."""

def negative(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element with its sign changed."""

def negative_(input: Tensor) -> Tensor:
    """Like `negative`, but writes the result into its first tensor."""

def new_ones(x: Tensor, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    """OneFlow's function for `x.new_ones`. By default the result has the shape of `x`."""

def nextafter(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The nearest number to `input`, in the direction of `other`, that the dtype can hold."""

def nms(boxes: Tensor, scores: Tensor, iou_threshold: builtins.float) -> Tensor:
    """Non-maximum suppression: the positions of the boxes that survive, best score first.

    A box is `(x1, y1, x2, y2)`. It goes if its intersection over union with a better box that
    stays exceeds `iou_threshold`.

    >>> boxes = flow.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [7, 7, 9, 9]])
    >>> flow.nms(boxes, flow.tensor([0.5, 0.9, 0.1]), 0.5)
    tensor([1, 2])"""

def nonzero(input: Tensor, *, as_tuple: builtins.bool = False) -> Any:
    """The positions of the non-zero elements: one to a row, or a tensor for each dimension.

    >>> flow.tensor([0, 3, 0, 1]).nonzero()
    tensor([[1],
            [3]])"""

def nonzero_static(input: Tensor, *, size: builtins.int, fill_value: builtins.int = -1) -> Tensor:
    """The first `size` rows of `nonzero`, with rows of `fill_value` if there are too few.

    Its shape does not depend on the values, so a graph can hold it.

    >>> flow.tensor([0, 3, 0, 1]).nonzero_static(size=3).flatten()
    tensor([ 1,  3, -1])"""

def norm(
    input: Tensor,
    p: builtins.float | str | None = "fro",
    dim: Ints | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The p-norm of the elements over some dimensions, or all.

    `"fro"` is the 2-norm, and `"nuc"` the sum of a matrix's singular values.

    >>> flow.tensor([3.0, 4.0]).norm()
    tensor(5.)"""

def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Ints | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Values drawn from normal distributions. `size` is for when both parameters are numbers.

    >>> flow.normal(flow.tensor([5.0, 7.0]), 0.0)
    tensor([5., 7.])"""

def not_equal(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """Whether each pair of elements differs."""

def numel(input: Tensor) -> builtins.int:
    """The number of elements."""

def ones(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones, of the given size."""

def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones, with another's shape, dtype, device and order."""

def orgqr(input: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the product of the reflections `I - tau[i] * outer(v, v.conj())`.

    Each `v` is a column of the input, with 1 on the diagonal and 0 above it."""

def ormqr(
    input: Tensor,
    tau: Tensor,
    other: Tensor,
    left: builtins.bool = True,
    transpose: builtins.bool = False,
) -> Tensor:
    """`Q @ other` or, unless `left`, `other @ Q`, for the `Q` of `geqrf` or its adjoint."""

def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of products of two vectors' elements."""

def pairwise_distance(
    x1: Tensor,
    x2: Tensor,
    p: builtins.float = 2.0,
    eps: builtins.float = 1e-06,
    keepdim: builtins.bool = False,
) -> Tensor:
    """The p-norm of `x1 - x2 + eps` along the last dimension."""

def pca_lowrank(
    A: Tensor, q: builtins.int | None = None, center: builtins.bool = True, niter: builtins.int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """`svd_lowrank` of rows of data, less their mean. `V` holds the principal directions.

    `q` is by default 6, or as many as there are."""

def pdist(input: Tensor, p: builtins.float = 2) -> Tensor:
    """The p-norm distances between a matrix's rows: from row 0 to the later ones, then row 1..."""

def permute(input: Tensor, *order: Ints, dims: Ints | None = None) -> Tensor:
    """A view with the dimensions in another order.

    >>> flow.zeros(2, 3, 4).permute(2, 0, 1).shape
    rillflow.Size([4, 2, 3])"""

def permute_copy(input: Tensor, *order: Ints, dims: Ints | None = None) -> Tensor:
    """Like `permute`, but gives contiguous copies instead of views."""

def pinverse(input: Tensor, rcond: builtins.float = 1e-15) -> Tensor:
    """The older form of `linalg.pinv`."""

def pixel_shuffle(input: Tensor, upscale_factor: builtins.int) -> Tensor:
    """Trade channels for pixels: (..., C r², H, W) becomes (..., C, H r, W r).

    >>> F.pixel_shuffle(flow.arange(4).view(4, 1, 1), 2)
    tensor([[[0, 1],
             [2, 3]]])"""

def pixel_unshuffle(input: Tensor, downscale_factor: builtins.int) -> Tensor:
    """The inverse of `pixel_shuffle`: (..., C, H r, W r) becomes (..., C r², H, W)."""

def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Counts drawn from Poisson distributions, whose rates are the input's elements.

    >>> flow.poisson(flow.zeros(2))
    tensor([0., 0.])"""

def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """Complex numbers from their magnitudes and angles."""

def polygamma(n: builtins.int, input: Tensor) -> Tensor:
    """The `n`th derivative of `digamma`."""

def positive(input: Tensor) -> Tensor:
    """The tensor itself."""

def pow(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input` to the power `exponent`.

    >>> flow.pow(2, flow.arange(4))
    tensor([1, 2, 4, 8])"""

def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with learned slopes: one in all, or one for each channel in dimension 1."""

def prod(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The product over some dimensions, or all.

    >>> flow.tensor([2, 3, 4]).prod()
    tensor(24)"""

def put(
    input: Tensor,
    index: Tensor,
    source: Tensor,
    accumulate: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `source` written, or added, at the places that `take` would read."""

def qr(input: Tensor, some: builtins.bool = True) -> QR:
    """The older form of `linalg.qr`: reduced if `some`, else complete."""

def quantile(
    input: Tensor,
    q: Tensor | builtins.float,
    dim: builtins.int | None = None,
    keepdim: builtins.bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The value that a fraction `q` of the elements lie below, along a dimension or overall.

    A vector of fractions gives a leading dimension. Between two elements, `interpolation` is
    `"linear"`, `"lower"`, `"higher"`, `"nearest"` or `"midpoint"`.

    >>> flow.tensor([0.0, 10.0, 20.0]).quantile(0.25)
    tensor(5.)"""

def quick_gelu(input: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`, a rough `gelu`."""

def rad2deg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Radians as degrees."""

def rad2deg_(input: Tensor) -> Tensor:
    """Like `rad2deg`, but writes the result into its first tensor."""

def rand(
    *sizes: Ints,
    size: Ints | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of the given size, drawn uniformly from [0, 1)."""

def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """A tensor like another, drawn uniformly from [0, 1)."""

def randint(
    low: builtins.int = 0,
    high: builtins.int | Ints | None = None,
    size: Ints | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Integers drawn uniformly from `low` up to, but without, `high`. `low` may be left out.

    >>> flow.randint(10, (2, 3)).shape
    rillflow.Size([2, 3])"""

def randint_like(
    input: Tensor,
    low: builtins.int = 0,
    high: builtins.int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`randint`, with another tensor's shape and dtype."""

def randn(
    *sizes: Ints,
    size: Ints | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of the given size, drawn from the standard normal distribution."""

def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """A tensor like another, drawn from the standard normal distribution."""

def randperm(
    n: builtins.int, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """The integers below `n`, in a random order."""

def range(
    start: builtins.float, end: builtins.float, step: builtins.float = 1, **options: Unpack[Options]
) -> Tensor:
    """Like `arange`, but with `end` included, and floating-point by default."""

def ravel(input: Tensor) -> Tensor:
    """The elements in one contiguous dimension."""

def real(input: Tensor) -> Tensor:
    """A view of the real parts."""

def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """One over each element."""

def reciprocal_(input: Tensor) -> Tensor:
    """Like `reciprocal`, but writes the result into its first tensor."""

def relu(input: Tensor, inplace: builtins.bool = False, *, out: Tensor | None = None) -> Tensor:
    """`max(x, 0)`.

    >>> F.relu(flow.tensor([-1.0, 2.0]))
    tensor([0., 2.])"""

def relu_(input: Tensor, inplace: builtins.bool = False) -> Tensor:
    """Like `relu`, but writes the result into its first tensor."""

def remainder(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """What is left after dividing and rounding down. It has the sign of `other`."""

def renorm(input: Tensor, p: builtins.float, dim: builtins.int, maxnorm: builtins.float) -> Tensor:
    """Scale down each slice along `dim` whose p-norm exceeds `maxnorm`.

    >>> flow.tensor([[3.0, 4.0], [0.3, 0.4]]).renorm(2, 0, 1.0)
    tensor([[0.6000, 0.8000],
            [0.3000, 0.4000]])"""

def repeat(input: Tensor, *sizes: Ints, repeats: Ints | None = None) -> Tensor:
    """Copies of the whole tensor side by side, so many along each dimension.

    >>> flow.tensor([1, 2]).repeat(2)
    tensor([1, 2, 1, 2])"""

def repeat_interleave(
    input: Tensor,
    repeats: Tensor | builtins.int | None = None,
    dim: builtins.int | None = None,
    *,
    output_size: builtins.int | None = None,
) -> Tensor:
    """Repeat each slice along `dim`, or each element, a number of times or as a vector says.

    A vector alone repeats its own positions. `output_size` saves reading the sum of `repeats`.

    >>> flow.tensor([7, 8]).repeat_interleave(flow.tensor([1, 3]))
    tensor([7, 8, 8, 8])"""

def reshape(input: Tensor, *sizes: Ints, shape: Ints | None = None) -> Tensor:
    """The same elements in another shape: a view if possible, else a copy. One size may be -1.

    >>> flow.arange(6).reshape(3, 2).t().reshape(-1)
    tensor([0, 2, 4, 1, 3, 5])"""

def resize_as_(
    input: Tensor, the_template: Tensor, *, memory_format: MemoryFormat | None = None
) -> Tensor:
    """`resize_` to another tensor's shape."""

def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself, since conjugates and negations are never left pending."""

def resolve_neg(input: Tensor) -> Tensor:
    """The tensor itself, since conjugates and negations are never left pending."""

def result_type(tensor: Operand, other: Operand) -> DType:
    """The dtype that arithmetic on two operands gives.

    >>> flow.result_type(flow.ones(2, dtype=flow.float16), 0.5)
    rillflow.float16"""

def rms_norm(
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    eps: builtins.float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last dimensions, then scale each element.

    `eps` defaults to the machine epsilon of float32, or of float64 for double precision.

    >>> F.rms_norm(flow.tensor([1.0, 7.0]), [2])
    tensor([0.2000, 1.4000])"""

def roc_auc_score(label: Tensor, pred: Tensor) -> Tensor:
    """The area under the ROC curve, as a float32 vector of one element.

    It is the chance that a sample with a non-zero label outscores one without. A tie counts half.

    >>> flow.roc_auc_score(flow.tensor([0, 0, 1, 1]), flow.tensor([0.1, 0.4, 0.35, 0.8]))
    tensor([0.7500])"""

def roll(input: Tensor, shifts: Ints, dims: Ints | None = None) -> Tensor:
    """Shift elements along dimensions, wrapping around. With no `dims`, in row-major order.

    >>> flow.arange(5).roll(2)
    tensor([3, 4, 0, 1, 2])"""

def rot90(input: Tensor, k: builtins.int = 1, dims: Ints = ...) -> Tensor:
    """A copy turned by `k` right angles, from the first of `dims` towards the second.

    >>> flow.tensor([[1, 2], [3, 4]]).rot90()
    tensor([[2, 4],
            [1, 3]])"""

def round(input: Tensor, *, decimals: builtins.int = 0) -> Tensor:
    """Each element rounded to `decimals` places. Halves go to the even neighbour.

    >>> flow.tensor([0.5, 1.5, 2.5]).round()
    tensor([0., 2., 2.])"""

def round_(input: Tensor, *, decimals: builtins.int = 0) -> Tensor:
    """Like `round`, but writes the result into its first tensor."""

def row_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along dimension 0. A vector counts as one row.

    >>> flow.vstack([flow.zeros(2), flow.ones(1, 2)])
    tensor([[0., 0.],
            [1., 1.]])"""

def rrelu(
    input: Tensor,
    lower: builtins.float = 0.125,
    upper: builtins.float = 0.3333333333333333,
    training: builtins.bool = False,
    inplace: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`leaky_relu` with a uniformly random slope for each element; out of training, the mean."""

def rrelu_(
    input: Tensor,
    lower: builtins.float = 0.125,
    upper: builtins.float = 0.3333333333333333,
    training: builtins.bool = False,
    inplace: builtins.bool = False,
) -> Tensor:
    """Like `rrelu`, but writes the result into its first tensor."""

def rsqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """One over the square root."""

def rsqrt_(input: Tensor) -> Tensor:
    """Like `rsqrt`, but writes the result into its first tensor."""

def rsub(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""

def saddmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * smm(mat1, mat2)`, for a sparse input."""

def scalar_tensor(s: Number, **options: Unpack[Options]) -> Tensor:
    """A 0-d tensor of a number, by default in the default floating-point dtype."""

def scatter(
    input: Tensor,
    dim: builtins.int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `src`, or one `value`, written at the places that `gather` would read.

    With `reduce`, they `"add"` to what is there, or `"multiply"` it.

    >>> flow.zeros(4).scatter(0, flow.tensor([1, 3]), 7.0)
    tensor([0., 7., 0., 7.])"""

def scatter_add(
    input: Tensor, dim: builtins.int, index: Tensor, src: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Like `scatter`, but adds, also where positions repeat."""

def scatter_nd(index: Tensor, update: Tensor, shape: Ints) -> Tensor:
    """Zeros of a shape, with `update` added at the places that `gather_nd` would read.

    >>> flow.scatter_nd(flow.tensor([[2], [0]]), flow.tensor([5, 6]), [4])
    tensor([6, 0, 5, 0])"""

def scatter_reduce(
    input: Tensor,
    dim: builtins.int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: builtins.bool = True,
) -> Tensor:
    """The `"sum"`, `"prod"`, `"mean"`, `"amax"` or `"amin"` of what `scatter` sends to each place.

    The element that was there takes part if `include_self`, and stays if nothing is sent.

    >>> flow.zeros(3).scatter_reduce(0, flow.tensor([0, 0]), flow.tensor([4.0, 7.0]), "amax")
    tensor([7., 0., 0.])"""

def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: builtins.bool = False,
    right: builtins.bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where to insert each value to keep the last dimension sorted: before its equals, or `right`.

    `sorter` holds the positions that would sort the sequence, if it is not in order itself.

    >>> flow.searchsorted(flow.tensor([1, 3, 5]), flow.tensor([3, 6]))
    tensor([1, 3])"""

def seed() -> builtins.int:
    """Seed the default generators unpredictably, and return the seed."""

def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: None = None,
    offsets: Tensor | None = None,
    axis: builtins.int = 0,
    unsafe: builtins.bool = False,
    initial: builtins.float | None = None,
) -> Tensor:
    """The `"sum"`, `"prod"`, `"mean"`, `"max"` or `"min"` of consecutive runs along `axis`.

    Runs have `lengths`, which must cover the axis unless `unsafe`, or lie between `offsets`. Each
    reduction starts from `initial`, which a mean does not count.

    >>> flow.segment_reduce(flow.arange(4.0), "sum", lengths=flow.tensor([3, 0, 1]))
    tensor([3., 0., 3.])"""

def select(input: Tensor, dim: builtins.int, index: builtins.int) -> Tensor:
    """A view of one position along a dimension, without that dimension."""

def select_copy(input: Tensor, dim: builtins.int, index: builtins.int) -> Tensor:
    """Like `select`, but gives contiguous copies instead of views."""

def select_scatter(input: Tensor, src: Tensor, dim: builtins.int, index: builtins.int) -> Tensor:
    """A copy of `input` with `src` in the place of `input.select(dim, index)`.

    >>> flow.zeros(2, 2).select_scatter(flow.ones(2), 1, 0)
    tensor([[1., 0.],
            [1., 0.]])"""

def selu(input: Tensor, inplace: builtins.bool = False, *, out: Tensor | None = None) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""

def selu_(input: Tensor, inplace: builtins.bool = False) -> Tensor:
    """Like `selu`, but writes the result into its first tensor."""

def set_default_device(device: DeviceLike | None) -> None:
    """Choose where factories put a tensor when they are given no device. None is the CPU."""

def set_default_dtype(d: DType) -> None:
    """Choose the floating-point dtype that Python floats, and factories, take by default."""

def set_default_tensor_type(t: Any) -> None:
    """`set_default_dtype`, by a type such as `DoubleTensor` or its name."""

def set_deterministic_debug_mode(debug_mode: builtins.int | str) -> None:
    """`use_deterministic_algorithms`, by "default", "warn" or "error", or by 0, 1 or 2."""

def set_float32_matmul_precision(precision: str) -> None:
    """With less than "highest", float32 products on a GPU use TF32. The CPU's never change."""

def set_flush_denormal(mode: builtins.bool) -> builtins.bool:
    """Ask that subnormal numbers count as zero. Returns False, which says that they will not."""

def set_num_interop_threads(count: builtins.int) -> None:
    """Limit how many operators run at once. Only a hint: they run one after another."""

def set_num_threads(count: builtins.int) -> None:
    """Choose how many threads a kernel runs on. Results do not depend on it."""

def set_printoptions(
    precision: builtins.int | None = None,
    threshold: builtins.float | None = None,
    edgeitems: builtins.int | None = None,
    linewidth: builtins.int | None = None,
    profile: str | None = None,
    sci_mode: builtins.bool | None = None,
) -> None:
    """Choose the digits shown, the size above which only the edges are, and the line width.

    A `profile` ("default", "short" or "full") resets the options first."""

def set_rng_state(new_state: Tensor) -> None:
    """Restore the default generator's state."""

def set_warn_always(b: builtins.bool, /) -> None:
    """Ask that no warning be limited to once a process. None is: Python's filters decide."""

def sgn(input: Tensor) -> Tensor:
    """`sign`, extended to complex numbers as the point on the unit circle."""

def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""

def sigmoid_(input: Tensor) -> Tensor:
    """Like `sigmoid`, but writes the result into its first tensor."""

def sign(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """-1, 0 or 1, by each element's sign. NaN gives 0."""

def signbit(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether each element has its sign bit set, as -0.0 does."""

def silu(input: Tensor, inplace: builtins.bool = False, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`."""

def sin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The sine of each element."""

def sin_(input: Tensor) -> Tensor:
    """Like `sin`, but writes the result into its first tensor."""

def sinc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and 1 at zero."""

def sinc_(input: Tensor) -> Tensor:
    """Like `sinc`, but writes the result into its first tensor."""

def sinh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic sine."""

def sinh_(input: Tensor) -> Tensor:
    """Like `sinh`, but writes the result into its first tensor."""

def slice(input: Tensor, slice_tup_list: Sequence[Sequence[builtins.int | None]]) -> Tensor:
    """OneFlow's slicing, by a (start, stop, step) for each leading dimension.

    >>> flow.slice(flow.arange(5), [(1, None, 2)])
    tensor([1, 3])"""

def slice_copy(
    input: Tensor,
    dim: builtins.int = 0,
    start: builtins.int | None = None,
    end: builtins.int | None = None,
    step: builtins.int = 1,
) -> Tensor:
    """A contiguous copy of `start:end:step` along a dimension."""

def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: builtins.int = 0,
    start: builtins.int | None = None,
    end: builtins.int | None = None,
    step: builtins.int = 1,
) -> Tensor:
    """A copy of `input` with `src` in the place of `start:end:step` along a dimension."""

def slice_update(
    input: Tensor, update: Tensor, slice_tup_list: Sequence[Sequence[builtins.int | None]]
) -> Tensor:
    """OneFlow's assignment to `slice(input, slice_tup_list)`. Returns `input`, changed in place."""

def slogdet(input: Tensor) -> SignAndLogarithm:
    """The older name of `linalg.slogdet`."""

def smm(input: Tensor, mat2: Tensor) -> Tensor:
    """A sparse matrix times a dense one, as a COO matrix."""

def softmax(input: Tensor, dim: builtins.int | None = None, dtype: DType | None = None) -> Tensor:
    """Exponentials, scaled to sum to one along a dimension.

    >>> flow.zeros(4).softmax(0)
    tensor([0.2500, 0.2500, 0.2500, 0.2500])"""

def softplus(input: Tensor, beta: builtins.float = 1.0, threshold: builtins.float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` exceeds `threshold`."""

def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""

def sort(
    input: Tensor,
    dim: builtins.int = -1,
    descending: builtins.bool = False,
    *,
    stable: builtins.bool = False,
) -> ValuesAndIndices:
    """The elements in order along a dimension, and where they were. The sort is always stable.

    >>> flow.tensor([3, 1, 2]).sort().values
    tensor([1, 2, 3])"""

def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Ints | None = None,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
    pin_memory: builtins.bool = False,
    requires_grad: builtins.bool = False,
    check_invariants: builtins.bool | None = None,
) -> Tensor:
    """`sparse_csr_tensor` or `sparse_csc_tensor`, as `layout` says."""

def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Ints | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    pin_memory: builtins.bool = False,
    requires_grad: builtins.bool = False,
    check_invariants: builtins.bool | None = None,
    is_coalesced: builtins.bool | None = None,
) -> Tensor:
    """A sparse tensor with a column of coordinates for each value. Repeated places add up.

    Values may have further dimensions, which stay dense. Without `size`, the tensor just holds its
    entries; with only `size`, it has none. `is_coalesced` says that they are in order and do not
    repeat. All of this is checked, whatever `check_invariants` says. `pin_memory` is only a hint.

    >>> flow.sparse_coo_tensor([[0, 1, 1], [2, 0, 0]], [3.0, 4.0, 5.0]).to_dense()
    tensor([[0., 0., 3.],
            [9., 0., 0.]])"""

def sparse_csc_tensor(
    ccol_indices: Any, row_indices: Any, values: Any, size: Ints | None = None, **options: Any
) -> Tensor:
    """Like `sparse_csr_tensor`, by columns."""

def sparse_csr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Ints | None = None, **options: Any
) -> Tensor:
    """A sparse matrix, or a batch, from where each row's entries start and from their columns.

    The options are those of `sparse_coo_tensor`. Unless `check_invariants`, a row's columns may be
    in any order, and may repeat.

    >>> flow.sparse_csr_tensor([0, 1, 3], [1, 0, 1], [3.0, 4.0, 5.0]).to_dense()
    tensor([[0., 3.],
            [4., 5.]])"""

def split(
    tensor: Tensor,
    split_size_or_sections: Ints | None = None,
    dim: builtins.int = 0,
    *,
    split_size: Ints | None = None,
) -> tuple[Tensor, ...]:
    """Views of consecutive pieces: of one size (the last may be smaller), or of the sizes listed.

    >>> flow.arange(5).split(2)
    (tensor([0, 1]), tensor([2, 3]), tensor([4]))"""

def split_copy(
    tensor: Tensor,
    split_size_or_sections: Ints | None = None,
    dim: builtins.int = 0,
    *,
    split_size: Ints | None = None,
) -> tuple[Tensor, ...]:
    """Like `split`, but gives contiguous copies instead of views."""

def split_with_sizes(
    input: Tensor, split_sizes: Sequence[builtins.int], dim: builtins.int = 0
) -> tuple[Tensor, ...]:
    """Views of consecutive pieces of the sizes listed, which must cover the dimension."""

def split_with_sizes_copy(
    input: Tensor, split_sizes: Sequence[builtins.int], dim: builtins.int = 0
) -> tuple[Tensor, ...]:
    """Like `split_with_sizes`, but gives contiguous copies instead of views."""

def spmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`mm`, under an older name for sparse matrices."""

def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The square root of each element."""

def sqrt_(input: Tensor) -> Tensor:
    """Like `sqrt`, but writes the result into its first tensor."""

def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element times itself."""

def square_(input: Tensor) -> Tensor:
    """Like `square`, but writes the result into its first tensor."""

def square_relu(input: Tensor) -> Tensor:
    """`relu(x) ** 2`."""

def squeeze(input: Tensor, *dims: Ints, dim: Ints | None = None) -> Tensor:
    """A view without the dimensions of size 1: all of them, or those among `dim`."""

def squeeze_copy(input: Tensor, *dims: Ints, dim: Ints | None = None) -> Tensor:
    """Like `squeeze`, but gives contiguous copies instead of views."""

def sspaddmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * smm(mat1, mat2)`, for a sparse input."""

def stack(tensors: Sequence[Tensor], dim: builtins.int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension.

    >>> flow.stack([flow.zeros(2), flow.ones(2)], 1)
    tensor([[0., 1.],
            [0., 1.]])"""

def std(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: builtins.bool | None = None,
    keepdim: builtins.bool = False,
    *,
    correction: builtins.float | None = None,
) -> Any:
    """The standard deviation. The sum of squares is divided by the count less `correction`, 1 by default."""

def std_mean(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: builtins.bool | None = None,
    keepdim: builtins.bool = False,
    *,
    correction: builtins.float | None = None,
) -> Any:
    """The standard deviation and the mean. The sum of squares is divided by the count less `correction`, 1 by default."""

def stft(
    input: Tensor,
    n_fft: builtins.int,
    hop_length: builtins.int | None = None,
    win_length: builtins.int | None = None,
    window: Tensor | None = None,
    center: builtins.bool = True,
    pad_mode: str = "reflect",
    normalized: builtins.bool = False,
    onesided: builtins.bool | None = None,
    return_complex: builtins.bool | None = None,
    align_to_window: builtins.bool | None = None,
) -> Tensor:
    """The spectra of a signal's overlapping frames, as (frequency, frame), or a batch of those.

    Frames have `n_fft` samples and start `hop_length` apart, by default a quarter of that. The
    window, by default ones, weights the `win_length` samples in the middle of each. With `center`
    the signal is padded so that frame `t` is centred on sample `t * hop_length`; otherwise the
    frame starts there or, with `align_to_window`, its window does. A real signal's spectra are
    `onesided` by default. Unless `return_complex`, a last dimension holds their two parts.

    >>> flow.stft(flow.ones(64), 16, window=flow.hann_window(16), return_complex=True).shape
    rillflow.Size([9, 17])"""

def sub(
    input: Operand,
    other: Operand,
    _last: Tensor | None = None,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input - alpha * other`."""

def subtract(
    input: Operand,
    other: Operand,
    _last: Tensor | None = None,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input - alpha * other`."""

def sum(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The sum over some dimensions, or all. Integers add up in int64. Long sums keep precision.

    >>> flow.arange(6).view(2, 3).sum(1)
    tensor([ 3, 12])"""

def svd(input: Tensor, some: builtins.bool = True, compute_uv: builtins.bool = True) -> USV:
    """The older form of `linalg.svd`, with `V` for `Vh`. Vectors not asked for are zeros."""

def svd_lowrank(
    A: Tensor, q: builtins.int | None = 6, niter: builtins.int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`U`, `S` and `V` of rank `q`, for which `U @ diag(S) @ V.mH` is close to `A - M`.

    The result is random, and each of `niter` rounds brings it closer to the truncated SVD.

    >>> [factor.shape for factor in flow.svd_lowrank(flow.randn(50, 20), q=3)]
    [rillflow.Size([50, 3]), rillflow.Size([3]), rillflow.Size([20, 3])]"""

def swapaxes(input: Tensor, axis0: builtins.int, axis1: builtins.int) -> Tensor:
    """`transpose`, under NumPy's names."""

def swapdims(input: Tensor, dim0: Ints, dim1: builtins.int | None = None) -> Tensor:
    """A view with two dimensions exchanged. OneFlow's form, with one sequence, is `permute`."""

def t(input: Tensor) -> Tensor:
    """A matrix's transpose, as a view. Vectors and 0-d tensors stay as they are."""

def t_copy(input: Tensor) -> Tensor:
    """Like `t`, but gives contiguous copies instead of views."""

def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at the given positions of the flattened input, in the shape of `index`.

    >>> flow.tensor([[1, 2], [3, 4]]).take(flow.tensor([2, -1]))
    tensor([3, 4])"""

def take_along_dim(input: Tensor, indices: Tensor, dim: builtins.int | None = None) -> Tensor:
    """Like `gather`, but the other dimensions broadcast, and positions may count from the end.

    Without `dim`, it gathers from the flattened input."""

def tan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The tangent of each element."""

def tan_(input: Tensor) -> Tensor:
    """Like `tan`, but writes the result into its first tensor."""

def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent of each element."""

def tanh_(input: Tensor) -> Tensor:
    """Like `tanh`, but writes the result into its first tensor."""

def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A new tensor with a copy of `data`: a number, an array, a tensor or nested sequences.

    >>> flow.tensor([[1, 2], [3, 4.5]])
    tensor([[1.0000, 2.0000],
            [3.0000, 4.5000]])"""

def tensor_scatter_nd_update(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """`tensor` with `updates` written at the places that `gather_nd` would read."""

def tensor_split(
    input: Tensor,
    indices_or_sections: Ints | Tensor | None = None,
    dim: builtins.int = 0,
    *,
    sections: builtins.int | None = None,
    indices: Sequence[builtins.int] | None = None,
) -> tuple[Tensor, ...]:
    """Views of so many pieces, as equal as can be, or of the pieces between the positions listed.

    >>> flow.arange(5).tensor_split(3)
    (tensor([0, 1]), tensor([2, 3]), tensor([4]))
    >>> flow.arange(5).tensor_split([1])
    (tensor([0]), tensor([1, 2, 3, 4]))"""

def tensordot(a: Tensor, b: Tensor, dims: builtins.int | Sequence[Any] | Tensor = 2) -> Tensor:
    """A sum of products over `a`'s last `dims` dimensions and `b`'s first, or over two lists.

    >>> flow.tensordot(flow.ones(2, 3, 4), flow.ones(3, 5), dims=([1], [0])).shape
    rillflow.Size([2, 4, 5])"""

def threshold(
    input: Tensor,
    threshold: Number,
    value: Number,
    inplace: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` where it exceeds `threshold`, and `value` elsewhere."""

def threshold_(
    input: Tensor, threshold: Number, value: Number, inplace: builtins.bool = False
) -> Tensor:
    """Like `threshold`, but writes the result into its first tensor."""

def tile(input: Tensor, *counts: Ints, dims: Ints | None = None) -> Tensor:
    """Like `repeat`, but too few counts apply to the last dimensions."""

def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule of the tensor's memory. It can be used once, and orders no streams."""

def topk(
    input: Tensor,
    k: builtins.int,
    dim: builtins.int = -1,
    largest: builtins.bool = True,
    sorted: builtins.bool = True,
) -> ValuesAndIndices:
    """The `k` largest or smallest elements along a dimension, and their positions.

    They always come in order, whatever `sorted` says. Of equal elements, the earlier come first.

    >>> flow.tensor([3, 9, 5]).topk(2).indices
    tensor([1, 2])"""

def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""

def transpose(input: Tensor, dim0: Ints, dim1: builtins.int | None = None) -> Tensor:
    """A view with two dimensions exchanged. OneFlow's form, with one sequence, is `permute`."""

def transpose_copy(input: Tensor, dim0: Ints, dim1: builtins.int | None = None) -> Tensor:
    """Like `transpose`, but gives contiguous copies instead of views."""

def trapezoid(
    y: Tensor, x: Tensor | None = None, dim: builtins.int = -1, *, dx: builtins.float | None = None
) -> Tensor:
    """The integral of `y` along a dimension, sampled at the points `x`, or `dx` apart, or 1.

    >>> flow.trapezoid(flow.tensor([1.0, 3.0, 5.0]))
    tensor(6.)"""

def trapz(
    y: Tensor, x: Tensor | None = None, dim: builtins.int = -1, *, dx: builtins.float | None = None
) -> Tensor:
    """The integral of `y` along a dimension, sampled at the points `x`, or `dx` apart, or 1.

    >>> flow.trapezoid(flow.tensor([1.0, 3.0, 5.0]))
    tensor(6.)"""

def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: builtins.bool = True,
    transpose: builtins.bool = False,
    unitriangular: builtins.bool = False,
) -> TriangularSolution:
    """The older form of `linalg.solve_triangular`, with the right-hand side first."""

def tril(input: Tensor, diagonal: builtins.int = 0) -> Tensor:
    """Each matrix with zeros above a diagonal. Diagonal 0 is the main one, and 1 lies above it."""

def tril_indices(
    row: builtins.int, col: builtins.int, offset: builtins.int = 0, **options: Unpack[Options]
) -> Tensor:
    """The rows, and under them the columns, of the elements that `tril` keeps.

    >>> flow.tril_indices(2, 2)
    tensor([[0, 1, 1],
            [0, 0, 1]])"""

def triu(input: Tensor, diagonal: builtins.int = 0) -> Tensor:
    """Each matrix with zeros below a diagonal. Diagonal 0 is the main one, and 1 lies above it.

    >>> flow.ones(2, 3).triu(1)
    tensor([[0., 1., 1.],
            [0., 0., 1.]])"""

def triu_indices(
    row: builtins.int, col: builtins.int, offset: builtins.int = 0, **options: Unpack[Options]
) -> Tensor:
    """The rows, and under them the columns, of the elements that `triu` keeps."""

def true_divide(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input / other`, in floating point even for integers."""

def trunc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element rounded towards zero."""

def trunc_(input: Tensor) -> Tensor:
    """Like `trunc`, but writes the result into its first tensor."""

def typename(obj: builtins.object) -> str:
    """A tensor's `type()`, or the full name of any other object's class."""

def unbind(input: Tensor, dim: builtins.int = 0) -> tuple[Tensor, ...]:
    """A view of each position along a dimension."""

def unbind_copy(input: Tensor, dim: builtins.int = 0) -> tuple[Tensor, ...]:
    """Like `unbind`, but gives contiguous copies instead of views."""

def unflatten(input: Tensor, dim: builtins.int, sizes: Ints) -> Tensor:
    """A view that spreads one dimension over several. One size may be -1."""

def unfold_copy(
    input: Tensor, dimension: builtins.int, size: builtins.int, step: builtins.int
) -> Tensor:
    """Like `unfold`, but gives contiguous copies instead of views."""

def unique(
    input: Tensor,
    sorted: builtins.bool = True,
    return_inverse: builtins.bool = False,
    return_counts: builtins.bool = False,
    dim: builtins.int | None = None,
    *,
    dtype: DType = ...,
) -> Any:
    """The distinct elements, or slices along `dim`, always in order. No NaN equals another.

    On request, also where each of the input's went, and how often each occurs, both in `dtype`.

    >>> flow.tensor([3, 1, 3]).unique(return_inverse=True, return_counts=True)
    (tensor([1, 3]), tensor([1, 0, 1]), tensor([1, 2]))"""

def unique_consecutive(
    input: Tensor,
    return_inverse: builtins.bool = False,
    return_counts: builtins.bool = False,
    dim: builtins.int | None = None,
) -> Any:
    """Like `unique`, but only neighbours merge, and the order stays.

    >>> flow.tensor([3, 3, 1, 3]).unique_consecutive()
    tensor([3, 1, 3])"""

def unravel_index(indices: Tensor, shape: Ints) -> tuple[Tensor, ...]:
    """The coordinates of flat positions in a shape. Positions wrap around at its end.

    >>> flow.unravel_index(flow.tensor([1, 5]), (2, 3))
    (tensor([0, 1]), tensor([1, 2]))"""

def unsafe_chunk(input: Tensor, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` pieces of one size; the last may be smaller."""

def unsafe_split(
    tensor: Tensor,
    split_size_or_sections: Ints | None = None,
    dim: builtins.int = 0,
    *,
    split_size: Ints | None = None,
) -> tuple[Tensor, ...]:
    """Views of consecutive pieces: of one size (the last may be smaller), or of the sizes listed.

    >>> flow.arange(5).split(2)
    (tensor([0, 1]), tensor([2, 3]), tensor([4]))"""

def unsqueeze(input: Tensor, dim: builtins.int) -> Tensor:
    """A view with a new dimension of size 1."""

def unsqueeze_copy(input: Tensor, dim: builtins.int) -> Tensor:
    """Like `unsqueeze`, but gives contiguous copies instead of views."""

def use_deterministic_algorithms(mode: builtins.bool, *, warn_only: builtins.bool = False) -> None:
    """Ask that results repeat bit for bit. On the CPU they always do, for the same input.

    It also turns Winograd's method off, so that no bit of a convolution's output depends on a
    value outside its window. On a GPU, scatters and the gradients of gathers then sort their
    entries, which is slower than the atomic sums that they otherwise use."""

def vander(x: Tensor, N: builtins.int | None = None, increasing: builtins.bool = False) -> Tensor:
    """The Vandermonde matrix: a column for each of a vector's first `N` powers, highest first.

    >>> flow.vander(flow.tensor([2, 3]), 3)
    tensor([[4, 2, 1],
            [9, 3, 1]])"""

def var(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: builtins.bool | None = None,
    keepdim: builtins.bool = False,
    *,
    correction: builtins.float | None = None,
) -> Any:
    """The variance. The sum of squares is divided by the count less `correction`, 1 by default."""

def var_mean(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: builtins.bool | None = None,
    keepdim: builtins.bool = False,
    *,
    correction: builtins.float | None = None,
) -> Any:
    """The variance and the mean. The sum of squares is divided by the count less `correction`, 1 by default."""

def vdot(input: Tensor, other: Tensor) -> Tensor:
    """The inner product of two vectors, with the first conjugated."""

def view_as_complex(input: Tensor) -> Tensor:
    """A view of pairs of floats as complex numbers."""

def view_as_complex_copy(input: Tensor) -> Tensor:
    """Like `view_as_complex`, but gives contiguous copies instead of views."""

def view_as_real(input: Tensor) -> Tensor:
    """A view of a complex tensor with a last dimension for the real and imaginary parts."""

def view_as_real_copy(input: Tensor) -> Tensor:
    """Like `view_as_real`, but gives contiguous copies instead of views."""

def view_copy(
    input: Tensor, size: Ints | DType | None = None, *, dtype: DType | None = None
) -> Tensor:
    """Like `view`, but gives a contiguous copy, and so takes an input with any strides.

    >>> flow.view_copy(flow.eye(2).t(), [4])
    tensor([1., 0., 0., 1.])"""

def vsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 0. A number of pieces must divide the size."""

def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along dimension 0. A vector counts as one row.

    >>> flow.vstack([flow.zeros(2), flow.ones(1, 2)])
    tensor([[0., 0.],
            [1., 1.]])"""

def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where the condition holds, else `other`. Alone, the condition's true positions.

    >>> flow.where(flow.tensor([True, False]), 1.0, -1.0)
    tensor([ 1., -1.])"""

def xlogy(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input * log(other)`, taken to be 0 where `input` is 0.

    >>> flow.xlogy(flow.tensor([0.0, 2.0]), flow.tensor([0.0, 1.0]))
    tensor([0., 0.])"""

def xlogy_(input: Operand, other: Operand) -> Tensor:
    """Like `xlogy`, but writes the result into its first tensor."""

def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""

def zeros(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros, of the given size."""

def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros, with another's shape, dtype, device and order."""
