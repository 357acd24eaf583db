"""`compile`: a function's Python runs at every call, and its kernels are deferred and fused."""

from __future__ import annotations

import builtins
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from rillflow._core.autograd.graph import now
from rillflow._core.checks import check_choice, describe
from rillflow._core.compiling import is_in_compiled_function, marked
from rillflow._core.modes import flush, modes, switched
from rillflow._core.storage import layout_lock
from rillflow._transforms import tracing
from rillflow.compiler import _breaks, _report, _session, _weights
from rillflow.compiler._budget import Budget, all_budgets
from rillflow.compiler._code import cache
from rillflow.compiler._stance import current_stance
from rillflow.nn.modules.module import Module

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_BACKENDS = (
    "inductor", "eager", "aot_eager", "aot_eager_decomp_partition", "aot_ts", "cudagraphs",
    "onnxrt", "openxla", "ts", "tvm",
)  # fmt: skip

_WRAPPER = """
def make(__function, __budget, __run):
    def compiled({names}):
        for __ in __budget.skips:
            return __function({names})
        return __run(({names},), {{}})
    return compiled
"""


def _wrapped(function: Callable[..., Any], fullgraph: bool, dynamic: bool | None) -> Any:
    forward, backward, is_first = Budget(dynamic), Budget(dynamic), True

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal is_first
        stance, was_first, is_first = current_stance(), is_first, False
        if stance == "force_eager" or forward.is_paused((*args, *kwargs.values())):
            return function(*args, **kwargs)
        watched = _breaks.watching(function, fullgraph)
        if not _session.may_defer() or (was_first and stance.endswith("then_compile")):
            return watched(*args, **kwargs)
        start = now()
        result = _session.deferring(forward, watched, args, kwargs)
        _session.compile_backward(backward, start)
        return result

    def compiled(*args: Any, **kwargs: Any) -> Any:
        for _ in forward.skips:
            return function(*args, **kwargs) if kwargs else function(*args)
        return run(args, kwargs)

    if names := _plain_parameters(function):
        return marked(_wrapper_factory(names)(function, forward, run), True)
    return marked(compiled, True)


def _plain_parameters(function: Any) -> tuple[str, ...]:
    """The names of a function's parameters, if all are required and none is of a special kind."""
    if not inspect.isfunction(function) or function.__defaults__:
        return ()
    code = function.__code__
    is_variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if is_variadic or code.co_posonlyargcount or code.co_kwonlyargcount:
        return ()
    names = code.co_varnames[: code.co_argcount]
    return names if all(x.isidentifier() and not x.startswith("__") for x in names) else ()


@functools.cache
def _wrapper_factory(names: tuple[str, ...]) -> Callable[..., Any]:
    """Spells out a wrapper's parameters. Packing them would cost a tiny function 4% of its time."""
    source, namespace = _WRAPPER.format(names=", ".join(names)), dict[str, Any]()
    exec(builtins.compile(source, f"{__file__} (wrapper)", "exec"), globals(), namespace)
    return namespace["make"]


class _Compiled(functools.partial[Any]):
    """A compiled module's `forward`, or a compiled method. Unlike a closure, it can be pickled."""

    _arguments: tuple[Any, ...]

    def __new__(
        cls, function: Callable[..., Any], fullgraph: bool, dynamic: bool | None = None
    ) -> _Compiled:
        self = super().__new__(cls, _wrapped(function, fullgraph, dynamic))
        self._arguments = function, fullgraph, dynamic
        for name in "__name__", "__qualname__", "__doc__":
            setattr(self, name, getattr(_forward_of(function), name, "forward"))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, self._arguments

    @property
    def __signature__(self) -> inspect.Signature:
        """Libraries choose a model's arguments by it."""
        return inspect.signature(_forward_of(self._arguments[0]))


def _forward_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.forward if isinstance(function, Module) else function


class CompiledModule(Module):
    """A compiled module. It forwards attributes to the original, as in PyTorch."""

    _orig_mod: Module

    def __init__(self, module: Module, fullgraph: bool, dynamic: bool | None) -> None:
        super().__init__()
        self._orig_mod = module
        vars(self)["forward"] = _Compiled(module, fullgraph, dynamic)

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self._orig_mod.training

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "_orig_mod" or name.startswith("__"):
                raise
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Libraries wrap `forward`, which would call itself if it took the original's place.
        if name in ("_orig_mod", "forward") or "_orig_mod" not in vars(self).get("_modules", ()):
            return super().__setattr__(name, value)
        return setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if name in ("_orig_mod", "forward"):
            return super().__delattr__(name)
        return delattr(self._orig_mod, name)


def _check_options(dynamic: Any, backend: Any, mode: Any, options: Any) -> None:
    if dynamic not in (None, True, False):
        raise TypeError(f"compile: dynamic must be True, False or None, not {describe(dynamic)}")
    if mode is not None and options is not None:
        raise RuntimeError("compile: give mode or options, but not both")
    if mode is not None:
        check_choice("compile: mode", mode, _MODES, RuntimeError)
    if callable(backend):
        warnings.warn("compile: rillflow compiles by itself, and never calls backend", stacklevel=3)
    elif backend is not None:
        check_choice("compile: backend", backend, _BACKENDS, RuntimeError)


def _decorate_class(cls: type, decorator: Callable[[Any], Any]) -> type:
    """Decorate the calls of its instances. It must stay a class, for `super` and `isinstance`."""
    name = "forward" if issubclass(cls, Module) else "__call__"
    if name in dir(cls):
        setattr(cls, name, decorator(getattr(cls, name)))
    return cls


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """A module or function that gives what `model` gives, with its kernels fused.

    Its Python runs once in every call, so state, branches and side effects are as in eager mode.
    `backward` through its results is compiled too. `fullgraph` makes a graph break an error. With
    `dynamic`, a new shape is compiled only once it has come again; if that is False, at once.
    `backend`, `mode` and `options` are hints that do nothing: there is one compiler.

    >>> x = flow.ones(2, requires_grad=True)
    >>> flow.compile(lambda x: (x * x + 1).sum())(x).backward()
    >>> x.grad
    tensor([2., 2.])
    """
    _check_options(dynamic, backend, mode, options)
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, dynamic=dynamic, disable=disable)
    if not callable(model):
        raise TypeError(f"compile: model must be a module or a function, not {describe(model)}")
    if disable:
        return model
    if isinstance(model, Module):
        return CompiledModule(model, fullgraph, dynamic)
    if isinstance(model, type):
        return _decorate_class(model, lambda x: compile(x, fullgraph=fullgraph, dynamic=dynamic))
    if inspect.ismethod(model):  # `deepcopy` must rebind it, and would not copy a function.
        return _Compiled(model, fullgraph, dynamic)
    return functools.wraps(model)(_wrapped(model, fullgraph, dynamic))


def explain(function: Callable[..., Any]) -> Callable[..., _report.Report]:
    """A function that compiles and calls this one, and returns the report of `watch` on that.

    >>> report = flow.compiler.explain(lambda x: (x + x).sum().item() * x.sin())(flow.ones(2))
    >>> report.graph_count, report.break_reasons[0].reason
    (2, 'a value is read')
    """

    def explained(*args: Any, **kwargs: Any) -> _report.Report:
        with _report.watch() as report:
            report.result = compile(function)(*args, **kwargs)
        return report

    return explained


def reset() -> None:
    """Drop all compiled code, and have every compiled function start anew."""
    with layout_lock:
        cache.clear()
        _weights.forget_prepared()
    for budget in list(all_budgets):
        budget.reset()


def graph_break(reason: str = "graph_break() is called") -> None:
    """End the graph here. Under `fullgraph=True` and in an `nn.Graph` that is an error."""
    if tracing.current_tracer() is not None:
        tracing.graph_break(reason)
    if modes.on_graph_break is not None:
        modes.on_graph_break(reason)
    flush(reason)


def disable(
    fn: Callable[..., Any] | None = None, recursive: bool = True, *, reason: str | None = None
) -> Any:
    """Mark a function or a module to run eagerly, with all that it calls. That is a graph break.

    An `nn.Graph` that calls it raises. `recursive` is a hint that does nothing.
    """
    if fn is None:
        return functools.partial(disable, reason=reason)
    if isinstance(fn, Module):
        module = CompiledModule(fn, False, None)
        vars(module)["forward"] = _Disabled(fn, reason)
        return module
    if isinstance(fn, type):
        return _decorate_class(fn, functools.partial(disable, reason=reason))
    disabled = _Disabled(fn, reason)
    return functools.wraps(fn)(lambda *args, **kwargs: disabled(*args, **kwargs))


class _Disabled:
    def __init__(self, function: Callable[..., Any], reason: str | None) -> None:
        name = getattr(function, "__name__", "a function")
        marked(_Disabled.__call__, False)
        self._function = function
        self._reason = f"{name} is marked with compiler.disable" + (
            f" ({reason})" if reason else ""
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        graph_break(self._reason)
        if modes.queue is None:
            return self._function(*args, **kwargs)
        with switched(queue=None, on_graph_break=None):
            return self._function(*args, **kwargs)


def is_exporting() -> bool:
    """Whether this thread is capturing a function for export."""
    return modes.tracer is not None and modes.tracer.kind == "captured"


def is_compiling() -> bool:
    """Whether this thread is in a compiled function, or is tracing a graph or an export."""
    is_traced = tracing.current_tracer() is not None or is_exporting()
    return is_traced or (is_in_compiled_function() and current_stance() != "force_eager")
