"""`trace`. A traced module runs a captured program where that holds, and otherwise its Python."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rillflow._core.callers import _NOT_THE_USERS
from rillflow._core.checks import describe
from rillflow._core.dispatch.overrides import PLAIN_TENSORS, has_mode
from rillflow._core.modes import modes, switched
from rillflow._core.pytree import tree_leaves, tree_map
from rillflow._core.tensor import Tensor
from rillflow.export._capture.decisions import CaptureError
from rillflow.export._capture.dims import Dim, Marks
from rillflow.export._capture.verification import _is_repeatable
from rillflow.export._saved.capturing import captured
from rillflow.export._saved.data import Unsavable
from rillflow.export._saved.exported import holder
from rillflow.export._saved.methods import Case, Method
from rillflow.export._saved.modules import attributes_of, walk
from rillflow.export._saved.runner import Misfit, Runner
from rillflow.export._saved.wrapping import Wrapper, parameter_names
from rillflow.jit._script import ScriptModule
from rillflow.jit._snapshot import snapshot
from rillflow.jit._tracing_state import TracingCheckError, tracing
from rillflow.nn.modules.module import Module


def _copied(tree: Any) -> Any:
    def copied(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        with switched(grad=True):  # The result is no leaf, so the function may write to it.
            return x.clone()

    return tree_map(copied, tree)


def _detached(tree: Any) -> Any:
    return tree_map(
        lambda x: (
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
        ),
        tree,
    )


@contextlib.contextmanager
def _training_only(parts: Mapping[str, Module], paths: frozenset[str]) -> Iterator[None]:
    changed = {x: x.training for path, x in parts.items() if x.training != (path in paths)}
    try:
        for module, was in changed.items():
            module.training = not was
        yield
    finally:
        for module, was in changed.items():
            module.training = was


@dataclass(eq=False)
class _Trace:
    """One method's examples, and its program or the error that its capture gave."""

    name: str
    function: Callable[..., Any] | None
    """None for a method of the module."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: Method
    outline: list[tuple[Any, ...]] = field(default_factory=list)
    autocast: Any = None

    def python(self, root: Module) -> Callable[..., Any]:
        if self.function is not None:
            return self.function
        return root if self.name == "forward" else getattr(root, self.name)

    def capture(self, root: Module, training: frozenset[str]) -> Runner | str:
        """Every size may vary, unless the code fixes it. If that fails, none does."""
        inputs = [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]
        varying: list[Marks] = [dict.fromkeys(range(x.ndim), Dim.AUTO) for x in inputs]
        cause = None
        with tracing(), _training_only(walk(root)[0], training), switched(autocast=self.autocast):
            for marks in varying, [Marks()] * len(inputs):
                try:
                    runner = captured(self.python(root), self.args, self.kwargs, marks=marks)
                except Exception as error:  # The Python has run, so the fault is no user's.
                    cause = explained(error)
                    continue
                if any(x._backward_hooks or x._backward_pre_hooks for x in root.modules()):
                    runner.lost_gradient = "a module that has a backward hook"
                if cause:
                    pairs = zip(runner.program.input_names, inputs, strict=True)
                    sizes = (f"{name}_{dim}" for name, x in pairs for dim in range(x.ndim))
                    runner.program.fixed = dict.fromkeys(sizes, cause)
                return runner
        return str(cause)


def explained(error: Exception) -> str:
    if isinstance(error, CaptureError):
        return str(error)
    frames = [
        x
        for x in traceback.extract_tb(error.__traceback__)
        if not x.filename.startswith(_NOT_THE_USERS)
    ]
    place = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"the capture met {type(error).__name__}: {error}{place}"


def _hooks(x: Module) -> tuple[int, ...]:
    return *x._forward_pre_hooks, *x._forward_hooks, *x._backward_pre_hooks, *x._backward_hooks


@dataclass(eq=False)
class _Identity:
    tensor: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.tensor is other.tensor


def _setting(x: Any) -> Any:
    """A value that is equal for as long as an attribute stays the same."""
    if x is None or isinstance(x, int | float | str):
        return x
    if isinstance(x, tuple | list):
        return list(map(_setting, x))
    return _Identity(x) if isinstance(x, Tensor) else type(x)


def _outline(parts: Mapping[str, Module]) -> list[tuple[Any, ...]]:
    """What a program relies on, apart from the tensors' shapes."""
    return [
        (
            path,
            type(x),
            _hooks(x),
            tuple([name for name, p in x._parameters.items() if p is not None]),
            tuple([name for name, b in x._buffers.items() if b is not None]),
            {name: _setting(value) for name, value in attributes_of(x)},
        )
        for path, x in parts.items()
    ]


def _is_ordinary(arguments: Any) -> bool:
    """Whether no other tracer, mode or kind of tensor expects to see the function's own calls."""
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, Tensor))
    is_plain = all(type(x) in PLAIN_TENSORS and not x._spec.kind for x in tensors)
    return is_plain and modes.tracer is None and not has_mode()


class TopLevelTracedModule(Wrapper, ScriptModule):
    """What `trace` gives for a module.

    `eval()` takes effect, but `train()` does not reach a layer that was traced in evaluation mode.
    """

    def __init__(self, inner: Module, traces: dict[str, _Trace]) -> None:
        super().__init__(inner, {name: one.method for name, one in traces.items()})
        vars(self)["_traces"] = traces

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("_inner")
        if inner is not None and name != "forward" and name in dict(attributes_of(inner)):
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """The examples follow `to`, since a later capture needs them."""
        for one in self._traces.values():
            one.args, one.kwargs = tree_map(
                lambda x: fn(x.detach()) if isinstance(x, Tensor) else x, (one.args, one.kwargs)
            )
        return super()._apply(fn, *args, **kwargs)

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        method, one = self._method(name), self._traces[name]
        parts, members = walk(self._inner)
        training = frozenset(
            [path for path in method.watched if path in parts and parts[path].training]
        )
        with contextlib.suppress(TypeError):
            bound, count = method.bind(args, kwargs), len(one.args)
            args, kwargs = tuple(bound.values())[:count], dict(list(bound.items())[count:])
        body = method.bodies.get(Case(training))
        if (
            isinstance(body, Runner)
            and not (body.lost_gradient and modes.grad)
            and modes.autocast == one.autocast
            and _outline(parts) == one.outline
            and _is_ordinary((args, kwargs))
        ):
            with contextlib.suppress(Misfit):
                return body(members, args, kwargs)
        with tracing(), _training_only(parts, training):
            return one.python(self._inner)(*args, **kwargs)

    def _for_saving(self) -> dict[str, Method]:
        """Each method as it runs now, and as it does after `train()` and `eval()`."""
        (parts, members), methods = walk(self._inner), {}
        for name, one in self._traces.items():
            watched = [path for path in one.method.watched if path in parts]
            method = methods[name] = Method(one.method.parameters, watched=watched)
            now = frozenset(path for path in watched if parts[path].training)
            for training in dict.fromkeys([now, frozenset(watched), frozenset[str]()]):
                body = one.method.bodies.get(Case(training))
                if not (
                    isinstance(body, Runner)
                    and _outline(parts) == one.outline
                    and body.suits(members)
                ):
                    body = one.capture(self._inner, training)
                if isinstance(body, str) and training == now:
                    raise Unsavable(f"{name} cannot be saved as a program: {body}")
                method.bodies[Case(training)] = body
        return methods


class ScriptFunction:
    """What `trace` gives for a function."""

    def __init__(self, module: TopLevelTracedModule) -> None:
        self._module, self.name = module, module.original_name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module._run("forward", *args, **kwargs)

    @property
    def code(self) -> str:
        """Its steps, as text."""
        return self._module.code

    graph = code

    def save(self, f: Any, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
        """See `jit.save`."""
        self._module.save(f, _extra_files)


def _arguments(given: Any, by_keyword: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if by_keyword and not isinstance(given, Mapping):
        raise TypeError(f"trace: keyword examples must be a dict, not {describe(given)}")
    if by_keyword:
        return (), dict(given)
    return tuple(given) if isinstance(given, tuple | list) else (given,), {}


def _listed(cases: Any) -> list[Any]:
    return [] if cases is None else list(cases)


def _agree(a: Any, b: Any, tolerance: float) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b)
    if a.shape != b.shape or a.dtype is not b.dtype:
        return False
    if not (a.is_floating_point() or a.is_complex()) or not a.numel():
        return a.equal(b)
    share = max(tolerance, 2e-2 * a.dtype._is_half)
    a, b = a._upcast(), b._upcast()
    return a.allclose(b, share, share * b.abs().nan_to_num(0, 0, 0).max().item(), equal_nan=True)


def _check(one: _Trace, root: Module, cases: Sequence[Any], tolerance: float) -> None:
    """Hold the program against the Python, unless it draws random numbers or changes state."""
    (body,) = one.method.bodies.values()
    if not isinstance(body, Runner) or not _is_repeatable(body.program):
        return
    for args, kwargs in cases:
        with switched(grad=False), tracing():
            expected = tree_leaves(one.python(root)(*_copied(args), **_copied(kwargs)))
            try:
                results = tree_leaves(body(walk(root)[1], _copied(args), _copied(kwargs)))
            except Misfit:  # The Python will run for such arguments.
                continue
        agree = functools.partial(_agree, tolerance=tolerance)
        if len(results) != len(expected) or not all(map(agree, results, expected)):
            raise TracingCheckError(
                f"trace: the program of {one.name} differs from its Python, which may keep state or"
                " draw random numbers of its own; pass check_trace=False to keep the program"
            )


def _traced(
    root: Module,
    function: Callable[..., Any] | None,
    examples: Mapping[str, Any],
    by_keyword: bool,
    checks: Sequence[Mapping[str, Any]] | None,
    tolerance: float,
) -> TopLevelTracedModule:
    """`checks` are further examples by method. With None, nothing is checked."""
    traces = {}
    for name, given in examples.items():
        args, kwargs = _arguments(given, by_keyword)
        one = traces[name] = _Trace(name, function, _detached(args), _detached(kwargs), Method([]))
        one.method.parameters = parameter_names(one.python(root), args, kwargs)
        with tracing():  # It raises the user's own errors, and sizes lazy layers.
            one.python(root)(*args, **kwargs)
    parts = walk(root := snapshot(root))[0]
    for name, one in traces.items():
        one.autocast = modes.autocast
        one.method.watched = [path for path, module in parts.items() if module.training]
        training = frozenset(one.method.watched)
        one.method.bodies[Case(training)] = one.capture(root, training)
        if checks is not None:
            more = [_arguments(x[name], by_keyword) for x in checks if name in x]
            _check(one, root, more or [(one.args, one.kwargs)], tolerance)
    for one in traces.values():  # The Python may have changed attributes, such as a cache.
        one.outline = _outline(parts)
    return TopLevelTracedModule(root, traces)


def trace_module(
    mod: Module,
    inputs: Mapping[str, Any],
    optimize: bool | None = None,
    check_trace: bool = True,
    check_inputs: Sequence[Mapping[str, Any]] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    *,
    example_inputs_is_kwarg: bool = False,
    _store_inputs: bool = True,
) -> TopLevelTracedModule:
    """`trace` for several methods. `inputs` has each one's examples, by its name."""
    if not isinstance(mod, Module) or not isinstance(inputs, Mapping):
        raise TypeError(
            f"trace_module: needs a module and a dict of examples, not {describe(mod)} and"
            f" {describe(inputs)}"
        )
    checks = _listed(check_inputs) if check_trace else None
    return _traced(mod, None, inputs, example_inputs_is_kwarg, checks, check_tolerance)


def trace(
    func: Any,
    example_inputs: Any = None,
    optimize: bool | None = None,
    check_trace: bool = True,
    check_inputs: Sequence[Any] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    *,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
    _store_inputs: bool = True,
) -> Any:
    """Capture a module or a function, for `save`. The result shares the module's tensors.

    It is right at other sizes and on other branches: where the program does not hold, the Python
    runs. `check_trace` compares the two on `check_inputs`, or on the examples. Lists and dicts
    among the results are always safe, so `strict` changes nothing; nor does the hint `optimize`.

    >>> traced = flow.jit.trace(lambda x: x if len(x) > 1 else -x, flow.ones(2))
    >>> traced(flow.ones(1))
    tensor([-1.])
    """
    if not callable(func) or isinstance(func, type):
        raise TypeError(f"trace: func must be a module or a function, not {describe(func)}")
    if isinstance(func, Wrapper | ScriptFunction) or modes.tracer is not None:
        return func
    if (by_keyword := example_kwarg_inputs is not None) == (example_inputs is not None):
        raise RuntimeError("trace: give either example_inputs or example_kwarg_inputs")
    examples = {"forward": example_kwarg_inputs if by_keyword else example_inputs}
    checks = [{"forward": x} for x in _listed(check_inputs)] if check_trace else None
    owner = getattr(func, "__self__", func)
    if isinstance(owner, Module) and (owner is func or func.__name__ == "forward"):
        return _traced(owner, None, examples, by_keyword, checks, check_tolerance)
    if isinstance(owner, Module):
        raise AttributeError(f"trace: for the method {func.__name__}, use jit.trace_module")
    return ScriptFunction(
        _traced(holder(func), func, examples, by_keyword, checks, check_tolerance)
    )
