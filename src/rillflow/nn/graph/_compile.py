"""`compile`: a function or a module as one compiled node, in an otherwise eager program."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rillflow._core import history
from rillflow._core.checks import describe
from rillflow._core.modes import modes
from rillflow._core.nests import leaves_of
from rillflow._core.operator import named
from rillflow._core.tensor import Tensor
from rillflow._graph.differentiation import Differentiable
from rillflow._graph.executor import Arena
from rillflow._graph.python_state import Snapshot, identities
from rillflow._graph.recording import Recording
from rillflow._graph.signature import signature
from rillflow._graph.tracer import Untraceable, give_up
from rillflow.nn.graph._watching import watching_modules
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import is_lazy

_MOST_VERSIONS = 32


class _Compiled:
    def __init__(self, function: Callable[..., Any], must_trace: bool) -> None:
        self._function, self._must_trace = function, must_trace
        owner = getattr(function, "__self__", function)
        self._roots = [owner] if isinstance(owner, Module) else []
        self._versions: dict[Hashable, list[tuple[Recording, Differentiable]]] = {}
        self._eager: set[Hashable] = set()
        self._left_behind: set[Hashable] = set()
        self._arena, self._traces = Arena(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self._function, self._must_trace)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.tracer is not None or modes.anomaly or modes.saved_hooks:
            return self._function(*args, **kwargs)
        tensors: list[Tensor] = []
        key: Hashable = None
        try:
            key = signature((args, kwargs), tensors), modes.grad, modes.autocast
            found = None if key in self._eager else self._version(key, (args, kwargs), tensors)
        except Untraceable as error:
            if self._must_trace:
                raise error.__cause__ or named(error, "compile") from None
            reason = str(error)
        else:
            return self._function(*args, **kwargs) if found is None else found[0](tensors, found[1])
        result = self._function(*args, **kwargs)  # A fault of the function's own comes out here.
        if not self._eager:
            warnings.warn(f"compile: running eagerly, since {reason}", stacklevel=2)
        self._eager.add(key if self._traces < _MOST_VERSIONS else None)  # Keys may never end.
        return result

    def _version(
        self, key: Hashable, arguments: Any, tensors: Sequence[Tensor]
    ) -> tuple[Differentiable, list[Any]] | None:
        for earlier, known in self._versions.get(key, ()):
            if (numbers := earlier.numbers()) is not None:
                return None if earlier.has_aliases(tensors) else (known, numbers)
        if any(is_lazy(x) for root in self._roots for x in root.parameters()):
            return None  # This call gives them their shapes.
        self._drop_obsolete_versions()
        if self._traces >= _MOST_VERSIONS:
            give_up(f"the function has been traced {_MOST_VERSIONS} times, for ever other input")
        self._traces += 1
        recording, snapshot = Recording(), Snapshot()
        try:
            function = self._compiled(recording, snapshot, arguments, tensors)
        except BaseException:
            snapshot.restore()
            raise
        if function is None:  # The first time, it may only be filling a cache.
            snapshot.restore()
            if key in self._left_behind:
                give_up("the function keeps some of its tensors, and a replay would not")
            self._left_behind.add(key)
            return None
        self._versions.setdefault(key, []).insert(0, (recording, function))
        if recording.has_aliases(tensors):
            snapshot.restore()
            return None
        return function, recording.tape.values

    def _drop_obsolete_versions(self) -> None:
        """They would keep the memory of parameters that are gone."""
        for key, versions in list(self._versions.items()):
            self._versions[key] = [pair for pair in versions if not pair[0].is_obsolete]

    def _compiled(
        self, recording: Recording, snapshot: Snapshot, arguments: Any, tensors: Sequence[Tensor]
    ) -> Differentiable | None:
        """None if the function keeps some of its tensors."""
        snapshot.take_variables(self._function)
        for leaf in leaves_of(arguments):
            snapshot.take(leaf)
        watching = watching_modules(
            recording, self._roots, follows_mode=True, may_assign=False, snapshot=snapshot
        )
        try:
            with recording.tracing(tensors), watching:
                function = self._trace(recording, arguments, tensors)
        except Untraceable:
            raise
        except Exception as error:
            raise Untraceable(f"tracing failed: {error}") from error
        if recording.left_tensors_behind:
            recording.abandon(tensors)
            return None
        function.compile(self._arena)
        return function

    def _trace(
        self, recording: Recording, arguments: Any, tensors: Sequence[Tensor]
    ) -> Differentiable:
        recording.tracer.shows_values, start = True, history.now()
        (args, kwargs), stand_ins = recording.arguments((arguments, tensors), tensors)
        before = signature((args, kwargs), list(stand_ins))
        results = recording.returns(self._function(*args, **kwargs))
        if signature((args, kwargs), list(stand_ins)) != before:
            give_up("a list or dict among the arguments must not be changed")
        recording.tracer.tape.apply(identities(self._function, (Tensor, Module)), fixed=True)
        for stand_in, tensor in zip(stand_ins, tensors, strict=True):
            if stand_in.requires_grad != tensor.requires_grad or _has_hooks(stand_in):
                give_up("an argument must not be given a hook or another requires_grad")
        return Differentiable(recording, stand_ins, results, start)


def _has_hooks(leaf: Tensor) -> bool:
    return leaf.requires_grad and bool(leaf._leaf_state().hooks)


class CompiledModule(Module):
    """A module whose calls are compiled. Its attributes show through, as in PyTorch."""

    _orig_mod: Module

    def __init__(self, module: Module, must_trace: bool) -> None:
        super().__init__()
        self._orig_mod, self.training = module, module.training
        vars(self)["forward"] = _Compiled(module, must_trace)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "_orig_mod" or name.startswith("__"):
                raise
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_orig_mod", "training") or "_orig_mod" not in vars(self).get("_modules", ()):
            return super().__setattr__(name, value)
        return setattr(self._orig_mod, name, value)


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
    """A module or function that is traced at its first call, and whose backward is compiled too.

    It is traced again for other shapes or other arguments that are not tensors, and when grad
    mode, autocast, or a module's `training` or members change. Other Python state is frozen. What
    cannot be traced runs eagerly, with one warning; with `fullgraph` it is an error. `dynamic`,
    `backend`, `mode` and `options` are hints that do nothing.

    >>> x = flow.ones(2, requires_grad=True)
    >>> flow.compile(lambda x: (x * x + 1).sum())(x).backward()
    >>> x.grad
    tensor([2., 2.])
    """
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, disable=disable)
    if not callable(model):
        raise TypeError(f"compile: model must be a module or a function, not {describe(model)}")
    if disable:
        return model
    if isinstance(model, Module):
        return CompiledModule(model, fullgraph)
    compiled = _Compiled(model, fullgraph)
    if inspect.ismethod(model):  # A copy of its module must get a copy of this.
        return compiled
    return functools.wraps(model)(lambda *args, **kwargs: compiled(*args, **kwargs))


def disable(fn: Callable[..., Any] | None = None, recursive: bool = True) -> Any:
    """Mark a function that must not be traced. A compiled function that calls it runs eagerly."""
    if fn is None:
        return disable

    @functools.wraps(fn)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        if modes.tracer is not None:
            give_up(f"{getattr(fn, '__name__', 'a function')} is marked with compiler.disable")
        return fn(*args, **kwargs)

    return eagerly


def is_compiling() -> bool:
    """Whether this thread is tracing a graph."""
    return modes.tracer is not None
