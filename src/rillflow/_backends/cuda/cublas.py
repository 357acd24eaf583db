"""Matrix products by cuBLASLt. Its choice of an algorithm is made once for each geometry."""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from typing import Any, NamedTuple

from rillflow._backends.cuda.bindings import Bindings
from rillflow._backends.cuda.commands import ALIGNMENT, Unsupported
from rillflow._backends.cuda.runtime import OutOfMemoryError
from rillflow._backends.cuda.streams import Stream
from rillflow._core.dtype import DType, bfloat16, float16, float32, float64
from rillflow._core.modes import caches, settings

SIGNATURES = {
    "cublasLtCreate": "p",
    "cublasLtMatmul": "ppppppppppppppQp",
    "cublasLtMatmulAlgoGetHeuristic": "pppppppipp",
    "cublasLtMatmulDescCreate": "pii",
    "cublasLtMatmulDescDestroy": "p",
    "cublasLtMatmulDescSetAttribute": "pipQ",
    "cublasLtMatmulPreferenceCreate": "p",
    "cublasLtMatmulPreferenceDestroy": "p",
    "cublasLtMatmulPreferenceSetAttribute": "pipQ",
    "cublasLtMatrixLayoutCreate": "piQQq",
    "cublasLtMatrixLayoutDestroy": "p",
    "cublasLtMatrixLayoutSetAttribute": "pipQ",
}
CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 0, 1, 2, 14
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 70, 77
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_STATUS_ALLOC_FAILED, CUBLAS_STATUS_INVALID_VALUE = 3, 7
CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_NOT_SUPPORTED = 8, 15
CUBLASLT_EPILOGUE_BIAS = 4
CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB = 3, 4
CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_MATMUL_DESC_BIAS_POINTER = 7, 8
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 1, 3
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 5, 6
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 7, 8
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2

DATA_TYPES = {float32: CUDA_R_32F, float64: CUDA_R_64F, float16: CUDA_R_16F, bfloat16: CUDA_R_16BF}

_WORKSPACE_BYTES = 32 << 20
_REFUSALS = CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_NOT_SUPPORTED


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", ctypes.c_uint64 * 8),
        ("workspaceSize", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


class _NotSupported(RuntimeError):
    pass


def _fail(name: str, status: int) -> None:
    if status == CUBLAS_STATUS_ALLOC_FAILED:
        raise OutOfMemoryError("the GPU is out of memory for cuBLAS; try cuda.empty_cache()")
    error = _NotSupported if status in _REFUSALS else RuntimeError
    raise error(f"{name} failed with status {status}")


_lt = Bindings("cublasLt", SIGNATURES, _fail)


@functools.cache
def _handle(gpu: int) -> int | None:
    _lt.cublasLtCreate(ctypes.byref(handle := ctypes.c_void_p()))
    return handle.value


class Matrix(NamedTuple):
    """A batch of matrices, each with neighbouring elements in its rows or else in its columns."""

    rows: int
    columns: int
    by_rows: bool
    leading: int
    """The elements from one row, or column, to the next."""
    batch_stride: int
    alignment: int


class Product:
    """`c = a @ b`, plus a bias for each column or else plus `c` itself. `c` lies by rows.

    cuBLAS counts by columns, so it is asked for `b.T @ a.T`.
    """

    def __init__(
        self,
        gpu: int,
        dtype: DType,
        batch: int,
        a: Matrix,
        b: Matrix,
        c: Matrix,
        addend: str | None,
    ) -> None:
        self._handle, self._lock = _handle(gpu), threading.Lock()
        is_double, uses_tf32 = dtype is float64, settings.matmul_precision != "highest"
        single = CUBLAS_COMPUTE_32F_FAST_TF32 if uses_tf32 and dtype is float32 else None
        compute = CUBLAS_COMPUTE_64F if is_double else single or CUBLAS_COMPUTE_32F
        operation: dict[int, Any] = {
            CUBLASLT_MATMUL_DESC_TRANSA: ctypes.c_int32(CUBLAS_OP_N if b.by_rows else CUBLAS_OP_T),
            CUBLASLT_MATMUL_DESC_TRANSB: ctypes.c_int32(CUBLAS_OP_N if a.by_rows else CUBLAS_OP_T),
        }
        self._bias: Any = ctypes.c_void_p(ALIGNMENT)  # The choice goes by its alignment.
        if addend == "bias":
            operation[CUBLASLT_MATMUL_DESC_EPILOGUE] = ctypes.c_int32(CUBLASLT_EPILOGUE_BIAS)
            operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER] = self._bias
        scale = CUDA_R_64F if is_double else CUDA_R_32F
        self._operation = self._create("MatmulDesc", (compute, scale), operation)
        self._a, self._b, self._c = (self._layout(x, dtype, batch) for x in (a, b, c))
        number = ctypes.c_double if is_double else ctypes.c_float
        self._alpha, self._beta = ctypes.byref(number(1)), ctypes.byref(number(addend == "c"))
        self._choice = self._choose(dtype, a, b, c)
        self.workspace_bytes: int = self._choice.workspaceSize
        self._algorithm = ctypes.addressof(self._choice)

    def _create(self, kind: str, arguments: tuple[int, ...], attributes: dict[int, Any]) -> Any:
        getattr(_lt, f"cublasLt{kind}Create")(ctypes.byref(made := ctypes.c_void_p()), *arguments)
        destroy = getattr(_lt, f"cublasLt{kind}Destroy")
        weakref.finalize(self, destroy, made.value).atexit = False
        set_attribute = getattr(_lt, f"cublasLt{kind}SetAttribute")
        for attribute, value in attributes.items():
            set_attribute(made, attribute, ctypes.byref(value), ctypes.sizeof(value))
        return made.value

    def _layout(self, x: Matrix, dtype: DType, batch: int) -> Any:
        sizes = (x.columns, x.rows) if x.by_rows else (x.rows, x.columns)
        batches = {
            CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: ctypes.c_int32(batch),
            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: ctypes.c_int64(x.batch_stride),
        }
        arguments = DATA_TYPES[dtype], *sizes, x.leading
        return self._create("MatrixLayout", arguments, batches if batch > 1 else {})

    def _choose(self, dtype: DType, a: Matrix, b: Matrix, c: Matrix) -> HeuristicResult:
        wishes: dict[int, Any] = {
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: ctypes.c_uint64(_WORKSPACE_BYTES),
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: ctypes.c_uint32(b.alignment),
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: ctypes.c_uint32(a.alignment),
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: ctypes.c_uint32(c.alignment),
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: ctypes.c_uint32(c.alignment),
        }
        if dtype in settings.full_precision_sums:
            scheme = ctypes.c_uint32(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
            wishes[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] = scheme
        preference = self._create("MatmulPreference", (), wishes)
        choice, count = HeuristicResult(), ctypes.c_int(0)
        try:
            _lt.cublasLtMatmulAlgoGetHeuristic(
                self._handle, self._operation, self._b, self._a, self._c, self._c, preference, 1,
                ctypes.byref(choice), ctypes.byref(count),
            )  # fmt: skip
        except _NotSupported:
            raise Unsupported from None
        if not count.value:
            raise Unsupported
        return choice

    def __call__(
        self, stream: Stream, a: int, b: int, c: int, bias: int | None, workspace: int | None
    ) -> None:
        with self._lock:
            if bias is not None and bias != self._bias.value:
                self._bias.value = bias
                _lt.cublasLtMatmulDescSetAttribute(
                    self._operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, ctypes.byref(self._bias), 8
                )
            _lt.cublasLtMatmul(
                self._handle, self._operation, self._alpha, b, self._b, a, self._a, self._beta,
                c, self._c, c, self._c, self._algorithm, workspace, self.workspace_bytes,
                stream.handle,
            )  # fmt: skip


product_for = functools.lru_cache(maxsize=2048)(Product)
caches.register(product_for.cache_clear)
