"""Custom operators, which here are their Python functions with an optional gradient."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.dispatch.overrides import symbolic_call
from rillflow._core.modes import modes
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor
from rillflow.autograd import Function
from rillflow.mock_torch._hints import unchanged
from rillflow.mock_torch._op_namespaces import ops, register


def _check_no_lists(arguments: Sequence[Any], output: Any) -> None:
    """A `Function` does not see tensors in lists, so their gradients would be lost."""

    def needs_grad(tree: Any) -> bool:
        return modes.grad and any(
            isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(tree)
        )

    listed = [x for x in arguments if not isinstance(x, Tensor)]
    if needs_grad(arguments if isinstance(output, list) else listed):
        raise NotImplementedError(
            "custom_op: a registered gradient does not reach through lists of tensors; take them"
            " one by one, and return a tuple"
        )


class CustomOp:
    """Until a gradient is registered, the function's own operators are differentiated."""

    register_fake = register_vmap = staticmethod(unchanged)

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._qualname, self.__name__ = name, name.partition("::")[2]
        self._function, self.default = function, self
        self._kernels: dict[str | None, Callable[..., Any]] = {None: function}
        self._apply: Callable[..., Any] = self._run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.function_modes and (proxy := symbolic_call(self, args, kwargs)) is not None:
            return proxy
        return self._apply(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _custom, (self._qualname,)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if len(self._kernels) == 1:
            return self._kernels[None](*args, **kwargs)
        kinds = [x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        kind = next((x for x in kinds if x != "cpu"), "cpu")
        return self._kernels.get(kind, self._kernels[None])(*args, **kwargs)

    def register_kernel(self, device_types: str | Sequence[str] | None, fn: Any = None, /) -> Any:
        """Give some types of device a function of their own, or with None all the others."""
        if fn is None:
            return lambda fn: self.register_kernel(device_types, fn)
        kinds = [device_types] if isinstance(device_types, str | None) else device_types
        self._kernels.update(dict.fromkeys(kinds, fn))
        return fn

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        signature = inspect.signature(self._function)

        def apply(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            keywords = {"keyword_only_inputs": call.kwargs} if call.kwargs else {}

            def forward(ctx: Any, *inputs: Any) -> Any:
                output = self._run(*inputs, **call.kwargs)
                if setup_context:
                    setup_context(ctx=ctx, inputs=inputs, output=output, **keywords)
                return output

            rules = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            function: Any = type("CustomOp", (Function,), rules)
            output = function.apply(*call.args)
            _check_no_lists(call.args, output)
            return output

        self._apply = apply


def custom_op(name: str, fn: Callable[..., Any] | None = None, /, **hints: object) -> Any:
    """Define the operator "namespace::name". The schema and the like matter only to compilers."""
    namespace, separator, short = name.partition("::")
    if not separator:
        raise ValueError(f"custom_op: name must be like 'namespace::name', got {name!r}")
    if fn is None:
        return lambda fn: custom_op(name, fn)
    register(namespace, short, op := CustomOp(fn, name))
    return op


def register_fake(op: object, func: Any = None, /, **hints: object) -> Any:
    return unchanged(func)


def _custom(op: str | CustomOp) -> CustomOp:
    if isinstance(op, str):
        namespace, _, short = op.partition("::")
        op = getattr(getattr(ops, namespace), short)
    if not isinstance(op, CustomOp):
        raise NotImplementedError(f"only an operator from custom_op takes registrations, got {op}")
    return op


def register_autograd(
    op: str | CustomOp, backward: Callable[..., Any], /, *, setup_context: Any = None
) -> None:
    _custom(op).register_autograd(backward, setup_context=setup_context)


def register_kernel(op: str | CustomOp, device_types: Any, func: Any = None, /) -> Any:
    return _custom(op).register_kernel(device_types, func)
