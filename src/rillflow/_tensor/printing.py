"""How tensors print."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rillflow._core.annotations import Tensor
from rillflow._core.batching import all_examples
from rillflow._core.checks import as_int, as_number, check_choice, check_not_negative
from rillflow._core.dialect import own_module
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import bool_, int64
from rillflow._core.modes import settings
from rillflow._core.spec import Layout
from rillflow._ops.creation.data import elements
from rillflow._ops.sparse.parts import named_parts


@dataclasses.dataclass
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {
    "default": _Options(),
    "short": _Options(precision=2, edgeitems=2),
    "full": _Options(threshold=math.inf),
}
_options = _Options()


@operator(FLOW)
def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose the digits shown, the size above which only the edges are, and the line width.

    A `profile` ("default", "short" or "full") resets the options first.
    """
    if profile is not None:
        check_choice("profile", profile, _PROFILES)
    given = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "linewidth": linewidth,
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name, value in changes.items():
        changes[name] = (as_number if name == "threshold" else as_int)(name, value)
        check_not_negative(name, changes[name], ValueError)
    vars(_options).update(vars(_PROFILES[profile]) if profile else {}, sci_mode=sci_mode, **changes)


def get_printoptions() -> dict[str, Any]:
    """The options, as keywords for `set_printoptions`."""
    return dataclasses.asdict(_options)


@contextlib.contextmanager
def printoptions(**options: Any) -> Iterator[None]:
    """`set_printoptions`, for the length of a block."""
    before = get_printoptions()
    set_printoptions(**options)
    try:
        yield
    finally:
        set_printoptions(**before)


def _formatter(values: np.ndarray) -> tuple[Callable[[float], str], int]:
    """One notation for all these real numbers, and the width that they are padded to."""
    if values.dtype.kind in "biu":
        return str, max(len(str(value)) for value in values.tolist())
    telling = values[np.isfinite(values) & (values != 0)].astype(np.float64)
    whole = bool((telling == np.ceil(telling)).all())
    scientific = _options.sci_mode if telling.size else False
    if scientific is None:
        low, high = np.abs(telling).min().item(), np.abs(telling).max().item()
        scientific = high > 1000 * low or high > 1e8 or low < 1e-4

    def text(value: float) -> str:
        if scientific:
            return f"{value:.{_options.precision}e}"
        return f"{value:#.0f}" if whole else f"{value:.{_options.precision}f}"

    return text, max((len(text(value)) for value in telling.tolist()), default=1)


def _cells(values: np.ndarray) -> tuple[Callable[[complex], str], int]:
    real, width = _formatter(values.real)
    if values.dtype.kind != "c":
        return lambda value: real(value).rjust(width), width
    imaginary, more = _formatter(values.imag)

    def cell(value: complex) -> str:
        tail = imaginary(value.imag)
        return f"{real(value.real).rjust(width)}{'' if tail[0] == '-' else '+'}{tail}j"

    return cell, width + more + 1


def _body(array: np.ndarray, margin: int) -> str:
    edge = _options.edgeitems if array.size > _options.threshold else max(array.shape, default=0)
    cut = [size > 2 * edge for size in array.shape]
    for dim, size in enumerate(array.shape):
        if cut[dim]:
            # Unlike `take`, indexing does not first copy all of an expanded array.
            index: Any = (*[slice(None)] * dim, [*range(edge), *range(size - edge, size)])
            array = array[index]
    if array.dtype.kind not in "biuc" and array.itemsize < 4:
        array = array.astype(np.float32)
    cell, width = _cells(array.ravel()) if array.size else (str, 1)

    def nested(part: np.ndarray, dim: int) -> str:
        indent = margin + dim
        if part.ndim > 1:
            items, separator = [nested(row, dim + 1) for row in part], "," + "\n" * (part.ndim - 1)
        else:
            items, separator = [cell(value) for value in part.tolist()], ",\n"
        if cut[dim]:
            items.insert(edge, "..." if part.ndim > 1 else " ...")
        if part.ndim == 1:
            fit = max(1, (_options.linewidth - indent) // (width + 2))
            items = [", ".join(items[i : i + fit]) for i in range(0, len(items), fit)]
        return "[" + (separator + " " * (indent + 1)).join(items) + "]"

    return nested(array, 0) if array.ndim else cell(array.item())


def _has_no_values(input: Tensor) -> bool:
    return input.is_meta or input.is_lazy


def _sparse_body(input: Tensor, margin: int) -> str:
    def field(name: str, part: Tensor) -> str:
        shown = _body(elements(part), margin + len(f"{name}=tensor(")) if part.numel() else None
        return f"{name}=tensor({shown or f'[], size={part._spec.shape}'})"

    parts = named_parts(input).items()
    fields = [f"{name}={x!r}" if x._spec.kind else field(name, x) for name, x in parts]
    return f",\n{' ' * margin}".join([*fields, f"size={input._spec.shape}, nnz={input._nnz()}"])


def values_text(input: Tensor, indent: int) -> str:
    """The elements as `repr` shows them, if they start in the column `indent`."""
    return _body(elements(input), indent) if input.numel() else "[]"


def _remarks(input: Tensor) -> list[str]:
    default, shown = settings.default_dtype, input.numel() and not _has_no_values(input)
    remarks = [] if input.is_cpu or input.device._kind else [f"device='{input.device}'"]
    remarks += input._spec.repr_fields(input)
    if _has_no_values(input) or (not shown and input.ndim != 1):
        remarks.append(f"size={input._spec.shape}")
    if input.dtype not in ((default, default.to_complex(), int64, bool_) if shown else (default,)):
        remarks.append(f"dtype={input.dtype}")
    if input.layout is not Layout.strided:
        remarks.append(f"layout={input.layout}")
    if input.requires_grad:
        remarks.append("requires_grad=True" if input.is_leaf else f"grad_fn={input.grad_fn}")
    return remarks


@operator(METHOD)
def __repr__(input: Tensor) -> str:
    if (axes := input._spec.axes) and input.layout is Layout.strided:
        return f"batched({all_examples(input.detach())!r}, batch_dims={len(axes)})"
    is_plain = own_module(type(input)).partition(".")[0] == "rillflow"
    text = "tensor(" if is_plain else f"{type(input).__name__}("
    margin = len(text)
    if _has_no_values(input):
        text += "..."
    elif input.layout is not Layout.strided:
        text += _sparse_body(input, margin)
    else:
        text += values_text(input, margin)
    for remark in _remarks(input):
        fits = len(text.rpartition("\n")[2]) + len(remark) + 4 <= _options.linewidth
        text += (", " if fits else ",\n" + " " * margin) + remark
    return f"Parameter({text}))" if getattr(input, "_is_param", False) else text + ")"


@operator(METHOD)
def __format__(input: Tensor, format_spec: str) -> str:
    if not (input.ndim or input.is_meta or input._spec.axes):
        return format(input.item(), format_spec)
    if format_spec:
        raise TypeError(
            f"{format_spec!r} suits only a 0-d tensor with a value, got shape {input._spec.shape}"
        )
    return str(input)
