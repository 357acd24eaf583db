"""Tensor methods over lists, for those that are one pointwise primitive on floats."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from rillflow._core.dispatch.foreach import at_once, share_a_gpu
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.modes import modes
from rillflow._core.tensor import Tensor
from rillflow._ops.reduce.many_norms import norms_at_once

_SAME_NAMES = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf
    exp expm1 floor frac lerp log log10 log1p log2 maximum minimum mul neg reciprocal rsqrt sigmoid
    sign sin sinh sqrt sub tan tanh trunc"""
_PRIMITIVES = {name: name for name in _SAME_NAMES.split()} | {"copy": "assign", "zero": "assign"}


def _norms(tensors: list[Tensor], ord: Any = 2, **others: Any) -> Sequence[Tensor] | None:
    is_plain = type(ord) in (int, float) and not others and not modes.autocast
    vector = norms_at_once(tensors, ord) if is_plain else None
    return None if vector is None else vector.to(tensors[0].dtype).unbind()


def method_at_once(
    method: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any
) -> Sequence[Tensor] | None:
    """Each tensor's result in a few launches of a GPU, or else None, and then nothing was done.

    An argument that is a list has a tensor for each call.
    """
    operands: list[Any] = [list(x) if isinstance(x, tuple) else x for x in (tensors, *args)]
    if method == "norm" and len(args) + len(kwargs) <= 1:
        return _norms(*operands, **kwargs)
    name, in_place = _PRIMITIVES.get(method.removesuffix("_")), method.endswith("_")
    listed = [x for column in operands if type(column) is list for x in column]
    if name is None or not share_a_gpu(listed) or (modes.autocast and not in_place):
        return None
    dtypes = {x._spec.dtype for x in listed}
    if (len(dtypes) > 1 and name != "assign") or not all(x.is_floating_point for x in dtypes):
        return None
    if name in ("add", "sub") and type(kwargs.get("alpha")) in (int, float):
        operands.append(kwargs.pop("alpha") if name == "add" else -kwargs.pop("alpha"))
        name = "add_scaled"
    elif name.startswith("addc") and len(args) == 2:
        operands.append(kwargs.pop("value", 1))
    elif method == "zero_":
        operands.append(0)
    if kwargs or len(operands) != len((primitive := PRIMITIVES[name]).operand_names):
        return None
    return at_once(primitive, *operands, out=operands[:1] if in_place else ())


class TensorList:
    """Real, dense tensors that stand where one would. A method acts on each, at once if it can.

    Its spec is the first one's.
    """

    is_sparse = False

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self._spec = list(tensors), tensors[0]._spec

    def _apply(self, method: str, *args: Any, **kwargs: Any) -> TensorList:
        given = [x.tensors if type(x) is TensorList else x for x in args]
        if (results := method_at_once(method, self.tensors, *given, **kwargs)) is None:
            columns = [x if type(x) is list else [x] * len(self.tensors) for x in given]
            rows = zip(self.tensors, *columns, strict=True)
            results = [getattr(x, method)(*rest, **kwargs) for x, *rest in rows]
        return TensorList(results)

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._apply, method)

    __neg__ = functools.partialmethod(_apply, "neg")
    __add__ = functools.partialmethod(_apply, "add")
    __mul__ = functools.partialmethod(_apply, "mul")
    __truediv__ = functools.partialmethod(_apply, "div")
