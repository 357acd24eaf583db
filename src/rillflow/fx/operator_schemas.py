"""A call's arguments in a normal form."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from rillflow._core import dialect
from rillflow._core.dispatch.operator import FLOW, NAMESPACES, NN
from rillflow.fx import _attributes

__all__ = ["ArgsKwargsPair", "normalize_function", "normalize_module"]

_RECORDED_AS_WRITTEN = """
    adaptive_avg_pool1d avg_pool1d avg_pool2d avg_pool3d bilinear celu_ channel_shuffle conv1d
    conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity elu_
    gelu hardshrink hardtanh_ leaky_relu_ linear logsigmoid native_channel_shuffle one_hot
    pairwise_distance pdist pixel_shuffle pixel_unshuffle prelu relu_ rrelu_
    scaled_dot_product_attention selu_ softplus softshrink threshold_
"""
_NOT_PYTORCHS = ("cudnn_enable", "data_format", "generator", "out")
"""Options that many of our functions have and PyTorch's lack, so their defaults are left out."""
_ALSO_TOP_LEVEL = "group_norm layer_norm mish rms_norm silu"
# Passes that were written for PyTorch look for these functions' options among the keywords. Most
# that are also in the top level, such as `relu`, take no such options there in PyTorch.
_RECORDED_WITH_DEFAULTS = {
    function
    for name, function in NAMESPACES[NN].items()
    if name not in _RECORDED_AS_WRITTEN.split()
    and (NAMESPACES[FLOW].get(name) is not function or name in _ALSO_TOP_LEVEL.split())
} | {NAMESPACES[FLOW][name] for name in ("split", "tensordot")}


class ArgsKwargsPair(NamedTuple):
    """The arguments of a call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _bound(function: Any, args: Any, kwargs: Any) -> inspect.BoundArguments | None:
    """Every parameter's value, if the call fits and each parameter can be given by its name."""
    try:
        call = inspect.signature(function).bind(*args, **(kwargs or {}))
    except (TypeError, ValueError):
        return None
    call.apply_defaults()
    parameters = call.signature.parameters.values()
    if any(x.kind not in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY) for x in parameters):
        return None
    for x in list(parameters)[len(args) :]:
        if x.name in _NOT_PYTORCHS and call.arguments[x.name] is x.default:
            del call.arguments[x.name]
    return call


def _split(call: inspect.BoundArguments, positional: int) -> ArgsKwargsPair:
    items = list(call.arguments.items())
    return ArgsKwargsPair(tuple(x for _, x in items[:positional]), dict(items[positional:]))


def normalize_function(
    target: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    arg_types: Any = None,
    kwarg_types: Any = None,
    normalize_to_only_use_kwargs: bool = False,
) -> ArgsKwargsPair | None:
    """A call's arguments with the defaults filled in, or None if they have no such form.

    The types are hints for choosing among signatures, and a function has only one.
    """
    call = _bound(target, args, kwargs)
    return None if call is None else _split(call, 0 if normalize_to_only_use_kwargs else len(args))


def normalize_module(
    root: Any,
    target: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    normalize_to_only_use_kwargs: bool = False,
) -> ArgsKwargsPair | None:
    """`normalize_function` for the `forward` of the module at a path."""
    forward = _attributes.fetch(root, target).forward
    return normalize_function(forward, args, kwargs, None, None, normalize_to_only_use_kwargs)


def _as_recorded(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ArgsKwargsPair:
    """The arguments that a traced call of an operator gets in its node."""
    if function is NAMESPACES[FLOW]["einsum"] and args[1:] and isinstance(args[1], list | tuple):
        is_equation = isinstance(args[0], str)
        return ArgsKwargsPair((args[0], *args[1], *args[2:]) if is_equation else args, kwargs)
    is_listed = any(function is listed for listed in _RECORDED_WITH_DEFAULTS)
    is_filled = is_listed and not dialect.current().has_oneflow_order
    if not is_filled or (call := _bound(function, args, kwargs)) is None:
        return ArgsKwargsPair(args, kwargs)
    parameters = call.signature.parameters.values()
    for x in parameters:
        if x.kind is x.KEYWORD_ONLY and x.name not in kwargs:
            call.arguments.pop(x.name, None)
    return _split(call, sum(x.default is x.empty and x.kind < x.KEYWORD_ONLY for x in parameters))
