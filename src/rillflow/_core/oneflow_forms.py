"""OneFlow's order and defaults of arguments, for a function whose own signature is PyTorch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from rillflow._core import dialect

F = TypeVar("F", bound=Callable[..., Any])
Arguments = tuple[Sequence[Any], dict[str, Any]]


def oneflow_form(
    after: str = "", order: str = "", /, renamed: Mapping[str, str] = {}, **defaults: Any
) -> Callable[[F], F]:
    """Have a function take OneFlow's arguments in that dialect.

    `order` names the positional ones that follow the parameter `after`. A call with more of them
    than that can only be in PyTorch's form. `renamed` maps OneFlow's keywords to the function's.
    """

    def decorate(function: F) -> F:
        own = function.__code__.co_varnames[: function.__code__.co_argcount]
        shared, names = own.index(after) + 1 if after else len(own), order.split()

        def translate(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
            if not dialect.current().has_oneflow_order or len(args) > shared + len(names):
                return args, kwargs
            named: dict[str, Any] = {}
            for key, value in (*zip(names, args[shared:], strict=False), *kwargs.items()):
                if (key := renamed.get(key, key)) in named:
                    raise TypeError(f"{key} was given twice")
                named[key] = value
            args = args[:shared]
            return args, {k: v for k, v in defaults.items() if k not in own[: len(args)]} | named

        def either(*args: Any, **kwargs: Any) -> Any:
            own_args, own_kwargs = translate(args, kwargs)
            return function(*own_args, **own_kwargs)

        functools.update_wrapper(either, function)
        either.__kwdefaults__ = function.__kwdefaults__  # `operator` looks for `out` there.
        vars(either)["_translate"] = translate
        return cast(F, either)

    return decorate


def own_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments:
    """A call's arguments as the function's own signature has them."""
    translate = getattr(function, "_translate", None)
    return translate(args, kwargs) if translate else (args, kwargs)
