"""The base class of layers and models."""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

from rillflow._core.hooks import Hooks, RemovableHandle, add_hook
from rillflow._core.modes import is_grad_enabled
from rillflow._tensor.gradients import clear_gradients
from rillflow.nn.modules._backward_hooks import BackwardWatch
from rillflow.nn.modules._last_operation import hook_last_operation, noting_arithmetic
from rillflow.nn.modules._state import Stateful
from rillflow.nn.modules._tree import registration_hooks

__all__ = ["Module"]

_HOOK_TABLES = (
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks",
    "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_backward_pre_hooks",
    "_backward_hooks", "_last_node_hooks",
)  # fmt: skip

_compile: Callable[..., Any]


def _register_compiler(compile: Callable[..., Any]) -> None:
    """Graphs are built on modules, so `Module.compile` is handed its compiler from above."""
    global _compile
    _compile = compile


def _hooks(module: Module, table: str) -> list[tuple[int, Callable[..., Any]]]:
    """The hooks of one kind with their keys: first every module's, then this one's."""
    return [*getattr(_every_module, table).items(), *getattr(module, table).items()]


class Module(Stateful):
    """State around a function. Subclass it, assign its members, and define `forward`.

    >>> class Scale(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.factor = nn.Parameter(flow.tensor(2.0))
    ...
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> Scale()(flow.ones(1)).item()
    2.0
    """

    training: bool
    _forward_pre_hooks: Hooks
    _forward_hooks: Hooks
    _backward_pre_hooks: Hooks
    _backward_hooks: Hooks
    _last_node_hooks: Hooks

    def __init__(self) -> None:
        super().__init__()
        vars(self).update({table: OrderedDict() for table in _HOOK_TABLES}, training=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Module.__init__(self)  # A pickle may predate some of the tables.
        vars(self).update(state)
        if "_last_node_hooks" not in state:  # PyTorch only flags the hooks that these tables hold.
            if vars(self).pop("_is_full_backward_hook", None) is False:
                self._last_node_hooks.update(self._backward_hooks)
            always = self._forward_hooks_always_called
            always.update({key: self._forward_hooks[key] for key in always})

    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hooked = self._forward_hooks or self._forward_pre_hooks or _global_hooks
        if hooked or self._backward_hooks or self._backward_pre_hooks:
            return self._call_with_hooks(args, kwargs)
        return self.forward(*args, **kwargs)

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, called = None, set[int]()
        try:
            args, kwargs = self._run_pre_hooks(args, kwargs)
            watch = self._backward_watch(args)
            args = args if watch is None else watch.inputs(args)
            if self._last_node_hooks or _every_module._last_node_hooks:
                with noting_arithmetic():
                    result = self.forward(*args, **kwargs)
            else:
                result = self.forward(*args, **kwargs)
            result = self._run_post_hooks("_forward_hooks", called, args, kwargs, result)
        except Exception:
            self._run_post_hooks("_forward_hooks_always_called", called, args, kwargs, result)
            raise
        old = dict(_hooks(self, "_last_node_hooks"))
        for key, hook in _hooks(self, "_backward_hooks") if old else ():
            if key in old:  # Programs drop hooks by clearing `_backward_hooks`.
                hook_last_operation(self, result, hook)
        return result if watch is None else watch.output(result)

    def _run_pre_hooks(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        for key, hook in _hooks(self, "_forward_pre_hooks"):
            if key not in self._forward_pre_hooks_with_kwargs:
                if (changed := hook(self, args)) is not None:
                    args = changed if isinstance(changed, tuple) else (changed,)
            elif (changed := hook(self, args, kwargs)) is not None:
                if not (isinstance(changed, tuple) and len(changed) == 2):
                    raise RuntimeError(
                        f"{self._get_name()}: a pre-hook with_kwargs must return None or"
                        f" (args, kwargs), not {changed!r}"
                    )
                args, kwargs = changed
        return args, kwargs

    def _run_post_hooks(
        self, table: str, called: set[int], args: Any, kwargs: dict[str, Any], result: Any
    ) -> Any:
        with_kwargs = dict(_hooks(self, "_forward_hooks_with_kwargs"))
        for key, hook in _hooks(self, table):
            if key not in called:
                called.add(key)
                extra = [kwargs] if key in with_kwargs else []
                if (changed := hook(self, args, *extra, result)) is not None:
                    result = changed
        return result

    def _backward_watch(self, args: tuple[Any, ...]) -> BackwardWatch | None:
        before = [hook for _, hook in _hooks(self, "_backward_pre_hooks")]
        hooks = _hooks(self, "_backward_hooks")
        old = dict(_hooks(self, "_last_node_hooks"))
        after = [hook for key, hook in hooks if key not in old]
        watched = (before or after) and is_grad_enabled()
        return BackwardWatch(self, args, before, after) if watched else None

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. What it returns replaces the arguments."""
        flagged = [self._forward_pre_hooks_with_kwargs] * with_kwargs
        return add_hook(self._forward_pre_hooks, hook, *flagged, prepend=prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. What it returns replaces the output.

        With `always_call`, it runs even if `forward` raises.
        """
        flagged = [self._forward_hooks_with_kwargs] * with_kwargs
        flagged += [self._forward_hooks_always_called] * always_call
        return add_hook(self._forward_hooks, hook, *flagged, prepend=prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_output)` as backward enters. It may replace those gradients."""
        return add_hook(self._backward_pre_hooks, hook, prepend=prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` as backward leaves.

        What it returns replaces `grad_input`.
        """
        return add_hook(self._backward_hooks, hook, prepend=prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """The old form of `register_full_backward_hook`, which sees only the last operation.

        `grad_input` has that operation's operands in PyTorch's order. Where rillflow records the
        operation in another way, reading or replacing `grad_input` raises `NotImplementedError`.
        """
        return add_hook(self._backward_hooks, hook, self._last_node_hooks)

    @property
    def _is_full_backward_hook(self) -> bool | None:
        hooks = self._backward_hooks
        return self._last_node_hooks.keys().isdisjoint(hooks) if hooks else None

    @_is_full_backward_hook.setter
    def _is_full_backward_hook(self, value: bool | None) -> None:
        """Programs reset it to change to the other kind of hook, which needs nothing here."""

    def train(self, mode: bool = True) -> Self:
        """Switch layers such as batch norm and dropout to training, or to evaluation."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or fill them with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def compile(self, **options: Any) -> None:
        """`rillflow.compile` this module's `forward`, in place. Its state dict keeps its keys."""
        vars(self)["forward"] = _compile(self.forward, **options)

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """The settings that the module's repr shows."""
        return ""

    def _child_reprs(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        settings = self.extra_repr().splitlines()
        lines = [*settings, *self._child_reprs()]
        if len(settings) == len(lines) <= 1:
            return f"{self._get_name()}({''.join(settings)})"
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{self._get_name()}(\n{body}\n)"


def _missing_forward(self: Module, *args: Any, **kwargs: Any) -> Any:
    """Compute the module's result. Call the module itself, which also runs its hooks."""
    raise NotImplementedError(f"{type(self).__name__} defines no forward")


Module.forward = _missing_forward  # Assigned, so that subclasses may give it any signature.

_every_module = Module()  # Holds the hooks that run around every call.
_global_hooks: Hooks = OrderedDict()  # All of those in one table, for a call's quick test.


def register_module_forward_pre_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """`register_forward_pre_hook`, on every module there is or will be."""
    return add_hook(_every_module._forward_pre_hooks, hook, _global_hooks)


def register_module_forward_hook(
    hook: Callable[..., Any], *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    """`register_forward_hook`, on every module there is or will be."""
    flagged = [_every_module._forward_hooks_with_kwargs] * with_kwargs
    flagged += [_every_module._forward_hooks_always_called] * always_call
    return add_hook(_every_module._forward_hooks, hook, _global_hooks, *flagged)


def register_module_full_backward_pre_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """`register_full_backward_pre_hook`, on every module there is or will be."""
    return add_hook(_every_module._backward_pre_hooks, hook, _global_hooks)


def register_module_full_backward_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """`register_full_backward_hook`, on every module there is or will be."""
    return add_hook(_every_module._backward_hooks, hook, _global_hooks)


def register_module_backward_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """`register_backward_hook`, on every module there is or will be."""
    tables = _global_hooks, _every_module._last_node_hooks
    return add_hook(_every_module._backward_hooks, hook, *tables)


def register_module_parameter_registration_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """Call `hook(module, name, parameter)` as any module gains one. It may return another."""
    return add_hook(registration_hooks["_parameters"], hook)


def register_module_buffer_registration_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """Call `hook(module, name, buffer)` as any module gains one. It may return another."""
    return add_hook(registration_hooks["_buffers"], hook)


def register_module_module_registration_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """Call `hook(module, name, submodule)` as any module gains one. It may return another."""
    return add_hook(registration_hooks["_modules"], hook)
