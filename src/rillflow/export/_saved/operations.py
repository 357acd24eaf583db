"""The operations that a file may name, each with its contract.

Their names and attributes are the format's. To change one, add a step to `migrations`. A primitive
that is not here is saved as its decomposition, or is refused.
"""

from __future__ import annotations

import math
from typing import Any

from rillflow._core.device import Device
from rillflow._core.dtype import DType, Kind, uint8
from rillflow._ops.nn.recurrence import MODES
from rillflow._ops.nn.resampling import Axis, Box
from rillflow._ops.nn.sliding import Sliding
from rillflow._ops.pointwise.arithmetic import _SIMPLE_POWERS
from rillflow._ops.pointwise.polynomials import _FAMILIES
from rillflow.export._saved.contracts import Contract as Op
from rillflow.export._saved.contracts import integer, of_type, one_of, optional, record, several

RECORDS: dict[str, Any] = {"sliding": Sliding, "axis": Axis, "box": Box}
"""The named tuples among attributes, by their keys in a file."""

INT, COUNT, POSITIVE = integer(), integer(0), integer(1)
FLAG, REAL = of_type(bool), of_type(float, int)
SHAPE, DTYPE, DEVICE = several(COUNT), of_type(DType), of_type(Device)
_MOST = 2**31 - 1
_STEP, _MARGIN = integer(1, _MOST), integer(0, _MOST)
SLIDING = record(
    Sliding, kernel=several(_STEP), stride=several(_STEP), dilation=several(_STEP),
    before=several(_MARGIN), after=several(integer(-_MOST, _MOST)),
)  # fmt: skip
BOX = record(Box, kernel=_STEP, stride=_STEP, before=_MARGIN, margin=_MARGIN, divisor=INT)
AXIS = record(
    Axis, filter=one_of("nearest", "nearest-exact", "area", "box", "linear", "cubic", "lanczos"),
    source=POSITIVE, target=COUNT, factor=optional(lambda x: REAL(x) and 0 < x < math.inf),
    align_corners=FLAG, antialias=FLAG, box=optional(BOX),
)  # fmt: skip
NORM = one_of("backward", "ortho", "forward")


def _is_message(x: Any) -> bool:
    """A kernel formats it, and a field other than `{}` could read attributes."""
    return type(x) is str and not {"{", "}"} & set(x.replace("{}", ""))


def _has_dim(c: Any) -> bool:
    return c.dim < c.x.ndim


def _has_dims(c: Any) -> bool:
    return len(set(c.dims)) == len(c.dims) and all(dim < c.x.ndim for dim in c.dims)


def _is_ordered(c: Any) -> bool:
    return c.order is None or sorted(c.order) == list(range(len(c.shape)))


def _slice_fits(c: Any) -> bool:
    (start, length, step), size = c.span, c.x.shape[c.dim]
    return step > 0 and (start + (length - 1) * step < size if length else start <= size)


def _window_fits(c: Any) -> bool:
    last = c.offset + sum((n - 1) * step for n, step in zip(c.shape, c.strides, strict=True))
    return 0 in c.shape or last < c.n


def _pads(c: Any) -> bool:
    return all(max(pair) < n or not any(pair) for n, pair in zip(c.x.shape, c.widths, strict=True))


def _slides(c: Any, size: tuple[int, ...]) -> bool:
    return 1 <= len(size) <= 3 and all(len(x) == len(size) for x in c.sliding)


def _convolves(c: Any) -> bool:
    return _slides(c, c.size) and c.kernel == c.sliding.kernel and not c.filters % c.groups


def _gives_positions(c: Any) -> bool:
    return c.sliding.output_size(c.size) == c.positions


def _pools(c: Any) -> bool:
    return _slides(c, c.size) and all(c.size)


def _resamples(c: Any) -> bool:
    return (
        1 <= len(c.size) <= 3
        and (c.x.dtype._kind is Kind.FLOAT or c.x.dtype is uint8)
        and c.size == tuple(x.source for x in c.axes)
        and all((x.box is not None) == (x.filter == "box") for x in c.axes)
        and all((x.target - 1) * x.box.stride < x.source + x.box.before for x in c.axes if x.box)
        and all(x.box.margin <= x.box.before < x.box.kernel for x in c.axes if x.box)
    )


def _attends(c: Any) -> bool:
    scores, mask = (*c.batch, c.queries, c.keys), c.mask
    return bool(
        c.q.numel and c.k.numel and c.v.numel and 0 <= c.p <= 1
        and (c.seeds is None) == (c.p == 0)
        and (c.seeds is None or c.seeds.dtype.itemsize == 4)
        and (mask is None or mask.dtype._kind in (Kind.BOOL, Kind.FLOAT))
        and (mask is None or all(n in (1, m) for n, m in zip(mask.shape, scores, strict=True)))
    )  # fmt: skip


def _indexes(c: Any) -> bool:
    return c.dim + len(c.indices) <= c.x.ndim


def _transforms(c: Any) -> bool:
    return bool(c.dims) and _has_dims(c)


def _each(names: str, contract: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), contract)


_POINTWISE = {
    1: """abs acos acosh airy_ai asin asinh atan atanh bitwise_not ceil conj cos cosh deg2rad
        digamma entr erf erfc erfcx erfinv exp exp2 expm1 exponent floor frac gelu hardsigmoid
        hardswish isfinite isinf isnan isneginf isposinf lgamma log log10 log1p log2 log_ndtr logit
        logsigmoid mish ndtr ndtri neg quick_gelu rad2deg reciprocal relu round rsqrt safe_sqrt
        sigmoid sign signbit silu sin sinc sinh sqrt square_relu tan tanh tanh_gelu trunc""",
    2: """add at_least atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift
        bitwise_xor box_muller celu clamp_max clamp_min copysign div eq floor_divide fmax fmin fmod
        gcd ge gt hardshrink hypot igamma igammac lcm ldexp le leaky_relu logaddexp logaddexp2 lt
        maximum minimum mul ne pow remainder softshrink sub trunc_divide xlog1py xlogy zeta
        binary_cross_entropy huber poisson_quantile""",
    3: """add_scaled binomial_quantile clamp elu hardtanh lerp logistic_loss masked_scale softplus
        threshold where""",
    4: "addcdiv addcmul nan_to_num",
}
_SQUARE = "a:X[*batch,n,n]"
_MATRIX = "a:X[*batch,m,n]"
_SYSTEM = "a:X[*batch,n,n] b:X[*batch,n,k]"
_REDUCING = {"dims": SHAPE, "keepdim": FLAG}

VIEWS: dict[str, Op] = {
    "view": Op("x:T", shape=SHAPE),
    "view_dtype": Op("x:T", dtype=DTYPE),
    "permute": Op("x:T", _has_dims, dims=SHAPE),
    "expand": Op("x:T", shape=SHAPE),
    "slice": Op("x:T", _slice_fits, dim=COUNT, span=several(COUNT, 3)),
    "select": Op("x:T", _has_dim, dim=COUNT, index=INT),
    "unsqueeze": Op("x:T", lambda c: c.dim <= c.x.ndim, dim=COUNT),
    "squeeze": Op(
        "x:T", lambda c: _has_dims(c) and all(c.x.shape[d] == 1 for d in c.dims), dims=SHAPE
    ),
    "diagonal": Op("x:T", _has_dims, dims=several(COUNT, 2), offset=INT),
    "unfold": Op("x:T", _has_dim, dim=COUNT, size=COUNT, step=POSITIVE),
    "as_strided": Op("x:T[n]", _window_fits, shape=SHAPE, strides=SHAPE, offset=COUNT),
    "view_as_real": Op("x:C"),
    "view_as_complex": Op("x:F[*rest,2]"),
}
"""These may also be the `view` of an "update"."""

OPERATIONS: dict[str, Op] = {
    **VIEWS,
    "detach": Op("x:T"),
    # Pointwise.
    **{
        name: Op(" ".join("abcd"[:count]))
        for count, names in _POINTWISE.items()
        for name in names.split()
    },
    "simple_power": Op("x:X", exponent=lambda x: REAL(x) and x in _SIMPLE_POWERS),
    "nextafter": Op("a b", dtype=DTYPE),
    "polygamma": Op("x:T", order=integer(1, 2**16)),
    "polynomial": Op("x n", family=one_of(*_FAMILIES), derivative=one_of(0)),
    "bessel": Op("x:T", kind=one_of(*"ijky"), order=one_of(0, 1), scaled=FLAG),
    "log_gamma_quantile": Op("a level", order=one_of(0)),
    "class_indices": Op("x:I", classes=COUNT, ignored=optional(INT)),
    "durations": Op("lengths:I", steps=COUNT),
    "required": Op("x:T[*s] holds:B[*s]", message=_is_message),
    "parameter": Op("x:F", most=REAL, requirement=_is_message),
    **_each("flat variances", Op("x:F")),
    "promptness": Op("weight draw"),
    # Making and copying.
    "full": Op(
        "value?", _is_ordered, shape=SHAPE, dtype=DTYPE, device=DEVICE, order=optional(SHAPE)
    ),
    "iota": Op("", count=COUNT, device=DEVICE),
    "combinations": Op("", count=_MARGIN, r=integer(0, 64), repeating=FLAG, device=DEVICE),
    "uniform": Op(
        "seed draw", lambda c: type(c.seed) is type(c.draw) is int,
        shape=SHAPE, dtype=DTYPE, device=DEVICE, first=COUNT,
    ),
    "bounded": Op("bits:L low count"),
    "relative_weights": Op("weights:F[*rows,n]"),
    "cumulative_shares": Op("weights:F[*rows,n]", summed_in=DTYPE),
    "copy": Op("x:T", dtype=DTYPE, order=one_of(None)),
    "transfer": Op("x:T", device=DEVICE),
    "cat": Op("pieces+:T", lambda c: c.dim < c.pieces[0].ndim, dim=COUNT),
    "flip": Op("x:T", _has_dims, dims=SHAPE),
    "pad": Op(
        "x:T", _pads,
        widths=several(several(COUNT, 2)), mode=one_of("reflect", "replicate", "circular"),
    ),
    # Indexing. These kernels check the indices' values.
    "index": Op("x:T indices+:_", _indexes, dim=COUNT, wrap=FLAG),
    "index_put": Op("x:T values:T indices+:_", _indexes, dim=COUNT, wrap=FLAG, accumulate=FLAG),
    "gather": Op("x:T index:I", _has_dim, dim=COUNT),
    "scatter": Op("x:T index:I[*s] source:T[*s]", _has_dim, dim=COUNT, accumulate=FLAG),
    "scatter_reduce": Op(
        "x:T index:I[*s] source:T[*s]", _has_dim,
        dim=COUNT, reduce=one_of("sum", "prod", "amax", "amin"),
    ),
    "embedding": Op(
        "weight:T[rows,width] index:I", lambda c: c.padding is None or c.padding < c.rows,
        padding=optional(COUNT), by_frequency=FLAG, sparse=FLAG,
    ),
    "repeat_indices": Op("repeats:I[n]", total=COUNT),
    "swap_rows": Op("x:T[*batch,m,n] pivots:I[*batch,k]", lambda c: c.k <= c.m, undo=FLAG),
    "searchsorted": Op("sequence:T values:T", right=FLAG),
    "argsort": Op("x:T", _has_dim, dim=COUNT, descending=FLAG),
    "topk_indices": Op("x:T", _has_dim, dim=COUNT, k=COUNT, largest=FLAG),
    "kthvalue_index": Op("x:T", _has_dim, dim=COUNT, k=POSITIVE),
    # Reductions and scans.
    **_each("sum any prod", Op("x:T", _has_dims, **_REDUCING)),
    **_each("mean sum_of_squares", Op("x:X", _has_dims, **_REDUCING)),
    **_each("extreme arg_extreme", Op("x:T", _has_dims, largest=FLAG, **_REDUCING)),
    **_each("cumsum cumprod", Op("x:T", _has_dim, dim=COUNT)),
    "running_arg_extreme": Op("x:T", _has_dim, dim=COUNT, largest=FLAG),
    "linear_scan": Op("factors:X1[*s] x:X2[*s]", _has_dim, dim=COUNT),
    "distances": Op("a:F[batch,m,width] b:F[batch,n,width]", lambda c: c.p >= 0, p=REAL),
    # Linear algebra and Fourier transforms.
    "matmul": Op("a:T[*batch,m,k] b:T[*batch,k,n]"),
    "linear": Op("x:T[*rows,k] weight:T[n,k] bias?:T[n]"),
    "int8_linear": Op("x:F levels:_ scales:_ columns:_ bias?:_", features=several(COUNT, 2)),
    **_each("det slogdet matrix_exp", Op(_SQUARE)),
    **_each("eigen eigenvalues", Op(_SQUARE, triangle=one_of(None, "L", "U"))),
    **_each("singular_values geqrf", Op(_MATRIX)),
    **_each("solve cholesky_solve", Op(_SYSTEM, check=FLAG)),
    "triangular_solve": Op(_SYSTEM, upper=FLAG, unit=FLAG),
    "cholesky": Op(_SQUARE, upper=FLAG, check=FLAG),
    "lu": Op(_MATRIX, check=FLAG),
    "svd": Op(_MATRIX, full=FLAG),
    "qr": Op(_MATRIX, complete=FLAG),
    "pinv": Op(f"{_MATRIX} atol rtol", lambda c: c.m == c.n or not c.hermitian, hermitian=FLAG),
    "fft": Op("x:X", _transforms, dims=SHAPE, norm=NORM, inverse=FLAG),
    "rfft": Op("x:F", _transforms, dims=SHAPE, norm=NORM),
    "irfft": Op(
        "x:X", lambda c: _transforms(c) and c.x.shape[c.dims[-1]] == c.size // 2 + 1,
        dims=SHAPE, norm=NORM, size=POSITIVE,
    ),
    # Layers.
    "conv": Op(
        "x:T[n,channels,*size] weight:T[filters,each,*kernel]", _convolves,
        sliding=SLIDING, groups=POSITIVE,
    ),
    "conv_input_grad": Op(
        "x:T[n,filters,*positions] weight:T[filters,each,*kernel]",
        lambda c: _convolves(c) and _gives_positions(c),
        size=SHAPE, sliding=SLIDING, groups=POSITIVE,
    ),
    "max_pool": Op("x:T[n,channels,*size]", _pools, sliding=SLIDING),
    "patches": Op("x:T[n,channels,*size]", lambda c: _slides(c, c.size), sliding=SLIDING),
    "fold": Op(
        "x:T[n,channels,*rest]",
        lambda c: _slides(c, c.size) and c.rest == c.sliding.kernel + c.sliding.output_size(c.size),
        size=SHAPE, sliding=SLIDING,
    ),
    "resample": Op(
        "x:T[n,channels,*size]", _resamples, axes=several(AXIS), transposed=one_of(False)
    ),
    "softmax": Op("x:F", _has_dim, dim=COUNT, log=FLAG),
    "attention": Op(
        "q:F[*batch,queries,width] k:F[*batch,keys,width] v:F[*batch,keys,out] mask?:_"
        " seeds?:I[*batch,queries,1]",
        _attends, causal=FLAG, scale=REAL, p=REAL, fused=FLAG,
    ),
    "row_norm": Op(
        "x:F[*rows,n] weight?:F1[n] bias?:F2[n]", lambda c: c.x.numel, eps=REAL, centred=FLAG
    ),
    "group_norm": Op(
        "x:F[n,channels,*size] weight?:F1[channels] bias?:F2[channels]",
        lambda c: c.x.numel and not c.channels % c.groups, groups=POSITIVE, eps=REAL,
    ),
    "batch_norm": Op(
        "x:F[n,c,*size] mean:F1[c] variance:F2[c] weight?:F3[c] bias?:F4[c]", lambda c: c.x.numel,
        eps=REAL, own=FLAG,
    ),
    "channel_sums": Op("a:F1[n,c,*size] b:F2[n,c,*size]", lambda c: c.a.numel),
    "moments": Op("sums:D[2,c]", count=POSITIVE),
    "running_averages": Op("a b c d e f g"),
    "recurrent": Op(
        "x:X[steps,n,rows] weight:X[rows,width] bias?:X[rows] state+:X[n,width]",
        lambda c: c.x.numel and len(c.state) == 1 + (c.mode == "LSTM"), mode=one_of(*MODES),
    ),
}  # fmt: skip
