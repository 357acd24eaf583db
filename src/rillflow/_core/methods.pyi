# Written by `make stubs`.
# mypy: disable-error-code="override, misc"
import builtins
from collections.abc import Callable, Iterator, Sequence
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
    Shape,
    Tensor,
)
from rillflow._core.hooks import RemovableHandle
from rillflow._distributed.conversion import Placement, Sbp, SbpLike
from rillflow._ops.creation.factories import Options
from rillflow._ops.linalg.determinant import SignAndLogarithm
from rillflow._ops.linalg.qr import QR, Reflectors
from rillflow._ops.linalg.svd import USV
from rillflow._ops.linalg.triangular import TriangularSolution
from rillflow._ops.nn.dropout import Generator
from rillflow._ops.pointwise.floats import MantissaAndExponent
from rillflow._ops.reduce.extremes import MinAndMax
from rillflow._ops.reduce.histograms import Histogram
from rillflow._ops.reduce.reduction import ValuesAndIndices
from rillflow._tensor.storage import TypedStorage, UntypedStorage

class TensorMethods:
    def __abs__(self) -> Tensor:
        """The magnitude of each element."""
    def __add__(self, other: Operand) -> Tensor: ...
    def __and__(self, other: Operand) -> Tensor: ...
    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> np.ndarray: ...
    def __array_wrap__(self, array: np.ndarray, *context: Any) -> Tensor: ...
    def __bool__(self) -> builtins.bool: ...
    def __complex__(self) -> builtins.complex: ...
    def __contains__(self, element: Operand) -> builtins.bool: ...
    def __copy__(self) -> Tensor: ...
    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor: ...
    def __delitem__(self, index: Any) -> None: ...
    def __div__(self, other: Operand) -> Tensor: ...
    def __dlpack__(self, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]: ...
    def __eq__(self, other: builtins.object) -> Tensor: ...
    def __float__(self) -> builtins.float: ...
    def __floordiv__(self, other: Operand) -> Tensor: ...
    def __format__(self, format_spec: str) -> str: ...
    def __ge__(self, other: Operand) -> Tensor: ...
    def __getitem__(self, index: Any) -> Tensor: ...
    def __gt__(self, other: Operand) -> Tensor: ...
    def __iadd__(self, other: Operand) -> Tensor: ...
    def __iand__(self, other: Operand) -> Tensor: ...
    def __idiv__(self, other: Operand) -> Tensor: ...
    def __ifloordiv__(self, other: Operand) -> Tensor: ...
    def __ilshift__(self, other: Operand) -> Tensor: ...
    def __imod__(self, other: Operand) -> Tensor: ...
    def __imul__(self, other: Operand) -> Tensor: ...
    def __index__(self) -> builtins.int: ...
    def __int__(self) -> builtins.int: ...
    def __invert__(self) -> Tensor: ...
    def __ior__(self, other: Operand) -> Tensor: ...
    def __ipow__(self, other: Operand) -> Tensor: ...
    def __irshift__(self, other: Operand) -> Tensor: ...
    def __isub__(self, other: Operand) -> Tensor: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __itruediv__(self, other: Operand) -> Tensor: ...
    def __ixor__(self, other: Operand) -> Tensor: ...
    def __le__(self, other: Operand) -> Tensor: ...
    def __lshift__(self, other: Operand) -> Tensor: ...
    def __lt__(self, other: Operand) -> Tensor: ...
    def __matmul__(self, other: Operand) -> Tensor: ...
    def __mod__(self, other: Operand) -> Tensor: ...
    def __mul__(self, other: Operand) -> Tensor: ...
    def __ne__(self, other: builtins.object) -> Tensor: ...
    def __neg__(self) -> Tensor:
        """Each element with its sign changed."""
    def __or__(self, other: Operand) -> Tensor: ...
    def __pos__(self) -> Tensor:
        """The tensor itself."""
    def __pow__(self, other: Operand) -> Tensor: ...
    def __radd__(self, other: Operand) -> Tensor: ...
    def __rand__(self, other: Operand) -> Tensor: ...
    def __rdiv__(self, other: Operand) -> Tensor: ...
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Only the tensor's own elements are stored, in its order of dimensions.

        `multiprocessing` sends a shared tensor's memory instead."""
    def __repr__(self) -> str: ...
    def __reversed__(self) -> Tensor: ...
    def __rfloordiv__(self, other: Operand) -> Tensor: ...
    def __rlshift__(self, other: Operand) -> Tensor: ...
    def __rmatmul__(self, other: Operand) -> Tensor: ...
    def __rmod__(self, other: Operand) -> Tensor: ...
    def __rmul__(self, other: Operand) -> Tensor: ...
    def __ror__(self, other: Operand) -> Tensor: ...
    def __rpow__(self, other: Operand) -> Tensor: ...
    def __rrshift__(self, other: Operand) -> Tensor: ...
    def __rshift__(self, other: Operand) -> Tensor: ...
    def __rsub__(self, other: Operand) -> Tensor: ...
    def __rtruediv__(self, other: Operand) -> Tensor: ...
    def __rxor__(self, other: Operand) -> Tensor: ...
    def __setitem__(self, index: Any, value: Operand) -> None: ...
    def __sub__(self, other: Operand) -> Tensor: ...
    def __truediv__(self, other: Operand) -> Tensor: ...
    def __xor__(self, other: Operand) -> Tensor: ...
    def _coalesced_(self, coalesced: builtins.bool) -> Tensor:
        """Set what `is_coalesced` says. It says so only if that is true."""
    def _copy_strided(self, strides: Shape) -> Tensor:
        """A copy with the given strides, unless they overlap. For the autograd engine."""
    def _indices(self) -> Tensor:
        """Like `indices`, but entries may repeat."""
    def _nnz(self) -> builtins.int:
        """The number of entries or, in a compressed batch, that of each matrix."""
    def _replicate(self, device: Device) -> Tensor:
        """A local tensor that every rank has made from the same data, as a broadcast one."""
    def _replicated_view(self) -> Tensor:
        """A broadcast view, whose strides therefore describe its memory."""
    def _upcast(self) -> Tensor:
        """Half precision as float32, so that a composite rounds only once."""
    def _values(self) -> Tensor:
        """Like `values`, but detached, and entries may repeat."""
    def abs(self) -> Tensor:
        """The magnitude of each element."""
    def abs_(self) -> Tensor:
        """Like `abs`, but writes the result into its first tensor."""
    def absolute(self) -> Tensor:
        """The magnitude of each element."""
    def absolute_(self) -> Tensor:
        """Like `absolute`, but writes the result into its first tensor."""
    def acos(self) -> Tensor:
        """The inverse cosine."""
    def acos_(self) -> Tensor:
        """Like `acos`, but writes the result into its first tensor."""
    def acosh(self) -> Tensor:
        """The inverse hyperbolic cosine."""
    def acosh_(self) -> Tensor:
        """Like `acosh`, but writes the result into its first tensor."""
    def add(self, other: Operand, _last: Tensor | None = None, *, alpha: Number = 1) -> Tensor:
        """`input + alpha * other`.

        >>> flow.add(flow.tensor([1.0, 2.0]), 10, alpha=2)
        tensor([21., 22.])"""
    def add_(self, other: Operand, _last: Tensor | None = None, *, alpha: Number = 1) -> Tensor:
        """Like `add`, but writes the result into its first tensor."""
    def addbmm(
        self, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """`addmm` for the sum of a batch of products."""
    def addbmm_(
        self, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """Like `addbmm`, but writes the result into its first tensor."""
    def addcdiv(
        self, tensor1: Operand, tensor2: Tensor, _last: Tensor | None = None, *, value: Number = 1
    ) -> Tensor:
        """`input + value * tensor1 / tensor2`, in one pass."""
    def addcdiv_(
        self, tensor1: Operand, tensor2: Tensor, _last: Tensor | None = None, *, value: Number = 1
    ) -> Tensor:
        """Like `addcdiv`, but writes the result into its first tensor."""
    def addcmul(
        self, tensor1: Operand, tensor2: Tensor, _last: Tensor | None = None, *, value: Number = 1
    ) -> Tensor:
        """`input + value * tensor1 * tensor2`, in one pass."""
    def addcmul_(
        self, tensor1: Operand, tensor2: Tensor, _last: Tensor | None = None, *, value: Number = 1
    ) -> Tensor:
        """Like `addcmul`, but writes the result into its first tensor."""
    def addmm(self, mat1: Tensor, mat2: Tensor, alpha: Number = 1, beta: Number = 1) -> Tensor:
        """`beta * input + alpha * (mat1 @ mat2)`. With a `beta` of zero, the input is not read.

        By position, as in OneFlow, `alpha` comes before `beta`.

        >>> flow.addmm(flow.ones(1), flow.ones(1, 2), flow.ones(2, 2), alpha=10)
        tensor([[21., 21.]])"""
    def addmm_(self, mat1: Tensor, mat2: Tensor, alpha: Number = 1, beta: Number = 1) -> Tensor:
        """Like `addmm`, but writes the result into its first tensor."""
    def addmv(self, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
        """`addmm` for a matrix and a vector."""
    def addmv_(self, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
        """Like `addmv`, but writes the result into its first tensor."""
    def addr(self, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
        """`addmm` for the outer product of two vectors. Their dtypes may differ."""
    def addr_(self, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
        """Like `addr`, but writes the result into its first tensor."""
    def adjoint(self) -> Tensor:
        """The conjugate transpose of the last two dimensions: a view, if the input is real."""
    def all(self, dim: Ints | None = None, keepdim: builtins.bool = False) -> Tensor:
        """Whether every element is non-zero. The answer for uint8 is uint8."""
    def allclose(
        self,
        other: Tensor,
        rtol: builtins.float = 1e-05,
        atol: builtins.float = 1e-08,
        equal_nan: builtins.bool = False,
    ) -> builtins.bool:
        """Whether `isclose` holds for every element.

        >>> flow.allclose(flow.tensor([1.0]), flow.tensor([1.000001]))
        True"""
    def amax(self, dim: Ints | None = None, keepdim: builtins.bool = False) -> Tensor:
        """The largest element over some dimensions, or all. Ties share the gradient."""
    def amin(self, dim: Ints | None = None, keepdim: builtins.bool = False) -> Tensor:
        """The smallest element over some dimensions, or all. Ties share the gradient."""
    def aminmax(
        self, *, dim: builtins.int | None = None, keepdim: builtins.bool = False
    ) -> MinAndMax:
        """The smallest and the largest element, along a dimension or overall.

        >>> flow.tensor([3, 1, 2]).aminmax()
        MinAndMax(min=tensor(1), max=tensor(3))"""
    def angle(self) -> Tensor:
        """The angle of each element in the complex plane, from -pi to pi."""
    def any(self, dim: Ints | None = None, keepdim: builtins.bool = False) -> Tensor:
        """Whether some element is non-zero. The answer for uint8 is uint8."""
    def apply_(self, callable: Callable[[Any], Any]) -> Tensor:
        """Replace each element by a Python function's value for it. This is slow."""
    def arccos(self) -> Tensor:
        """The inverse cosine."""
    def arccos_(self) -> Tensor:
        """Like `arccos`, but writes the result into its first tensor."""
    def arccosh(self) -> Tensor:
        """The inverse hyperbolic cosine."""
    def arccosh_(self) -> Tensor:
        """Like `arccosh`, but writes the result into its first tensor."""
    def arcsin(self) -> Tensor:
        """The inverse sine."""
    def arcsin_(self) -> Tensor:
        """Like `arcsin`, but writes the result into its first tensor."""
    def arcsinh(self) -> Tensor:
        """The inverse hyperbolic sine."""
    def arcsinh_(self) -> Tensor:
        """Like `arcsinh`, but writes the result into its first tensor."""
    def arctan(self) -> Tensor:
        """The inverse tangent."""
    def arctan2(self, other: Tensor) -> Tensor:
        """The angle of the point whose y is `input` and whose x is `other`."""
    def arctan2_(self, other: Tensor) -> Tensor:
        """Like `arctan2`, but writes the result into its first tensor."""
    def arctan_(self) -> Tensor:
        """Like `arctan`, but writes the result into its first tensor."""
    def arctanh(self) -> Tensor:
        """The inverse hyperbolic tangent."""
    def arctanh_(self) -> Tensor:
        """Like `arctanh`, but writes the result into its first tensor."""
    def argmax(
        self,
        dim: builtins.int | None = None,
        keepdim: builtins.bool = False,
        *,
        dtype: DType | None = None,
    ) -> Tensor:
        """The position of the first largest element, along a dimension or overall."""
    def argmin(
        self,
        dim: builtins.int | None = None,
        keepdim: builtins.bool = False,
        *,
        dtype: DType | None = None,
    ) -> Tensor:
        """The position of the first smallest element, along a dimension or overall."""
    def argsort(
        self,
        dim: builtins.int = -1,
        descending: builtins.bool = False,
        *,
        stable: builtins.bool = False,
    ) -> Tensor:
        """The positions that would sort a dimension. The sort is always stable."""
    def argwhere(self, dtype: DType = ...) -> Tensor:
        """The position of each non-zero element, one to a row."""
    def as_strided(
        self, size: Ints, stride: Ints, storage_offset: builtins.int | None = None
    ) -> Tensor:
        """A view of the input's storage with any shape, strides and offset that stay inside it."""
    def as_strided_(
        self, size: Ints, stride: Ints, storage_offset: builtins.int | None = None
    ) -> Tensor:
        """Like `as_strided`, but changes this tensor's own shape and strides."""
    def as_strided_scatter(
        self, src: Tensor, size: Ints, stride: Ints, storage_offset: builtins.int | None = None
    ) -> Tensor:
        """A copy of `input` with `src` in the place of `input.as_strided(size, stride, ...)`.

        The parts of the window that lie outside `input` are dropped.

        >>> flow.zeros(4).as_strided_scatter(flow.ones(2), [2], [2], 1)
        tensor([0., 1., 0., 1.])"""
    def as_subclass(self, cls: builtins.type[Tensor]) -> Tensor:
        """A view of the whole tensor that is an instance of `cls`."""
    def asin(self) -> Tensor:
        """The inverse sine."""
    def asin_(self) -> Tensor:
        """Like `asin`, but writes the result into its first tensor."""
    def asinh(self) -> Tensor:
        """The inverse hyperbolic sine."""
    def asinh_(self) -> Tensor:
        """Like `asinh`, but writes the result into its first tensor."""
    def atan(self) -> Tensor:
        """The inverse tangent."""
    def atan2(self, other: Tensor) -> Tensor:
        """The angle of the point whose y is `input` and whose x is `other`."""
    def atan2_(self, other: Tensor) -> Tensor:
        """Like `atan2`, but writes the result into its first tensor."""
    def atan_(self) -> Tensor:
        """Like `atan`, but writes the result into its first tensor."""
    def atanh(self) -> Tensor:
        """The inverse hyperbolic tangent."""
    def atanh_(self) -> Tensor:
        """Like `atanh`, but writes the result into its first tensor."""
    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
        inputs: Any = None,
    ) -> None:
        """Add this tensor's gradient to the `grad` of every leaf that went into it.

        >>> x = flow.tensor([1.0, 2.0], requires_grad=True)
        >>> (x * x).sum().backward()
        >>> x.grad
        tensor([2., 4.])"""
    def baddbmm(
        self, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """`addmm` for batches of matrices."""
    def baddbmm_(
        self, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """Like `baddbmm`, but writes the result into its first tensor."""
    def bernoulli(
        self,
        p: builtins.float | None = None,
        *,
        generator: Generator | None = None,
        dtype: DType | None = None,
    ) -> Tensor:
        """Ones with probability `p`, or with the input's own elements as probabilities; else zeros.

        >>> flow.tensor([0.0, 1.0]).bernoulli()
        tensor([0., 1.])"""
    def bernoulli_(self, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
        """Fill with ones with probability `p`, and zeros otherwise."""
    def bfloat16(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as bfloat16."""
    def bincount(self, weights: Tensor | None = None, minlength: builtins.int = 0) -> Tensor:
        """How often each of 0, 1, 2 and so on occurs in a vector, or the sum of its `weights`.

        >>> flow.tensor([1, 1, 3]).bincount()
        tensor([0, 2, 0, 1])"""
    def bitwise_and(self, other: Operand) -> Tensor:
        """The bits that both elements have.

        >>> flow.tensor([0b1100, -1]) & 0b1010
        tensor([ 8, 10])"""
    def bitwise_and_(self, other: Operand) -> Tensor:
        """Like `bitwise_and`, but writes the result into its first tensor."""
    def bitwise_left_shift(self, other: Operand) -> Tensor:
        """`input << other`. A negative count, or one of the dtype's width or more, gives 0.

        >>> flow.tensor([1, 1, 1]) << flow.tensor([3, 64, -1])
        tensor([8, 0, 0])"""
    def bitwise_left_shift_(self, other: Operand) -> Tensor:
        """Like `bitwise_left_shift`, but writes the result into its first tensor."""
    def bitwise_not(self) -> Tensor:
        """Each element with its bits flipped.

        >>> ~flow.tensor([0, 5]), ~flow.tensor([True, False])
        (tensor([-1, -6]), tensor([False,  True]))"""
    def bitwise_not_(self) -> Tensor:
        """Like `bitwise_not`, but writes the result into its first tensor."""
    def bitwise_or(self, other: Operand) -> Tensor:
        """The bits that either element has."""
    def bitwise_or_(self, other: Operand) -> Tensor:
        """Like `bitwise_or`, but writes the result into its first tensor."""
    def bitwise_right_shift(self, other: Operand) -> Tensor:
        """`input >> other`, keeping the sign. A negative or oversized count leaves only the sign.

        >>> flow.tensor([-8, -8, 8]) >> flow.tensor([1, 64, 64])
        tensor([-4, -1,  0])"""
    def bitwise_right_shift_(self, other: Operand) -> Tensor:
        """Like `bitwise_right_shift`, but writes the result into its first tensor."""
    def bitwise_xor(self, other: Operand) -> Tensor:
        """The bits that exactly one element has."""
    def bitwise_xor_(self, other: Operand) -> Tensor:
        """Like `bitwise_xor`, but writes the result into its first tensor."""
    def bmm(
        self,
        mat2: Tensor,
        transpose_a: builtins.bool = False,
        transpose_b: builtins.bool = False,
        alpha: Number = 1,
    ) -> Tensor:
        """The products of two equally long batches of matrices. `matmul` explains the rest."""
    def bool(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as bool."""
    def broadcast_to(
        self, *sizes: Ints, size: Ints | None = None, shape: Ints | None = None
    ) -> Tensor:
        """`expand`, under NumPy's name."""
    def byte(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as uint8."""
    def cast(self, dtype: DType) -> Tensor:
        """OneFlow's name for `input.to(dtype)`."""
    def cauchy_(
        self,
        median: builtins.float = 0,
        sigma: builtins.float = 1,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """Fill with values drawn from a Cauchy distribution: half lie within `sigma` of `median`."""
    def ccol_indices(self) -> Tensor:
        """Like `crow_indices`, for the columns of a CSC tensor."""
    def cdouble(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as complex128."""
    def ceil(self) -> Tensor:
        """Each element rounded up."""
    def ceil_(self) -> Tensor:
        """Like `ceil`, but writes the result into its first tensor."""
    def cfloat(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as complex64."""
    def char(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as int8."""
    def cholesky(self, upper: builtins.bool = False) -> Tensor:
        """The lower triangular `L` for which `L @ L.mH == input`, or with `upper` its adjoint.

        Only that triangle of the input is read. Raises `LinAlgError` unless it is positive definite.

        >>> flow.linalg.cholesky(flow.tensor([[4.0, 2.0], [2.0, 10.0]]))
        tensor([[2., 0.],
                [1., 3.]])"""
    def cholesky_inverse(self, upper: builtins.bool = False) -> Tensor:
        """The inverse of the matrix whose Cholesky factor is the input."""
    def cholesky_solve(self, input2: Tensor, upper: builtins.bool = False) -> Tensor:
        """The `X` for which `A @ X == input`, where `input2` is the Cholesky factor of `A`."""
    def chunk(self, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Views of at most `chunks` pieces of one size; the last may be smaller."""
    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Limit each element to lie from `min` to `max`.

        >>> flow.tensor([-2, 0, 5]).clamp(-1, 1)
        tensor([-1,  0,  1])"""
    def clamp_(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Like `clamp`, but writes the result into its first tensor."""
    def clamp_max(self, max: Operand) -> Tensor:
        """Lower each element to at most `max`."""
    def clamp_max_(self, max: Operand) -> Tensor:
        """Like `clamp_max`, but writes the result into its first tensor."""
    def clamp_min(self, min: Operand) -> Tensor:
        """Raise each element to at least `min`."""
    def clamp_min_(self, min: Operand) -> Tensor:
        """Like `clamp_min`, but writes the result into its first tensor."""
    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Limit each element to lie from `min` to `max`.

        >>> flow.tensor([-2, 0, 5]).clamp(-1, 1)
        tensor([-1,  0,  1])"""
    def clip_(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Like `clip`, but writes the result into its first tensor."""
    def clone(self, *, memory_format: MemoryFormat | None = None) -> Tensor:
        """A copy with its own memory, through which gradients flow."""
    def coalesce(self) -> Tensor:
        """A COO tensor with its entries in order, and those in one place added up.

        >>> flow.sparse_coo_tensor([[2, 0, 2]], [1, 2, 3]).coalesce().values()
        tensor([2, 4])"""
    def col_indices(self) -> Tensor:
        """The column of each entry in a CSR tensor."""
    def conj(self) -> Tensor:
        """The complex conjugate, as a new tensor. A real tensor is its own."""
    def conj_physical(self) -> Tensor:
        """The same as `conj`."""
    def conj_physical_(self) -> Tensor:
        """Like `conj_physical`, but writes the result into its first tensor."""
    def const_data_ptr(self) -> builtins.int:
        """The address of the first element, or 0 if there is none."""
    def contiguous(self, memory_format: MemoryFormat = ...) -> Tensor:
        """The tensor itself if it lies without gaps in the order asked for, else such a copy."""
    def contiguous_(self) -> Tensor:
        """OneFlow's `contiguous` in place: the tensor takes new memory, and its views keep the old."""
    def copy_(self, src: Operand, non_blocking: builtins.bool = False) -> Tensor:
        """Overwrite the tensor with `src`, broadcast and converted. For `non_blocking`, see `to`.

        >>> flow.zeros(2, 2).copy_(flow.tensor([1, 2]))
        tensor([[1., 2.],
                [1., 2.]])"""
    def copysign(self, other: Operand) -> Tensor:
        """The magnitudes of `input` with the signs of `other`."""
    def copysign_(self, other: Operand) -> Tensor:
        """Like `copysign`, but writes the result into its first tensor."""
    def corrcoef(self) -> Tensor:
        """Pearson's correlation of each pair of rows."""
    def cos(self) -> Tensor:
        """The cosine of each element."""
    def cos_(self) -> Tensor:
        """Like `cos`, but writes the result into its first tensor."""
    def cosh(self) -> Tensor:
        """The hyperbolic cosine."""
    def cosh_(self) -> Tensor:
        """Like `cosh`, but writes the result into its first tensor."""
    def count_nonzero(self, dim: Ints | None = None) -> Tensor:
        """The number of non-zero elements over some dimensions, or all."""
    def cov(
        self,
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
    def cpu(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor in main memory."""
    def cross(self, other: Tensor, dim: builtins.int | None = None) -> Tensor:
        """`linalg.cross`, by default along the input's first dimension of size 3."""
    def crow_indices(self) -> Tensor:
        """Where each row's entries start in a CSR tensor, and then where the last ends."""
    def cuda(
        self,
        device: DeviceLike | None = None,
        non_blocking: builtins.bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Tensor:
        """The tensor on an NVIDIA GPU, by default the current one. For `non_blocking`, see `to`."""
    def cummax(self, dim: builtins.int) -> ValuesAndIndices:
        """The largest element so far along a dimension, and where it was last seen.

        >>> flow.tensor([1, 3, 2]).cummax(0).values
        tensor([1, 3, 3])"""
    def cummin(self, dim: builtins.int) -> ValuesAndIndices:
        """The smallest element so far along a dimension, and where it was last seen."""
    def cumprod(self, dim: builtins.int, *, dtype: DType | None = None) -> Tensor:
        """The running product along a dimension.

        >>> flow.tensor([1, 2, 3]).cumprod(0)
        tensor([1, 2, 6])"""
    def cumprod_(self, dim: builtins.int, *, dtype: DType | None = None) -> Tensor:
        """Like `cumprod`, but writes the result into its first tensor."""
    def cumsum(self, dim: builtins.int, *, dtype: DType | None = None) -> Tensor:
        """The running sum along a dimension.

        >>> flow.tensor([1, 2, 3]).cumsum(0)
        tensor([1, 3, 6])"""
    def cumsum_(self, dim: builtins.int, *, dtype: DType | None = None) -> Tensor:
        """Like `cumsum`, but writes the result into its first tensor."""
    def data_ptr(self) -> builtins.int:
        """The address of the first element, or 0 if there is none."""
    def deg2rad(self) -> Tensor:
        """Degrees as radians."""
    def deg2rad_(self) -> Tensor:
        """Like `deg2rad`, but writes the result into its first tensor."""
    def dense_dim(self) -> builtins.int:
        """How many dimensions each stored value has."""
    def det(self) -> Tensor:
        """The older name of `linalg.det`."""
    def detach(self) -> Tensor:
        """The same elements, outside the autograd graph. Writes through either tensor reach both."""
    def detach_(self) -> Tensor:
        """Take the tensor out of the autograd graph."""
    def diag(self, diagonal: builtins.int = 0) -> Tensor:
        """A matrix with a vector on one diagonal, or a copy of a matrix's diagonal.

        >>> flow.tensor([1, 2]).diag()
        tensor([[1, 0],
                [0, 2]])"""
    def diag_embed(
        self, offset: builtins.int = 0, dim1: builtins.int = -2, dim2: builtins.int = -1
    ) -> Tensor:
        """Square matrices in `dim1` and `dim2`, with the input's last dimension on a diagonal."""
    def diagflat(self, offset: builtins.int = 0) -> Tensor:
        """A matrix with all of the input's elements on one diagonal."""
    def diagonal(
        self, offset: builtins.int = 0, dim1: builtins.int = 0, dim2: builtins.int = 1
    ) -> Tensor:
        """A view of a diagonal of two dimensions, as the last dimension.

        >>> flow.arange(4).view(2, 2).diagonal()
        tensor([0, 3])"""
    def diagonal_scatter(
        self, src: Tensor, offset: builtins.int = 0, dim1: builtins.int = 0, dim2: builtins.int = 1
    ) -> Tensor:
        """A copy of `input` with `src` in the place of `input.diagonal(offset, dim1, dim2)`."""
    def diff(
        self,
        n: builtins.int = 1,
        dim: builtins.int = -1,
        prepend: Tensor | None = None,
        append: Tensor | None = None,
    ) -> Tensor:
        """Each element less the one before it, `n` times over. The two extras are joined on first.

        >>> flow.tensor([1, 4, 9]).diff()
        tensor([3, 5])"""
    def digamma(self) -> Tensor:
        """The derivative of `lgamma`."""
    def digamma_(self) -> Tensor:
        """Like `digamma`, but writes the result into its first tensor."""
    def dim_order(self) -> Shape:
        """The dimensions, from the outermost in memory to the innermost.

        >>> flow.zeros(2, 3, 4, 5).contiguous(memory_format=flow.channels_last).dim_order()
        (0, 2, 3, 1)"""
    def dist(self, other: Tensor, p: builtins.float = 2) -> Tensor:
        """The p-norm of `input - other`, over all elements."""
    def div(self, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """`input / other`, exact or rounded down (`"floor"`) or towards zero (`"trunc"`).

        Exact division of integers gives floats. Rounded division keeps the dtype, refuses an integer
        divisor of zero, and has a gradient of zero.

        >>> flow.div(flow.tensor([7, -7]), 2, rounding_mode="trunc")
        tensor([ 3, -3])"""
    def div_(self, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """Like `div`, but writes the result into its first tensor."""
    def divide(self, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """`input / other`, exact or rounded down (`"floor"`) or towards zero (`"trunc"`).

        Exact division of integers gives floats. Rounded division keeps the dtype, refuses an integer
        divisor of zero, and has a gradient of zero.

        >>> flow.div(flow.tensor([7, -7]), 2, rounding_mode="trunc")
        tensor([ 3, -3])"""
    def divide_(self, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """Like `divide`, but writes the result into its first tensor."""
    def dot(self, tensor: Tensor) -> Tensor:
        """The inner product of two vectors."""
    def double(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as float64."""
    def dsplit(self, indices_or_sections: Ints) -> tuple[Tensor, ...]:
        """`tensor_split` along dimension 2. A number of pieces must divide the size."""
    def eq(self, other: Operand) -> Tensor:
        """Whether each pair of elements is equal."""
    def eq_(self, other: Operand) -> Tensor:
        """Like `eq`, but writes the result into its first tensor."""
    def equal(self, other: Tensor) -> builtins.bool:
        """Whether two tensors have the same shape and elements."""
    def erf(self) -> Tensor:
        """The error function."""
    def erf_(self) -> Tensor:
        """Like `erf`, but writes the result into its first tensor."""
    def erfc(self) -> Tensor:
        """`1 - erf(x)`, accurate for large x."""
    def erfc_(self) -> Tensor:
        """Like `erfc`, but writes the result into its first tensor."""
    def erfinv(self) -> Tensor:
        """The inverse of the error function."""
    def erfinv_(self) -> Tensor:
        """Like `erfinv`, but writes the result into its first tensor."""
    def exp(self) -> Tensor:
        """e to the power of each element."""
    def exp2(self) -> Tensor:
        """2 to the power of each element."""
    def exp2_(self) -> Tensor:
        """Like `exp2`, but writes the result into its first tensor."""
    def exp_(self) -> Tensor:
        """Like `exp`, but writes the result into its first tensor."""
    def expand(self, *sizes: Ints, size: Ints | None = None) -> Tensor:
        """A view that repeats dimensions of size 1, and adds new ones in front. -1 keeps a size.

        >>> flow.tensor([1, 2]).expand(2, -1)
        tensor([[1, 2],
                [1, 2]])"""
    def expand_as(self, other: Tensor) -> Tensor:
        """`expand` to another tensor's shape."""
    def expm1(self) -> Tensor:
        """`exp(x) - 1`, accurate near zero."""
    def expm1_(self) -> Tensor:
        """Like `expm1`, but writes the result into its first tensor."""
    def exponential_(
        self, lambd: builtins.float = 1, *, generator: Generator | None = None
    ) -> Tensor:
        """Fill with values drawn from the exponential distribution of rate `lambd`."""
    def fill_(self, value: Operand) -> Tensor:
        """Set every element to one value."""
    def fill_diagonal_(self, fill_value: Number, wrap: builtins.bool = False) -> Tensor:
        """Set the elements whose indices are all equal.

        With `wrap`, a tall matrix's diagonal starts again after one row's gap.

        >>> flow.zeros(2, 3).fill_diagonal_(5)
        tensor([[5., 0., 0.],
                [0., 5., 0.]])"""
    def fix(self) -> Tensor:
        """Each element rounded towards zero."""
    def fix_(self) -> Tensor:
        """Like `fix`, but writes the result into its first tensor."""
    def flatten(self, start_dim: builtins.int = 0, end_dim: builtins.int = -1) -> Tensor:
        """Merge the dimensions from `start_dim` to `end_dim` into one.

        >>> flow.zeros(2, 3, 4).flatten(1).shape
        rillflow.Size([2, 12])"""
    def flip(self, *which: Ints, dims: Ints | None = None) -> Tensor:
        """A copy with the order reversed along some dimensions.

        >>> flow.arange(3).flip(0)
        tensor([2, 1, 0])"""
    def fliplr(self) -> Tensor:
        """A copy with the columns, dimension 1, reversed."""
    def flipud(self) -> Tensor:
        """A copy with the rows, dimension 0, reversed."""
    def float(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as float32."""
    def float_power(self, exponent: Operand) -> Tensor:
        """`pow` in double precision, whatever the operands' dtypes."""
    def float_power_(self, exponent: Operand) -> Tensor:
        """Like `float_power`, but writes the result into its first tensor."""
    def floor(self) -> Tensor:
        """Each element rounded down."""
    def floor_(self) -> Tensor:
        """Like `floor`, but writes the result into its first tensor."""
    def floor_divide(self, other: Operand) -> Tensor:
        """`input / other`, rounded down."""
    def floor_divide_(self, other: Operand) -> Tensor:
        """Like `floor_divide`, but writes the result into its first tensor."""
    def fmax(self, other: Tensor) -> Tensor:
        """The greater of each pair of elements. NaN loses."""
    def fmin(self, other: Tensor) -> Tensor:
        """The lesser of each pair of elements. NaN loses."""
    def fmod(self, other: Operand) -> Tensor:
        """What is left after dividing and rounding towards zero. It has the sign of `input`."""
    def fmod_(self, other: Operand) -> Tensor:
        """Like `fmod`, but writes the result into its first tensor."""
    def frac(self) -> Tensor:
        """What `trunc` takes away."""
    def frac_(self) -> Tensor:
        """Like `frac`, but writes the result into its first tensor."""
    def frexp(self) -> MantissaAndExponent:
        """Each element as a mantissa, of magnitude from 0.5 up to 1, and a power of two.

        >>> mantissa, exponent = flow.tensor([6.0]).frexp()
        >>> mantissa, exponent
        (tensor([0.7500]), tensor([3], dtype=rillflow.int32))"""
    def gather(
        self, dim: builtins.int, index: Tensor, *, sparse_grad: builtins.bool = False
    ) -> Tensor:
        """Pick elements along a dimension: in a matrix, `out[i, j] = input[i, index[i, j]]` for dim 1.

        >>> flow.tensor([[1, 2], [3, 4]]).gather(1, flow.tensor([[1], [0]]))
        tensor([[2],
                [3]])"""
    def gcd(self, other: Tensor) -> Tensor:
        """The greatest common divisor, which is never negative."""
    def gcd_(self, other: Tensor) -> Tensor:
        """Like `gcd`, but writes the result into its first tensor."""
    def ge(self, other: Operand) -> Tensor:
        """`input >= other`, for each element."""
    def ge_(self, other: Operand) -> Tensor:
        """Like `ge`, but writes the result into its first tensor."""
    def gelu(self, approximate: str = "none") -> Tensor:
        """`x` times the normal distribution function at `x`, exact or in its `"tanh"` form.

        >>> F.gelu(flow.tensor([-1.0, 0.0, 1.0]))
        tensor([-0.1587,  0.0000,  0.8413])"""
    def geometric_(self, p: builtins.float, *, generator: Generator | None = None) -> Tensor:
        """Fill with the numbers of trials up to the first success, whose probability is `p`."""
    def geqrf(self) -> Reflectors:
        """The QR factorization with `Q` left as reflections, for `ormqr`. It has no gradient."""
    def ger(self, vec2: Tensor) -> Tensor:
        """The matrix of products of two vectors' elements."""
    def get_device(self) -> builtins.int:
        """The number of the tensor's GPU, or -1 if it is on none."""
    def global_to_global(
        self,
        placement: Device | None = None,
        sbp: SbpLike | None = None,
        *,
        grad_sbp: SbpLike | None = None,
        check_meta: builtins.bool = False,
        copy: builtins.bool = False,
    ) -> Tensor:
        """`to_global`, for a tensor that is global already."""
    def greater(self, other: Operand) -> Tensor:
        """`input > other`, for each element."""
    def greater_(self, other: Operand) -> Tensor:
        """Like `greater`, but writes the result into its first tensor."""
    def greater_equal(self, other: Operand) -> Tensor:
        """`input >= other`, for each element."""
    def greater_equal_(self, other: Operand) -> Tensor:
        """Like `greater_equal`, but writes the result into its first tensor."""
    def gt(self, other: Operand) -> Tensor:
        """`input > other`, for each element."""
    def gt_(self, other: Operand) -> Tensor:
        """Like `gt`, but writes the result into its first tensor."""
    def half(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as float16."""
    def hardshrink(self, lambd: builtins.float = 0.5) -> Tensor:
        """0 within `lambd` of zero, and `x` elsewhere."""
    def hash_tensor(
        self, dim: Ints = (), *, keepdim: builtins.bool = False, mode: builtins.int = 0
    ) -> Tensor:
        """The exclusive or of the elements' bits as int64 or float64, over some dimensions, or all.

        That is `mode` 0, the only one. It does not see the elements' order, and equal pairs cancel.

        >>> flow.tensor([1, 2, 4, 1]).hash_tensor().item()
        6"""
    def heaviside(self, values: Tensor) -> Tensor:
        """A step: 0 below zero, 1 above it, and `values` at zero."""
    def heaviside_(self, values: Tensor) -> Tensor:
        """Like `heaviside`, but writes the result into its first tensor."""
    def histc(
        self, bins: builtins.int = 100, min: builtins.float = 0, max: builtins.float = 0
    ) -> Tensor:
        """The counts in equal bins from `min` to `max` or, if those are equal, across the data.

        >>> flow.tensor([1.0, 2.0, 1.0]).histc(4, min=0, max=3)
        tensor([0., 2., 1., 0.])"""
    def histogram(
        self,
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
    def hsplit(self, indices_or_sections: Ints) -> tuple[Tensor, ...]:
        """`tensor_split` along dimension 1, or along a vector. A number of pieces must divide the size."""
    def hypot(self, other: Tensor) -> Tensor:
        """`sqrt(input ** 2 + other ** 2)`, without overflow."""
    def hypot_(self, other: Tensor) -> Tensor:
        """Like `hypot`, but writes the result into its first tensor."""
    def i0(self) -> Tensor:
        """The modified Bessel function of the first kind, of order 0."""
    def i0_(self) -> Tensor:
        """Like `i0`, but writes the result into its first tensor."""
    def igamma(self, other: Tensor) -> Tensor:
        """The chance that a gamma variable, whose shape is `input`, lies below `other`."""
    def igamma_(self, other: Tensor) -> Tensor:
        """Like `igamma`, but writes the result into its first tensor."""
    def igammac(self, other: Tensor) -> Tensor:
        """`1 - igamma(input, other)`, accurate where it is small."""
    def igammac_(self, other: Tensor) -> Tensor:
        """Like `igammac`, but writes the result into its first tensor."""
    def in_top_k(self, predictions: Tensor, k: builtins.int) -> Tensor:
        """Whether each row's target is among its `k` best classes, or ties with one of them.

        A row that is not finite gives false.

        >>> flow.in_top_k(flow.tensor([0, 0]), flow.tensor([[0.9, 0.1], [0.2, 0.8]]), 1)
        tensor([ True, False])"""
    def index_add(
        self, dim: builtins.int, index: Tensor, source: Tensor, *, alpha: Number = 1
    ) -> Tensor:
        """`input` with `alpha` times each slice of `source` added at the position that `index` gives.

        >>> flow.zeros(3).index_add(0, flow.tensor([2, 2]), flow.ones(2))
        tensor([0., 0., 2.])"""
    def index_add_(
        self, dim: builtins.int, index: Tensor, source: Tensor, *, alpha: Number = 1
    ) -> Tensor:
        """Like `index_add`, but writes the result into its first tensor."""
    def index_copy(self, dim: builtins.int, index: Tensor, source: Tensor) -> Tensor:
        """`input` with each slice of `source` written at the position that `index` gives."""
    def index_copy_(self, dim: builtins.int, index: Tensor, source: Tensor) -> Tensor:
        """Like `index_copy`, but writes the result into its first tensor."""
    def index_fill(self, dim: builtins.int, index: Tensor, value: Operand) -> Tensor:
        """`input` with `value` throughout the slices at the given positions.

        >>> flow.zeros(3).index_fill(0, flow.tensor([0, -1]), 5)
        tensor([5., 0., 5.])"""
    def index_fill_(self, dim: builtins.int, index: Tensor, value: Operand) -> Tensor:
        """Like `index_fill`, but writes the result into its first tensor."""
    def index_put(
        self, indices: Sequence[Tensor], values: Tensor, accumulate: builtins.bool = False
    ) -> Tensor:
        """`input` with `values` written at `input[indices]`, or added there.

        >>> flow.zeros(3).index_put((flow.tensor([0, 0]),), flow.ones(2), accumulate=True)
        tensor([2., 0., 0.])"""
    def index_put_(
        self, indices: Sequence[Tensor], values: Tensor, accumulate: builtins.bool = False
    ) -> Tensor:
        """Like `index_put`, but writes the result into its first tensor."""
    def index_reduce(
        self,
        dim: builtins.int,
        index: Tensor,
        source: Tensor,
        reduce: str,
        *,
        include_self: builtins.bool = True,
    ) -> Tensor:
        """Like `scatter_reduce` for whole slices. For their sum, there is `index_add`."""
    def index_reduce_(
        self,
        dim: builtins.int,
        index: Tensor,
        source: Tensor,
        reduce: str,
        *,
        include_self: builtins.bool = True,
    ) -> Tensor:
        """Like `index_reduce`, but writes the result into its first tensor."""
    def index_select(self, dim: builtins.int, index: Tensor) -> Tensor:
        """The slices at the given positions along a dimension.

        >>> flow.tensor([10, 20, 30]).index_select(0, flow.tensor([2, 0]))
        tensor([30, 10])"""
    def indices(self) -> Tensor:
        """The coordinates of a coalesced COO tensor's entries, a column for each."""
    def inner(self, other: Tensor) -> Tensor:
        """The sums of products over both tensors' last dimensions. A 0-d tensor just multiplies."""
    def int(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as int32."""
    def inverse(self) -> Tensor:
        """The older name of `linalg.inv`."""
    def is_coalesced(self) -> builtins.bool:
        """Whether a COO tensor is known to have its entries in order, each in a place of its own."""
    def is_conj(self) -> builtins.bool:
        """False, since conjugates and negations are never left pending."""
    def is_inference(self) -> builtins.bool:
        """Whether the tensor is barred from autograd for having been made in `inference_mode`."""
    def is_neg(self) -> builtins.bool:
        """False, since conjugates and negations are never left pending."""
    def is_nonzero(self) -> builtins.bool:
        """Whether the only element is non-zero."""
    def is_offloaded(self) -> builtins.bool:
        """Whether the tensor was moved off its GPU by `offload`."""
    def is_pinned(self) -> builtins.bool:
        """Whether the tensor is in page-locked memory."""
    def is_same_size(self, other: Tensor) -> builtins.bool:
        """Whether two tensors have one shape."""
    def is_set_to(self, tensor: Tensor) -> builtins.bool:
        """Whether two tensors are the very same window on one storage."""
    def is_shared(self) -> builtins.bool:
        """Whether `share_memory_` has moved the tensor's storage, or it is a file's shared mapping."""
    def is_signed(self) -> builtins.bool:
        """Whether the elements can be negative."""
    def is_view(self) -> builtins.bool:
        """OneFlow's test of whether the tensor is a view of another."""
    def isclose(
        self,
        other: Tensor,
        rtol: builtins.float = 1e-05,
        atol: builtins.float = 1e-08,
        equal_nan: builtins.bool = False,
    ) -> Tensor:
        """Whether `|input - other| <= atol + rtol * |other|`, for each element."""
    def isfinite(self) -> Tensor:
        """Whether each element is neither infinite nor NaN."""
    def isinf(self) -> Tensor:
        """Whether each element is infinite."""
    def isnan(self) -> Tensor:
        """Whether each element is NaN."""
    def isneginf(self) -> Tensor:
        """Whether each element is minus infinity."""
    def isposinf(self) -> Tensor:
        """Whether each element is infinity."""
    def isreal(self) -> Tensor:
        """Whether each element has no imaginary part."""
    def istft(
        self,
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
    def item(self) -> Any:
        """The only element, as a Python number."""
    def kaiming_normal_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`nn.init.kaiming_normal_` of this tensor."""
    def kaiming_uniform_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`nn.init.kaiming_uniform_` of this tensor."""
    def kron(self, other: Tensor) -> Tensor:
        """The Kronecker product: a block of `other` for each element of the input, scaled by it.

        >>> flow.kron(flow.tensor([1, 10]), flow.tensor([1, 2, 3]))
        tensor([ 1,  2,  3, 10, 20, 30])"""
    def kthvalue(
        self, k: builtins.int, dim: builtins.int = -1, keepdim: builtins.bool = False
    ) -> ValuesAndIndices:
        """The `k`th smallest element along a dimension, counted from 1, and its position.

        >>> flow.tensor([3, 9, 5]).kthvalue(2).values
        tensor(5)"""
    def lcm(self, other: Tensor) -> Tensor:
        """The least common multiple."""
    def lcm_(self, other: Tensor) -> Tensor:
        """Like `lcm`, but writes the result into its first tensor."""
    def ldexp(self, other: Tensor) -> Tensor:
        """`input * 2 ** other`. Whole exponents are exact, even if the power alone would overflow."""
    def ldexp_(self, other: Tensor) -> Tensor:
        """Like `ldexp`, but writes the result into its first tensor."""
    def le(self, other: Operand) -> Tensor:
        """`input <= other`, for each element."""
    def le_(self, other: Operand) -> Tensor:
        """Like `le`, but writes the result into its first tensor."""
    def lerp(self, end: Tensor, weight: Operand) -> Tensor:
        """The point that lies the fraction `weight` of the way from `input` to `end`.

        >>> flow.lerp(flow.zeros(2), flow.tensor([4.0, 8.0]), 0.25)
        tensor([1., 2.])"""
    def lerp_(self, end: Tensor, weight: Operand) -> Tensor:
        """Like `lerp`, but writes the result into its first tensor."""
    def less(self, other: Operand) -> Tensor:
        """`input < other`, for each element."""
    def less_(self, other: Operand) -> Tensor:
        """Like `less`, but writes the result into its first tensor."""
    def less_equal(self, other: Operand) -> Tensor:
        """`input <= other`, for each element."""
    def less_equal_(self, other: Operand) -> Tensor:
        """Like `less_equal`, but writes the result into its first tensor."""
    def lgamma(self) -> Tensor:
        """The logarithm of the gamma function's magnitude."""
    def lgamma_(self) -> Tensor:
        """Like `lgamma`, but writes the result into its first tensor."""
    def load(self) -> None:
        """Undo `offload`, which left the tensor as it was."""
    def local_to_global(
        self,
        placement: Device | None = None,
        sbp: SbpLike | None = None,
        *,
        check_meta: builtins.bool = True,
        copy: builtins.bool = False,
    ) -> Tensor:
        """`to_global`, for a local tensor."""
    def log(self) -> Tensor:
        """The natural logarithm of each element."""
    def log10(self) -> Tensor:
        """The logarithm to base 10."""
    def log10_(self) -> Tensor:
        """Like `log10`, but writes the result into its first tensor."""
    def log1p(self) -> Tensor:
        """`log(1 + x)`, accurate near zero."""
    def log1p_(self) -> Tensor:
        """Like `log1p`, but writes the result into its first tensor."""
    def log2(self) -> Tensor:
        """The logarithm to base 2."""
    def log2_(self) -> Tensor:
        """Like `log2`, but writes the result into its first tensor."""
    def log_(self) -> Tensor:
        """Like `log`, but writes the result into its first tensor."""
    def log_normal_(
        self,
        mean: builtins.float = 1,
        std: builtins.float = 2,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """Fill with values whose logarithms are normal, with this `mean` and `std`."""
    def log_softmax(self, dim: builtins.int | None = None, dtype: DType | None = None) -> Tensor:
        """The logarithm of `softmax`, without its underflow."""
    def logaddexp(self, other: Tensor) -> Tensor:
        """`log(exp(input) + exp(other))`, without overflow."""
    def logaddexp2(self, other: Tensor) -> Tensor:
        """`log2(2 ** input + 2 ** other)`, without overflow."""
    def logcumsumexp(self, dim: builtins.int) -> Tensor:
        """`log(cumsum(exp(x)))`, without overflow: each sum is kept relative to its largest term."""
    def logdet(self) -> Tensor:
        """The logarithm of the determinant: NaN if that is negative."""
    def logical_and(self, other: Tensor) -> Tensor:
        """Whether both elements are non-zero."""
    def logical_and_(self, other: Tensor) -> Tensor:
        """Like `logical_and`, but writes the result into its first tensor."""
    def logical_not(self) -> Tensor:
        """Whether each element is zero."""
    def logical_not_(self) -> Tensor:
        """Like `logical_not`, but writes the result into its first tensor."""
    def logical_or(self, other: Tensor) -> Tensor:
        """Whether either element is non-zero."""
    def logical_or_(self, other: Tensor) -> Tensor:
        """Like `logical_or`, but writes the result into its first tensor."""
    def logical_xor(self, other: Tensor) -> Tensor:
        """Whether exactly one of the elements is non-zero."""
    def logical_xor_(self, other: Tensor) -> Tensor:
        """Like `logical_xor`, but writes the result into its first tensor."""
    def logit(self, eps: builtins.float | None = None) -> Tensor:
        """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    def logit_(self, eps: builtins.float | None = None) -> Tensor:
        """Like `logit`, but writes the result into its first tensor."""
    def logsumexp(self, dim: Ints, keepdim: builtins.bool = False) -> Tensor:
        """`log(sum(exp(x)))`, without overflow.

        >>> flow.tensor([1000.0, 1000.0]).logsumexp(0)
        tensor(1000.6932)"""
    def long(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as int64."""
    def lt(self, other: Operand) -> Tensor:
        """`input < other`, for each element."""
    def lt_(self, other: Operand) -> Tensor:
        """Like `lt`, but writes the result into its first tensor."""
    def lu(
        self, pivot: builtins.bool = True, get_infos: builtins.bool = False
    ) -> tuple[Tensor, ...]:
        """The older form of `linalg.lu_factor_ex`."""
    def lu_solve(self, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
        """The older form of `linalg.lu_solve`, with the right-hand side first."""
    def map_(self, tensor: Tensor, callable: Callable[[Any, Any], Any]) -> Tensor:
        """`apply_` for a function of two elements, the second from `tensor`, broadcast."""
    def masked_fill(self, mask: Tensor, value: Operand) -> Tensor:
        """`input` with `value` wherever the mask is true.

        >>> flow.ones(3).masked_fill(flow.tensor([True, False, True]), 0)
        tensor([0., 1., 0.])"""
    def masked_fill_(self, mask: Tensor, value: Operand) -> Tensor:
        """Like `masked_fill`, but writes the result into its first tensor."""
    def masked_scatter(self, mask: Tensor, source: Tensor) -> Tensor:
        """`input` with the elements of `source`, one after another, wherever the mask is true.

        >>> flow.zeros(3).masked_scatter(flow.tensor([True, False, True]), flow.tensor([1.0, 2.0]))
        tensor([1., 0., 2.])"""
    def masked_scatter_(self, mask: Tensor, source: Tensor) -> Tensor:
        """Like `masked_scatter`, but writes the result into its first tensor."""
    def masked_select(self, mask: Tensor) -> Tensor:
        """A vector of the elements where the mask is true."""
    def matmul(
        self,
        other: Tensor,
        transpose_a: builtins.bool = False,
        transpose_b: builtins.bool = False,
        alpha: Number = 1,
    ) -> Tensor:
        """The matrix product. A vector counts as a row or a column, and batch dimensions broadcast.

        As in OneFlow, either operand's matrices may be transposed first, and `alpha` scales the result.

        >>> flow.matmul(flow.ones(2, 3), flow.arange(3.0))
        tensor([3., 3.])"""
    def matrix_exp(self) -> Tensor:
        """The matrix exponential: the sum of `matrix_power(input, k) / k!`.

        >>> flow.linalg.matrix_exp(flow.tensor([[0.0, 3.0], [0.0, 0.0]]))
        tensor([[1., 3.],
                [0., 1.]])"""
    def matrix_power(self, n: builtins.int) -> Tensor:
        """The product of `n` copies of a matrix or, for a negative `n`, of its inverse.

        >>> flow.linalg.matrix_power(flow.tensor([[1, 1], [1, 0]]), 10)
        tensor([[89, 55],
                [55, 34]])"""
    def max(
        self,
        dim: builtins.int | Tensor | None = None,
        keepdim: builtins.bool = False,
        *,
        other: Tensor | None = None,
    ) -> Any:
        """The largest element; along `dim`, with its position; or of each pair with `other`."""
    def maximum(self, other: Tensor) -> Tensor:
        """The greater of each pair of elements. NaN wins."""
    def mean(
        self, dim: Ints | None = None, keepdim: builtins.bool = False, *, dtype: DType | None = None
    ) -> Tensor:
        """The average over some dimensions, or all.

        >>> flow.tensor([1.0, 2.0]).mean()
        tensor(1.5000)"""
    def median(self, dim: builtins.int | None = None, keepdim: builtins.bool = False) -> Any:
        """The middle element, or the lower of two; along `dim`, with its position. NaN wins.

        >>> flow.tensor([4, 1, 3, 2]).median()
        tensor(2)"""
    def min(
        self,
        dim: builtins.int | Tensor | None = None,
        keepdim: builtins.bool = False,
        *,
        other: Tensor | None = None,
    ) -> Any:
        """The smallest element; along `dim`, with its position; or of each pair with `other`."""
    def minimum(self, other: Tensor) -> Tensor:
        """The lesser of each pair of elements. NaN wins."""
    def mish(self, inplace: builtins.bool = False) -> Tensor:
        """`x * tanh(softplus(x))`."""
    def mm(self, mat2: Tensor) -> Tensor:
        """The product of two matrices."""
    def mode(self, dim: builtins.int = -1, keepdim: builtins.bool = False) -> ValuesAndIndices:
        """The commonest element along a dimension, or the smallest of those, and its last position.

        >>> flow.tensor([2, 7, 7, 5]).mode()
        ValuesAndIndices(values=tensor(7), indices=tensor(2))"""
    def moveaxis(self, source: Ints, destination: Ints) -> Tensor:
        """A view with some dimensions moved to new positions, and the rest in their old order."""
    def movedim(self, source: Ints, destination: Ints) -> Tensor:
        """A view with some dimensions moved to new positions, and the rest in their old order."""
    def msort(self) -> Tensor:
        """The elements in order along the first dimension."""
    def mul(self, other: Operand) -> Tensor:
        """The product of each pair of elements."""
    def mul_(self, other: Operand) -> Tensor:
        """Like `mul`, but writes the result into its first tensor."""
    def multinomial(
        self,
        num_samples: builtins.int,
        replacement: builtins.bool = False,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """For each row of weights, positions drawn with probabilities in proportion to them.

        >>> flow.tensor([0.0, 3.0, 0.0]).multinomial(2, replacement=True)
        tensor([1, 1])"""
    def multiply(self, other: Operand) -> Tensor:
        """The product of each pair of elements."""
    def multiply_(self, other: Operand) -> Tensor:
        """Like `multiply`, but writes the result into its first tensor."""
    def mv(self, vec: Tensor) -> Tensor:
        """A matrix times a vector."""
    def mvlgamma(self, p: builtins.int) -> Tensor:
        """The logarithm of the multivariate gamma function of dimension `p`."""
    def mvlgamma_(self, p: builtins.int) -> Tensor:
        """Like `mvlgamma`, but writes the result into its first tensor."""
    def nan_to_num(
        self,
        nan: builtins.float | None = 0.0,
        posinf: builtins.float | None = None,
        neginf: builtins.float | None = None,
    ) -> Tensor:
        """Replace NaN and the infinities; those by default with the dtype's limits.

        >>> flow.tensor([1.0, float("nan"), float("inf")]).nan_to_num(posinf=9)
        tensor([1., 0., 9.])"""
    def nan_to_num_(
        self,
        nan: builtins.float | None = 0.0,
        posinf: builtins.float | None = None,
        neginf: builtins.float | None = None,
    ) -> Tensor:
        """Like `nan_to_num`, but writes the result into its first tensor."""
    def nanmean(
        self, dim: Ints | None = None, keepdim: builtins.bool = False, *, dtype: DType | None = None
    ) -> Tensor:
        """The average of the elements that are not NaN."""
    def nanmedian(self, dim: builtins.int | None = None, keepdim: builtins.bool = False) -> Any:
        """The `median` of the elements that are not NaN."""
    def nanquantile(
        self,
        q: Tensor | builtins.float,
        dim: builtins.int | None = None,
        keepdim: builtins.bool = False,
        *,
        interpolation: str = "linear",
    ) -> Tensor:
        """The `quantile` of the elements that are not NaN."""
    def nansum(
        self, dim: Ints | None = None, keepdim: builtins.bool = False, *, dtype: DType | None = None
    ) -> Tensor:
        """The sum of the elements that are not NaN.

        >>> flow.tensor([1.0, float("nan"), 2.0]).nansum()
        tensor(3.)"""
    def narrow(
        self, dim: builtins.int, start: builtins.int | Tensor, length: builtins.int
    ) -> Tensor:
        """A view of `length` positions along a dimension, from `start`.

        >>> flow.arange(5).narrow(0, 1, 3)
        tensor([1, 2, 3])"""
    def narrow_copy(
        self, dim: builtins.int, start: builtins.int | Tensor, length: builtins.int
    ) -> Tensor:
        """Like `narrow`, but gives contiguous copies instead of views."""
    def ne(self, other: Operand) -> Tensor:
        """Whether each pair of elements differs."""
    def ne_(self, other: Operand) -> Tensor:
        """Like `ne`, but writes the result into its first tensor."""
    def neg(self) -> Tensor:
        """Each element with its sign changed."""
    def neg_(self) -> Tensor:
        """Like `neg`, but writes the result into its first tensor."""
    def negative(self) -> Tensor:
        """Each element with its sign changed."""
    def negative_(self) -> Tensor:
        """Like `negative`, but writes the result into its first tensor."""
    def new(self, *args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
        """`Tensor(...)`, with this tensor's dtype and device, and in COO if that is."""
    def new_empty(
        self, *sizes: Ints, size: Ints | None = None, **options: Unpack[Options]
    ) -> Tensor:
        """A tensor of uninitialised memory, with this one's dtype and device."""
    def new_empty_strided(self, size: Ints, stride: Ints, **options: Unpack[Options]) -> Tensor:
        """`empty_strided`, with this tensor's dtype and device."""
    def new_full(self, size: Ints, fill_value: Number, **options: Unpack[Options]) -> Tensor:
        """A tensor of one value, with this one's dtype and device."""
    def new_ones(
        self, *sizes: Ints, size: Ints | None = None, **options: Unpack[Options]
    ) -> Tensor:
        """A tensor of ones, with this one's dtype and device."""
    def new_tensor(self, data: Any, **options: Unpack[Options]) -> Tensor:
        """`rillflow.tensor`, with this tensor's dtype and device."""
    def new_zeros(
        self, *sizes: Ints, size: Ints | None = None, **options: Unpack[Options]
    ) -> Tensor:
        """A tensor of zeros, with this one's dtype and device."""
    def nextafter(self, other: Tensor) -> Tensor:
        """The nearest number to `input`, in the direction of `other`, that the dtype can hold."""
    def nextafter_(self, other: Tensor) -> Tensor:
        """Like `nextafter`, but writes the result into its first tensor."""
    def nms(self, scores: Tensor, iou_threshold: builtins.float) -> Tensor:
        """Non-maximum suppression: the positions of the boxes that survive, best score first.

        A box is `(x1, y1, x2, y2)`. It goes if its intersection over union with a better box that
        stays exceeds `iou_threshold`.

        >>> boxes = flow.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [7, 7, 9, 9]])
        >>> flow.nms(boxes, flow.tensor([0.5, 0.9, 0.1]), 0.5)
        tensor([1, 2])"""
    def nonzero(self, *, as_tuple: builtins.bool = False) -> Any:
        """The positions of the non-zero elements: one to a row, or a tensor for each dimension.

        >>> flow.tensor([0, 3, 0, 1]).nonzero()
        tensor([[1],
                [3]])"""
    def nonzero_static(self, *, size: builtins.int, fill_value: builtins.int = -1) -> Tensor:
        """The first `size` rows of `nonzero`, with rows of `fill_value` if there are too few.

        Its shape does not depend on the values, so a graph can hold it.

        >>> flow.tensor([0, 3, 0, 1]).nonzero_static(size=3).flatten()
        tensor([ 1,  3, -1])"""
    def norm(
        self,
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
    def normal_(
        self,
        mean: builtins.float = 0,
        std: builtins.float = 1,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """Fill with values drawn from a normal distribution."""
    def not_equal(self, other: Operand) -> Tensor:
        """Whether each pair of elements differs."""
    def not_equal_(self, other: Operand) -> Tensor:
        """Like `not_equal`, but writes the result into its first tensor."""
    def numpy(self, *, force: builtins.bool = False) -> np.ndarray:
        """An array that shares the tensor's memory. Autograd does not see writes to it.

        As in OneFlow, the tensor may require gradients. Only a GPU's needs `force`, which copies it.
        For a global tensor every rank must call it, and gets the whole value, also from GPUs."""
    def offload(self) -> None:
        """OneFlow frees a tensor's GPU memory until `load`. Here it is a hint that does nothing."""
    def orgqr(self, tau: Tensor) -> Tensor:
        """The first columns of the product of the reflections `I - tau[i] * outer(v, v.conj())`.

        Each `v` is a column of the input, with 1 on the diagonal and 0 above it."""
    def ormqr(
        self,
        tau: Tensor,
        other: Tensor,
        left: builtins.bool = True,
        transpose: builtins.bool = False,
    ) -> Tensor:
        """`Q @ other` or, unless `left`, `other @ Q`, for the `Q` of `geqrf` or its adjoint."""
    def orthogonal_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`nn.init.orthogonal_` of this tensor."""
    def outer(self, vec2: Tensor) -> Tensor:
        """The matrix of products of two vectors' elements."""
    def permute(self, *order: Ints, dims: Ints | None = None) -> Tensor:
        """A view with the dimensions in another order.

        >>> flow.zeros(2, 3, 4).permute(2, 0, 1).shape
        rillflow.Size([4, 2, 3])"""
    def pin_memory(self, device: DeviceLike | None = None) -> Tensor:
        """A copy in page-locked memory, which a GPU reads faster. Without a GPU, the tensor itself."""
    def pinverse(self, rcond: builtins.float = 1e-15) -> Tensor:
        """The older form of `linalg.pinv`."""
    def polygamma(self, n: builtins.int) -> Tensor:
        """The `n`th derivative of `digamma`."""
    def polygamma_(self, n: builtins.int) -> Tensor:
        """Like `polygamma`, but writes the result into its first tensor."""
    def positive(self) -> Tensor:
        """The tensor itself."""
    def pow(self, exponent: Operand) -> Tensor:
        """`input` to the power `exponent`.

        >>> flow.pow(2, flow.arange(4))
        tensor([1, 2, 4, 8])"""
    def pow_(self, exponent: Operand) -> Tensor:
        """Like `pow`, but writes the result into its first tensor."""
    def prelu(self, weight: Tensor) -> Tensor:
        """`leaky_relu` with learned slopes: one in all, or one for each channel in dimension 1."""
    def prod(
        self, dim: Ints | None = None, keepdim: builtins.bool = False, *, dtype: DType | None = None
    ) -> Tensor:
        """The product over some dimensions, or all.

        >>> flow.tensor([2, 3, 4]).prod()
        tensor(24)"""
    def put(self, index: Tensor, source: Tensor, accumulate: builtins.bool = False) -> Tensor:
        """`input` with `source` written, or added, at the places that `take` would read."""
    def put_(self, index: Tensor, source: Tensor, accumulate: builtins.bool = False) -> Tensor:
        """Like `put`, but writes the result into its first tensor."""
    def qr(self, some: builtins.bool = True) -> QR:
        """The older form of `linalg.qr`: reduced if `some`, else complete."""
    def quantile(
        self,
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
    def rad2deg(self) -> Tensor:
        """Radians as degrees."""
    def rad2deg_(self) -> Tensor:
        """Like `rad2deg`, but writes the result into its first tensor."""
    def random_(
        self,
        *limits: builtins.int | None,
        generator: Generator | None = None,
        **bounds: builtins.int | None,
    ) -> Tensor:
        """Fill with integers drawn uniformly: `random_(to)` or `random_(from, to)`, without `to`.

        By default they run from 0 as far as the dtype holds them all."""
    def ravel(self) -> Tensor:
        """The elements in one contiguous dimension."""
    def reciprocal(self) -> Tensor:
        """One over each element."""
    def reciprocal_(self) -> Tensor:
        """Like `reciprocal`, but writes the result into its first tensor."""
    def record_stream(self, stream: Any) -> None:
        """Keep a GPU tensor's memory, once it is freed, until a stream has done what it has then."""
    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """Call `hook(grad)` whenever this tensor's gradient is ready. What it returns replaces that."""
    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        """Call `hook(leaf)` whenever a gradient has been added to this leaf's `grad`."""
    def relu(self, inplace: builtins.bool = False) -> Tensor:
        """`max(x, 0)`.

        >>> F.relu(flow.tensor([-1.0, 2.0]))
        tensor([0., 2.])"""
    def relu_(self, inplace: builtins.bool = False) -> Tensor:
        """Like `relu`, but writes the result into its first tensor."""
    def remainder(self, other: Operand) -> Tensor:
        """What is left after dividing and rounding down. It has the sign of `other`."""
    def remainder_(self, other: Operand) -> Tensor:
        """Like `remainder`, but writes the result into its first tensor."""
    def renorm(self, p: builtins.float, dim: builtins.int, maxnorm: builtins.float) -> Tensor:
        """Scale down each slice along `dim` whose p-norm exceeds `maxnorm`.

        >>> flow.tensor([[3.0, 4.0], [0.3, 0.4]]).renorm(2, 0, 1.0)
        tensor([[0.6000, 0.8000],
                [0.3000, 0.4000]])"""
    def renorm_(self, p: builtins.float, dim: builtins.int, maxnorm: builtins.float) -> Tensor:
        """Like `renorm`, but writes the result into its first tensor."""
    def repeat(self, *sizes: Ints, repeats: Ints | None = None) -> Tensor:
        """Copies of the whole tensor side by side, so many along each dimension.

        >>> flow.tensor([1, 2]).repeat(2)
        tensor([1, 2, 1, 2])"""
    def repeat_interleave(
        self,
        repeats: Tensor | builtins.int | None = None,
        dim: builtins.int | None = None,
        *,
        output_size: builtins.int | None = None,
    ) -> Tensor:
        """Repeat each slice along `dim`, or each element, a number of times or as a vector says.

        A vector alone repeats its own positions. `output_size` saves reading the sum of `repeats`.

        >>> flow.tensor([7, 8]).repeat_interleave(flow.tensor([1, 3]))
        tensor([7, 8, 8, 8])"""
    def requires_grad_(self, requires_grad: builtins.bool = True) -> Tensor:
        """Set `requires_grad`, and return the tensor."""
    def reshape(self, *sizes: Ints, shape: Ints | None = None) -> Tensor:
        """The same elements in another shape: a view if possible, else a copy. One size may be -1.

        >>> flow.arange(6).reshape(3, 2).t().reshape(-1)
        tensor([0, 2, 4, 1, 3, 5])"""
    def reshape_as(self, other: Tensor) -> Tensor:
        """`reshape` to another tensor's shape."""
    def resize(self, *sizes: Ints) -> Tensor:
        """`reshape`, as older programs call it. Unlike `resize_`, it keeps the number of elements."""
    def resize_(
        self, *sizes: Ints, size: Ints | None = None, memory_format: MemoryFormat | None = None
    ) -> Tensor:
        """Lay a new shape, without gaps, over the same memory.

        If that is too small, the tensor moves to a larger copy, whose further elements are unset."""
    def resize_as(self, other: Tensor) -> Tensor:
        """`reshape` to another tensor's shape."""
    def resize_as_(
        self, the_template: Tensor, *, memory_format: MemoryFormat | None = None
    ) -> Tensor:
        """`resize_` to another tensor's shape."""
    def resolve_conj(self) -> Tensor:
        """The tensor itself, since conjugates and negations are never left pending."""
    def resolve_neg(self) -> Tensor:
        """The tensor itself, since conjugates and negations are never left pending."""
    def retain_grad(self) -> None:
        """Have `backward` fill in `grad`, although this tensor is not a leaf."""
    def roll(self, shifts: Ints, dims: Ints | None = None) -> Tensor:
        """Shift elements along dimensions, wrapping around. With no `dims`, in row-major order.

        >>> flow.arange(5).roll(2)
        tensor([3, 4, 0, 1, 2])"""
    def rot90(self, k: builtins.int = 1, dims: Ints = ...) -> Tensor:
        """A copy turned by `k` right angles, from the first of `dims` towards the second.

        >>> flow.tensor([[1, 2], [3, 4]]).rot90()
        tensor([[2, 4],
                [1, 3]])"""
    def round(self, *, decimals: builtins.int = 0) -> Tensor:
        """Each element rounded to `decimals` places. Halves go to the even neighbour.

        >>> flow.tensor([0.5, 1.5, 2.5]).round()
        tensor([0., 2., 2.])"""
    def round_(self, *, decimals: builtins.int = 0) -> Tensor:
        """Like `round`, but writes the result into its first tensor."""
    def row_indices(self) -> Tensor:
        """The row of each entry in a CSC tensor."""
    def rsqrt(self) -> Tensor:
        """One over the square root."""
    def rsqrt_(self) -> Tensor:
        """Like `rsqrt`, but writes the result into its first tensor."""
    def saddmm(self, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
        """`beta * input + alpha * smm(mat1, mat2)`, for a sparse input."""
    def scatter(
        self,
        dim: builtins.int,
        index: Tensor,
        src: Operand | None = None,
        *,
        value: Number | None = None,
        reduce: str | None = None,
    ) -> Tensor:
        """`input` with `src`, or one `value`, written at the places that `gather` would read.

        With `reduce`, they `"add"` to what is there, or `"multiply"` it.

        >>> flow.zeros(4).scatter(0, flow.tensor([1, 3]), 7.0)
        tensor([0., 7., 0., 7.])"""
    def scatter_(
        self,
        dim: builtins.int,
        index: Tensor,
        src: Operand | None = None,
        *,
        value: Number | None = None,
        reduce: str | None = None,
    ) -> Tensor:
        """Like `scatter`, but writes the result into its first tensor."""
    def scatter_add(self, dim: builtins.int, index: Tensor, src: Tensor) -> Tensor:
        """Like `scatter`, but adds, also where positions repeat."""
    def scatter_add_(self, dim: builtins.int, index: Tensor, src: Tensor) -> Tensor:
        """Like `scatter_add`, but writes the result into its first tensor."""
    def scatter_reduce(
        self,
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
    def scatter_reduce_(
        self,
        dim: builtins.int,
        index: Tensor,
        src: Tensor,
        reduce: str,
        *,
        include_self: builtins.bool = True,
    ) -> Tensor:
        """Like `scatter_reduce`, but writes the result into its first tensor."""
    def select(self, dim: builtins.int, index: builtins.int) -> Tensor:
        """A view of one position along a dimension, without that dimension."""
    def select_scatter(self, src: Tensor, dim: builtins.int, index: builtins.int) -> Tensor:
        """A copy of `input` with `src` in the place of `input.select(dim, index)`.

        >>> flow.zeros(2, 2).select_scatter(flow.ones(2), 1, 0)
        tensor([[1., 0.],
                [1., 0.]])"""
    def selu(self, inplace: builtins.bool = False) -> Tensor:
        """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    def selu_(self, inplace: builtins.bool = False) -> Tensor:
        """Like `selu`, but writes the result into its first tensor."""
    def set_(
        self,
        source: Tensor | UntypedStorage | TypedStorage | None = None,
        storage_offset: builtins.int = 0,
        size: Ints | None = None,
        stride: Ints | None = None,
    ) -> Tensor:
        """Make the tensor a window on other memory: another tensor's, a storage's, or none."""
    def sgn(self) -> Tensor:
        """`sign`, extended to complex numbers as the point on the unit circle."""
    def sgn_(self) -> Tensor:
        """Like `sgn`, but writes the result into its first tensor."""
    def share_memory_(self) -> Tensor:
        """Move the tensor's storage to memory that other processes can share with this one.

        Those are the processes that are forked from now on, and those that `multiprocessing` sends the
        tensor or a view of it to. A GPU's tensor stays as it is."""
    def short(self, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor as int16."""
    def sigmoid(self) -> Tensor:
        """`1 / (1 + exp(-x))`."""
    def sigmoid_(self) -> Tensor:
        """Like `sigmoid`, but writes the result into its first tensor."""
    def sign(self) -> Tensor:
        """-1, 0 or 1, by each element's sign. NaN gives 0."""
    def sign_(self) -> Tensor:
        """Like `sign`, but writes the result into its first tensor."""
    def signbit(self) -> Tensor:
        """Whether each element has its sign bit set, as -0.0 does."""
    def silu(self, inplace: builtins.bool = False) -> Tensor:
        """`x * sigmoid(x)`."""
    def silu_(self, inplace: builtins.bool = False) -> Tensor:
        """Like `silu`, but writes the result into its first tensor."""
    def sin(self) -> Tensor:
        """The sine of each element."""
    def sin_(self) -> Tensor:
        """Like `sin`, but writes the result into its first tensor."""
    def sinc(self) -> Tensor:
        """`sin(pi * x) / (pi * x)`, and 1 at zero."""
    def sinc_(self) -> Tensor:
        """Like `sinc`, but writes the result into its first tensor."""
    def sinh(self) -> Tensor:
        """The hyperbolic sine."""
    def sinh_(self) -> Tensor:
        """Like `sinh`, but writes the result into its first tensor."""
    def slice_scatter(
        self,
        src: Tensor,
        dim: builtins.int = 0,
        start: builtins.int | None = None,
        end: builtins.int | None = None,
        step: builtins.int = 1,
    ) -> Tensor:
        """A copy of `input` with `src` in the place of `start:end:step` along a dimension."""
    def slogdet(self) -> SignAndLogarithm:
        """The older name of `linalg.slogdet`."""
    def smm(self, mat2: Tensor) -> Tensor:
        """A sparse matrix times a dense one, as a COO matrix."""
    def softmax(self, dim: builtins.int | None = None, dtype: DType | None = None) -> Tensor:
        """Exponentials, scaled to sum to one along a dimension.

        >>> flow.zeros(4).softmax(0)
        tensor([0.2500, 0.2500, 0.2500, 0.2500])"""
    def softplus(self, beta: builtins.float = 1.0, threshold: builtins.float = 20.0) -> Tensor:
        """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` exceeds `threshold`."""
    def softsign(self) -> Tensor:
        """`x / (1 + |x|)`."""
    def sort(
        self,
        dim: builtins.int = -1,
        descending: builtins.bool = False,
        *,
        stable: builtins.bool = False,
    ) -> ValuesAndIndices:
        """The elements in order along a dimension, and where they were. The sort is always stable.

        >>> flow.tensor([3, 1, 2]).sort().values
        tensor([1, 2, 3])"""
    def sparse_dim(self) -> builtins.int:
        """How many dimensions the indices cover, apart from a compressed layout's batch."""
    def sparse_mask(self, mask: Tensor) -> Tensor:
        """The input's elements in the places of a sparse mask's entries, in the mask's layout.

        >>> flow.ones(2, 2).cumsum(0).sparse_mask(flow.eye(2).to_sparse()).values()
        tensor([1., 2.])"""
    def split(
        self,
        split_size_or_sections: Ints | None = None,
        dim: builtins.int = 0,
        *,
        split_size: Ints | None = None,
    ) -> tuple[Tensor, ...]:
        """Views of consecutive pieces: of one size (the last may be smaller), or of the sizes listed.

        >>> flow.arange(5).split(2)
        (tensor([0, 1]), tensor([2, 3]), tensor([4]))"""
    def split_with_sizes(
        self, split_sizes: Sequence[builtins.int], dim: builtins.int = 0
    ) -> tuple[Tensor, ...]:
        """Views of consecutive pieces of the sizes listed, which must cover the dimension."""
    def sqrt(self) -> Tensor:
        """The square root of each element."""
    def sqrt_(self) -> Tensor:
        """Like `sqrt`, but writes the result into its first tensor."""
    def square(self) -> Tensor:
        """Each element times itself."""
    def square_(self) -> Tensor:
        """Like `square`, but writes the result into its first tensor."""
    def squeeze(self, *dims: Ints, dim: Ints | None = None) -> Tensor:
        """A view without the dimensions of size 1: all of them, or those among `dim`."""
    def squeeze_(self, *dims: Ints, dim: Ints | None = None) -> Tensor:
        """Like `squeeze`, but changes this tensor's own shape and strides."""
    def sspaddmm(
        self, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """`beta * input + alpha * smm(mat1, mat2)`, for a sparse input."""
    def std(
        self,
        dim: Ints | None = None,
        unbiased: builtins.bool | None = None,
        keepdim: builtins.bool = False,
        *,
        correction: builtins.float | None = None,
    ) -> Any:
        """The standard deviation. The sum of squares is divided by the count less `correction`, 1 by default."""
    def stft(
        self,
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
    def storage(self) -> TypedStorage:
        """All of the memory that the tensor lies in, as elements of its dtype."""
    def sub(self, other: Operand, _last: Tensor | None = None, *, alpha: Number = 1) -> Tensor:
        """`input - alpha * other`."""
    def sub_(self, other: Operand, _last: Tensor | None = None, *, alpha: Number = 1) -> Tensor:
        """Like `sub`, but writes the result into its first tensor."""
    def subtract(self, other: Operand, _last: Tensor | None = None, *, alpha: Number = 1) -> Tensor:
        """`input - alpha * other`."""
    def subtract_(
        self, other: Operand, _last: Tensor | None = None, *, alpha: Number = 1
    ) -> Tensor:
        """Like `subtract`, but writes the result into its first tensor."""
    def sum(
        self, dim: Ints | None = None, keepdim: builtins.bool = False, *, dtype: DType | None = None
    ) -> Tensor:
        """The sum over some dimensions, or all. Integers add up in int64. Long sums keep precision.

        >>> flow.arange(6).view(2, 3).sum(1)
        tensor([ 3, 12])"""
    def sum_to_size(self, *size: Ints) -> Tensor:
        """Sum away the dimensions that broadcasting `size` to this tensor's shape would add."""
    def svd(self, some: builtins.bool = True, compute_uv: builtins.bool = True) -> USV:
        """The older form of `linalg.svd`, with `V` for `Vh`. Vectors not asked for are zeros."""
    def swapaxes(self, axis0: builtins.int, axis1: builtins.int) -> Tensor:
        """`transpose`, under NumPy's names."""
    def swapaxes_(self, axis0: builtins.int, axis1: builtins.int) -> Tensor:
        """Like `swapaxes`, but changes this tensor's own shape and strides."""
    def swapdims(self, dim0: Ints, dim1: builtins.int | None = None) -> Tensor:
        """A view with two dimensions exchanged. OneFlow's form, with one sequence, is `permute`."""
    def swapdims_(self, dim0: Ints, dim1: builtins.int | None = None) -> Tensor:
        """Like `swapdims`, but changes this tensor's own shape and strides."""
    def t(self) -> Tensor:
        """A matrix's transpose, as a view. Vectors and 0-d tensors stay as they are."""
    def t_(self) -> Tensor:
        """Like `t`, but changes this tensor's own shape and strides."""
    def take(self, index: Tensor) -> Tensor:
        """The elements at the given positions of the flattened input, in the shape of `index`.

        >>> flow.tensor([[1, 2], [3, 4]]).take(flow.tensor([2, -1]))
        tensor([3, 4])"""
    def take_along_dim(self, indices: Tensor, dim: builtins.int | None = None) -> Tensor:
        """Like `gather`, but the other dimensions broadcast, and positions may count from the end.

        Without `dim`, it gathers from the flattened input."""
    def tan(self) -> Tensor:
        """The tangent of each element."""
    def tan_(self) -> Tensor:
        """Like `tan`, but writes the result into its first tensor."""
    def tanh(self) -> Tensor:
        """The hyperbolic tangent of each element."""
    def tanh_(self) -> Tensor:
        """Like `tanh`, but writes the result into its first tensor."""
    def tensor_split(
        self,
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
    def tile(self, *counts: Ints, dims: Ints | None = None) -> Tensor:
        """Like `repeat`, but too few counts apply to the last dimensions."""
    def to(
        self,
        *args: Any,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        non_blocking: builtins.bool = False,
        copy: builtins.bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Tensor:
        """The tensor on a device, in a dtype, or like another tensor; itself if it already is.

        With `non_blocking`, a copy from pinned memory to a GPU may end later; other copies have always
        read their source. As in OneFlow's graphs, `to(Tensor)` is the tensor itself, and
        `to(GraphTensor)` its settings.

        >>> flow.tensor([1.7, -1.7]).to(flow.int32)
        tensor([ 1, -1], dtype=rillflow.int32)"""
    def to_consistent(self, *args: Any, **kwargs: Any) -> Tensor:
        """Raises, as it does in OneFlow, where `to_global` took its place."""
    def to_dense(
        self, dtype: DType | None = None, *, masked_grad: builtins.bool | None = None
    ) -> Tensor:
        """A sparse tensor as a dense one, which is returned as it is.

        The gradient covers only the entries, unless `masked_grad` is false.

        >>> flow.eye(2).to_sparse_csr().to_dense()
        tensor([[1., 0.],
                [0., 1.]])"""
    def to_global(
        self,
        placement: Device | None = None,
        sbp: SbpLike | None = None,
        *,
        grad_sbp: SbpLike | None = None,
        check_meta: builtins.bool | None = None,
        copy: builtins.bool = False,
    ) -> Tensor:
        """The tensor on a placement, with one sbp for each of its axes. Every rank must call this.

        A global tensor keeps its value, and whichever of the two is left out. `grad_sbp` fixes the
        layout in which its gradient comes back.

        A local tensor is this rank's shard: splits are joined, partial sums are added, and a broadcast
        takes the first rank's data. The ranks compare shapes and dtypes unless `check_meta` is false,
        in which case all shards must be alike. It moves to the placement's device. Only `copy`
        guarantees memory of its own.

        >>> x = flow.ones(2).to_global(flow.placement.all("cpu"), flow.sbp.split(0))
        >>> x.sum().sbp
        (rillflow.sbp.partial_sum,)"""
    def to_local(self, *, copy: builtins.bool = False) -> Tensor:
        """This rank's shard of a global tensor. Outside the placement it is empty."""
    def to_sparse(
        self,
        sparse_dim: builtins.int | None = None,
        *,
        layout: Layout | None = None,
        blocksize: None = None,
        dense_dim: builtins.int | None = None,
    ) -> Tensor:
        """The elements that are not zero, in COO or another layout. Trailing dimensions may stay dense.

        >>> flow.tensor([0.0, 2.0, 0.0]).to_sparse().indices()
        tensor([[1]])"""
    def to_sparse_coo(self, dense_dim: builtins.int | None = None) -> Tensor:
        """`to_sparse`, in COO."""
    def to_sparse_csc(self, dense_dim: builtins.int | None = None) -> Tensor:
        """`to_sparse`, in CSC."""
    def to_sparse_csr(self, dense_dim: builtins.int | None = None) -> Tensor:
        """`to_sparse`, in CSR."""
    def tolist(self) -> Any:
        """The elements as nested Python lists."""
    def topk(
        self,
        k: builtins.int,
        dim: builtins.int = -1,
        largest: builtins.bool = True,
        sorted: builtins.bool = True,
    ) -> ValuesAndIndices:
        """The `k` largest or smallest elements along a dimension, and their positions.

        They always come in order, whatever `sorted` says. Of equal elements, the earlier come first.

        >>> flow.tensor([3, 9, 5]).topk(2).indices
        tensor([1, 2])"""
    def trace(self) -> Tensor:
        """The sum of a matrix's diagonal."""
    def transpose(self, dim0: Ints, dim1: builtins.int | None = None) -> Tensor:
        """A view with two dimensions exchanged. OneFlow's form, with one sequence, is `permute`."""
    def transpose_(self, dim0: Ints, dim1: builtins.int | None = None) -> Tensor:
        """Like `transpose`, but changes this tensor's own shape and strides."""
    def triangular_solve(
        self,
        A: Tensor,
        upper: builtins.bool = True,
        transpose: builtins.bool = False,
        unitriangular: builtins.bool = False,
    ) -> TriangularSolution:
        """The older form of `linalg.solve_triangular`, with the right-hand side first."""
    def tril(self, diagonal: builtins.int = 0) -> Tensor:
        """Each matrix with zeros above a diagonal. Diagonal 0 is the main one, and 1 lies above it."""
    def tril_(self, diagonal: builtins.int = 0) -> Tensor:
        """Like `tril`, but writes the result into its first tensor."""
    def triu(self, diagonal: builtins.int = 0) -> Tensor:
        """Each matrix with zeros below a diagonal. Diagonal 0 is the main one, and 1 lies above it.

        >>> flow.ones(2, 3).triu(1)
        tensor([[0., 1., 1.],
                [0., 0., 1.]])"""
    def triu_(self, diagonal: builtins.int = 0) -> Tensor:
        """Like `triu`, but writes the result into its first tensor."""
    def true_divide(self, other: Operand) -> Tensor:
        """`input / other`, in floating point even for integers."""
    def true_divide_(self, other: Operand) -> Tensor:
        """Like `true_divide`, but writes the result into its first tensor."""
    def trunc(self) -> Tensor:
        """Each element rounded towards zero."""
    def trunc_(self) -> Tensor:
        """Like `trunc`, but writes the result into its first tensor."""
    def trunc_normal_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`nn.init.trunc_normal_` of this tensor."""
    def type(self, dtype: Any = None, non_blocking: builtins.bool = False) -> Any:
        """The name of the tensor's type, or the tensor converted to one. `non_blocking` is a hint."""
    def type_as(self, other: Tensor) -> Tensor:
        """The tensor in another's dtype and on its device.

        Under `oneflow` it takes the other's sbp too: a local tensor is then a shard of a global one."""
    def unbind(self, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """A view of each position along a dimension."""
    def unflatten(self, dim: builtins.int, sizes: Ints) -> Tensor:
        """A view that spreads one dimension over several. One size may be -1."""
    def unfold(self, dimension: builtins.int, size: builtins.int, step: builtins.int) -> Tensor:
        """A view of every window of `size` along a dimension, `step` apart, as a last dimension.

        >>> flow.arange(5).unfold(0, 3, 2)
        tensor([[0, 1, 2],
                [2, 3, 4]])"""
    def uniform_(
        self,
        a: builtins.float = 0,
        b: builtins.float = 1,
        *,
        generator: Generator | None = None,
        **bounds: builtins.float,
    ) -> Tensor:
        """Fill with values drawn uniformly from [a, b). The bounds also answer to `from` and `to`."""
    def unique(
        self,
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
        self,
        return_inverse: builtins.bool = False,
        return_counts: builtins.bool = False,
        dim: builtins.int | None = None,
    ) -> Any:
        """Like `unique`, but only neighbours merge, and the order stays.

        >>> flow.tensor([3, 3, 1, 3]).unique_consecutive()
        tensor([3, 1, 3])"""
    def unsafe_chunk(self, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Views of at most `chunks` pieces of one size; the last may be smaller."""
    def unsafe_split(
        self,
        split_size_or_sections: Ints | None = None,
        dim: builtins.int = 0,
        *,
        split_size: Ints | None = None,
    ) -> tuple[Tensor, ...]:
        """Views of consecutive pieces: of one size (the last may be smaller), or of the sizes listed.

        >>> flow.arange(5).split(2)
        (tensor([0, 1]), tensor([2, 3]), tensor([4]))"""
    def unsqueeze(self, dim: builtins.int) -> Tensor:
        """A view with a new dimension of size 1."""
    def unsqueeze_(self, dim: builtins.int) -> Tensor:
        """Like `unsqueeze`, but changes this tensor's own shape and strides."""
    def untyped_storage(self) -> UntypedStorage:
        """All of the memory that the tensor lies in."""
    def values(self) -> Tensor:
        """The value of each entry. Gradients flow through them."""
    def var(
        self,
        dim: Ints | None = None,
        unbiased: builtins.bool | None = None,
        keepdim: builtins.bool = False,
        *,
        correction: builtins.float | None = None,
    ) -> Any:
        """The variance. The sum of squares is divided by the count less `correction`, 1 by default."""
    def vdot(self, other: Tensor) -> Tensor:
        """The inner product of two vectors, with the first conjugated."""
    def view(
        self, *shape: Ints | DType, size: Ints | None = None, dtype: DType | None = None
    ) -> Tensor:
        """The same memory under another shape, or as another dtype. One size may be -1.

        >>> flow.arange(6).view(2, -1)
        tensor([[0, 1, 2],
                [3, 4, 5]])"""
    def view_as(self, other: Tensor) -> Tensor:
        """`view` with another tensor's shape."""
    def vsplit(self, indices_or_sections: Ints) -> tuple[Tensor, ...]:
        """`tensor_split` along dimension 0. A number of pieces must divide the size."""
    def where(self, condition: Tensor, other: Operand) -> Tensor:
        """This tensor where the condition holds, else `other`."""
    def xavier_normal_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`nn.init.xavier_normal_` of this tensor."""
    def xavier_uniform_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`nn.init.xavier_uniform_` of this tensor."""
    def xlogy(self, other: Operand) -> Tensor:
        """`input * log(other)`, taken to be 0 where `input` is 0.

        >>> flow.xlogy(flow.tensor([0.0, 2.0]), flow.tensor([0.0, 1.0]))
        tensor([0., 0.])"""
    def xlogy_(self, other: Operand) -> Tensor:
        """Like `xlogy`, but writes the result into its first tensor."""
    def zero_(self) -> Tensor:
        """Set every element to zero."""
    @property
    def H(self) -> Tensor:
        """The conjugate transpose of one matrix."""
    @property
    def T(self) -> Tensor:
        """A view with the dimensions reversed."""
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    @property
    def imag(self) -> Tensor:
        """A view of a complex tensor's imaginary parts."""
    @property
    def is_mkldnn(self) -> builtins.bool:
        """Whether the tensor has oneDNN's opaque layout."""
    @property
    def is_mps(self) -> builtins.bool:
        """Whether the tensor is on an Apple GPU."""
    @property
    def is_nested(self) -> builtins.bool:
        """Whether the tensor holds rows of different lengths."""
    @property
    def is_quantized(self) -> builtins.bool:
        """Whether the tensor has a quantized dtype."""
    @property
    def is_sparse_csr(self) -> builtins.bool:
        """Whether the tensor is stored as compressed sparse rows."""
    @property
    def is_xla(self) -> builtins.bool:
        """Whether the tensor is on an XLA device."""
    @property
    def is_xpu(self) -> builtins.bool:
        """Whether the tensor is on an Intel GPU."""
    @property
    def mH(self) -> Tensor:
        """The conjugate transpose of the last two dimensions: a view, if the input is real."""
    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions exchanged."""
    @property
    def output_nr(self) -> builtins.int:
        """Which of its `grad_fn`'s results the tensor is."""
    @property
    def placement(self) -> Placement:
        """The ranks that hold a global tensor."""
    @property
    def real(self) -> Tensor:
        """A view of the real parts."""
    @property
    def retains_grad(self) -> builtins.bool:
        """Whether `retain_grad` is in force."""
    @property
    def sbp(self) -> tuple[Sbp, ...]:
        """How a global tensor lies along each axis of its placement."""
