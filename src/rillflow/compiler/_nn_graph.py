"""`nn.Graph`."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import textwrap
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from rillflow import _lazy
from rillflow._comm import world
from rillflow._core import dialect
from rillflow._core.checks import as_int, as_ints, check_positive, describe
from rillflow._core.dispatch import overrides
from rillflow._core.dispatch.errors import named
from rillflow._core.modes import refuse_capture, settings
from rillflow._core.pytree import tree_flatten
from rillflow._core.tensor import Tensor
from rillflow._distributed.planning.survey import Choices
from rillflow._graph.executable import Workspace
from rillflow._transforms.tracing import GraphBreak, current_tracer, graph_break
from rillflow.amp.grad_scaler import GradScaler
from rillflow.compiler._auto_parallel import AutoParallel, ShardingPlan
from rillflow.compiler._config import GraphConfig, GraphModule
from rillflow.compiler._python_state import Snapshot
from rillflow.compiler._schedules import OwnSchedule
from rillflow.compiler._signature import signature
from rillflow.compiler._step import Step
from rillflow.compiler._training import Training
from rillflow.nn.modules.module import Module
from rillflow.optim.lr_scheduler import ReduceLROnPlateau
from rillflow.optim.optimizer import Optimizer

_STACK_OPTIONS = {"max_py_stack_depth", "only_user_py_stack", "op_repr_with_py_stack"}

_NOT_COPIED = ("_steps", "_arena", "_examples", "sharding_plan")
_SAVED_GRAPHS = "rillflow.export._saved.graphs"
_MOST_AXES, _MOST_RANKS = 3, 2**16

_counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class Graph:
    """A step that is traced once, optimised, and then replayed. It shares its modules' tensors.

    Subclass it, assign modules, and define `build`. With an optimizer, `build` calls `backward()`,
    and each call also clips, updates and steps the schedule. Inputs of a new shape are traced
    again. So are modules whose numbers or flags have changed. Whether each module trains is fixed
    at the first call, and so is other Python state.

    >>> class Train(nn.Graph):
    ...     def __init__(self, model):
    ...         super().__init__()
    ...         self.model = model
    ...         self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.25))
    ...
    ...     def build(self, x):
    ...         loss = self.model(x).square().sum()
    ...         loss.backward()
    ...         return loss
    >>> layer = nn.Linear(1, 1, bias=False)
    >>> layer.weight.data = flow.ones(1, 1)
    >>> step = Train(layer)
    >>> [step(flow.ones(1)).item() for _ in range(3)]
    [1.0, 0.25, 0.0625]
    """

    _most_steps: ClassVar[int] = 16
    sharding_plan: ShardingPlan | None = None
    """What automatic parallelism chose at the latest compilation."""

    def __init__(
        self,
        *,
        enable_get_runtime_state_dict: bool = False,
        debug_v_level: int = -1,
        debug_ranks: int | Sequence[int] | None = None,
        **debug_stack_options: Any,
    ) -> None:
        """The options that start with `debug_` are those of `debug`. The first is only a hint."""
        kind = type(self).__name__
        self._name = f"{kind}_{next(_counts[kind])}"
        self.config = GraphConfig()
        self._optimizers: list[Optimizer] = []
        self._schedules: list[Any] = []
        self._scaler: GradScaler | None = None
        self._steps: collections.OrderedDict[Hashable, Step] = collections.OrderedDict()
        self._modes: dict[Module, bool] = {}
        self._arena: Workspace = {}
        self._examples: dict[Hashable, Any] = {}
        self._verbosity = -1
        if debug_v_level != -1 or debug_stack_options:
            options = {name.removeprefix("debug_"): x for name, x in debug_stack_options.items()}
            Graph.debug(self, debug_v_level, ranks=debug_ranks, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor | Optimizer):
            way = "put it in a module" if isinstance(value, Tensor) else "use add_optimizer()"
            raise AttributeError(f"nn.Graph: {name} cannot be {describe(value)}; {way}")
        if isinstance(value, Module):
            self._check_initialised()
            self._steps.clear()
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has its own modules and optimizers, and is compiled again at its first call."""
        modules = [x for root in self._modules.values() for x in root.modules()]
        known = {x: GraphModule._known[x] for x in modules if x in GraphModule._known}
        return vars(self) | {"_module_settings": known} | dict.fromkeys(_NOT_COPIED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        GraphModule._known.update(state.pop("_module_settings"))
        vars(self).update(state, _steps=collections.OrderedDict(), _arena={}, _examples={})

    def _check_initialised(self) -> None:
        if "_steps" not in vars(self):
            kind = type(self).__name__
            raise AttributeError(f"nn.Graph: {kind} must call super().__init__() first")

    @property
    def _modules(self) -> dict[str, Module]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}

    @property
    def name(self) -> str:
        """The class's name, and a number."""
        return self._name

    @property
    def training(self) -> bool:
        """Whether the graph has an optimizer."""
        return bool(self._optimizers)

    @property
    def is_compiled(self) -> bool:
        """Whether it has been traced for some input."""
        return bool(self._steps)

    build: Callable[..., Any]

    def add_optimizer(
        self, optim: Optimizer, *, lr_sch: Any = None, is_sparse: bool = False
    ) -> None:
        """End each call with a step of the optimizer and its schedule. `is_sparse` is a hint."""
        self._check_initialised()
        if not isinstance(optim, Optimizer):
            raise TypeError(f"add_optimizer: optim must be an Optimizer, not {describe(optim)}")
        if lr_sch is not None and getattr(lr_sch, "optimizer", None) is not optim:
            raise ValueError("add_optimizer: lr_sch must be a schedule of the same optimizer")
        if isinstance(lr_sch, ReduceLROnPlateau):
            raise TypeError("add_optimizer: ReduceLROnPlateau needs a metric, so step it yourself")
        if optim in self._optimizers:
            raise ValueError("add_optimizer: the graph has this optimizer already")
        self._optimizers.append(optim)
        self.config.training = True
        if lr_sch is not None:
            is_shared = dialect.current().graph_steps_schedule
            self._schedules.append(lr_sch if is_shared else OwnSchedule(lr_sch))
        self._steps.clear()

    def set_grad_scaler(self, grad_scaler: GradScaler | None = None) -> None:
        """Scale the loss, and skip the updates whose gradients overflow."""
        if not isinstance(grad_scaler, GradScaler | None):
            raise TypeError(f"set_grad_scaler: expected a GradScaler, not {describe(grad_scaler)}")
        self._scaler = grad_scaler
        self._steps.clear()

    def enable_shared(self, mode: bool = True) -> None:
        """Does nothing: any graph can be given to `share_from`."""

    def share_from(self, shared_graph: Graph) -> None:
        """Use another graph's modules, by their names, and the memory of its intermediates."""
        if not isinstance(shared_graph, Graph):
            raise TypeError(f"share_from: expected an nn.Graph, not {describe(shared_graph)}")
        if self.training:
            raise RuntimeError("share_from: a graph with an optimizer must keep its own modules")
        vars(self).update(shared_graph._modules)
        self._arena = shared_graph._arena
        self._steps.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check_initialised()
        if not self._schedules:
            return self._run(args, kwargs)
        with contextlib.ExitStack() as stack:
            for schedule in self._schedules:
                if isinstance(schedule, OwnSchedule):
                    stack.enter_context(schedule.applied())
            results = self._run(args, kwargs)
        for schedule in self._schedules:
            schedule.step()
        return results

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current_tracer() is not None:
            graph_break("a graph cannot be called inside another")
        refuse_capture("an nn.Graph, which replays graphs of its own")
        tensors: list[Tensor] = []
        try:
            if overrides.has_mode():
                graph_break("a TorchFunctionMode would not see a graph's operators; leave it first")
            key = self._key(args, kwargs, tensors)
            step = self._steps.get(key)
            if step is None or (numbers := step.recording.numbers()) is None:
                results = self._compile_and_run(key, (args, kwargs), tensors)
            else:
                with contextlib.suppress(KeyError):  # Another thread may have dropped it.
                    self._steps.move_to_end(key)
                results = step.run(tensors, numbers)
        except GraphBreak as error:
            raise error if hasattr(error, "_reason") else named(error, "nn.Graph") from None
        return results

    def _key(self, args: Any, kwargs: Any, tensors: list[Tensor]) -> Hashable:
        options = settings.deterministic, *vars(self.config).items()
        return signature((args, kwargs), tensors), options

    def _prepare(self, args: Any, kwargs: Any) -> None:
        """Compile for such arguments, without a run."""
        key = self._key(args, kwargs, tensors := list[Tensor]())
        with self._in_first_modes():
            self._keep(key, self._step_for((args, kwargs), tensors, Snapshot()), (args, kwargs))

    def _compile(self, *args: Any, **kwargs: Any) -> None:
        """OneFlow's programs call this before they export a graph."""
        self._check_initialised()
        if self.training:  # Its first trace makes the optimizers' state, which only a run fills.
            raise NotImplementedError("a graph with an optimizer is compiled by its first call")
        self._prepare(args, kwargs)

    def _keep(self, key: Hashable, step: Step, arguments: Any) -> None:
        while len(self._steps) >= self._most_steps:
            self._steps.popitem(last=False)
        self._steps[key] = step
        self._examples = {x: self._examples.get(x) for x in list(self._steps)}
        leaves, tree = tree_flatten(arguments)
        self._examples[key] = [x._spec if isinstance(x, Tensor) else x for x in leaves], tree

    @contextlib.contextmanager
    def _in_first_modes(self) -> Iterator[None]:
        """Set `training` as it was at the first call, since another graph may share a module."""
        now = {x: x.training for root in self._modules.values() for x in root.modules()}
        self._modes = now | self._modes
        try:
            for module in now:
                module.training = self._modes[module]
            yield
        finally:
            for module, training in now.items():
                module.training = training

    def _compile_and_run(self, key: Hashable, arguments: Any, tensors: Sequence[Tensor]) -> Any:
        """On failure, undo what the trace did to the modules and optimizers."""
        last, snapshot = self._steps.pop(key, None), Snapshot()
        may_be_initializing = last is None or not last.recording.has_escaped_tensors
        for optimizer in self._optimizers:
            snapshot.take(optimizer.state, 1)
        with self._in_first_modes():
            try:
                step = self._step_for(arguments, tensors, snapshot)
                if step.recording.has_escaped_tensors and (
                    may_be_initializing or step.has_new_state
                ):
                    step.recording.add_guard(lambda: False)  # The next trace reads the new state.
                results = step.run(tensors, step.recording.tape.start())
            except BaseException:
                snapshot.restore()
                raise
        self._keep(key, step, arguments)
        return results

    def _step_for(self, arguments: Any, tensors: Sequence[Tensor], snapshot: Snapshot) -> Step:
        start = time.perf_counter()
        choices = self._place(arguments, tensors) if self.config._is_auto_parallel else None
        training = Training(self._optimizers, self._scaler, self.config) if self.training else None
        step = Step(self.build, list(self._modules.values()), self.config, training)
        step.choices = choices
        step.trace(arguments, tensors, snapshot)
        self._log(3, f"{self.name} as traced:\n", step.recording.program)
        step.compile(self._arena)
        self._log(2, f"{self.name} as compiled:\n", step.recording.program)
        self._log(1, *(f"{name}: {module}\n" for name, module in self._modules.items()))
        nodes, seconds = len(step.recording.program.nodes), time.perf_counter() - start
        self._log(0, f"{self.name}: traced and optimised to {nodes} nodes in {seconds:.2f} s")
        return step

    def _planner(self) -> AutoParallel:
        return AutoParallel(self.build, self._modules, self.config, self._optimizers, self._scaler)

    def _place(self, arguments: Any, tensors: Sequence[Tensor]) -> Choices | None:
        if not (planner := self._planner()).applies(tensors):
            return None
        self.sharding_plan, choices = planner.place(arguments, tensors, self.sharding_plan is None)
        self._log(
            0, f"{self.name}, planned in {self.sharding_plan.seconds:.2f} s:\n", self.sharding_plan
        )
        return choices

    def plan(self, mesh: int | Sequence[int], /, *args: Any, **kwargs: Any) -> ShardingPlan:
        """What automatic parallelism would choose for these arguments, on a mesh of any shape.

        It needs no ranks and no values: the modules and the arguments may be on `meta`. It chooses
        the arguments' sbp too, and changes nothing.

        >>> graph = nn.Graph.trace(lambda x: x @ x)
        >>> graph.plan((8, 8), flow.empty(4096, 4096, device="meta")).bytes
        0
        """
        self._check_initialised()
        check_positive("plan: mesh", shape := as_ints("plan: mesh", mesh), ValueError)
        if not 1 <= len(shape) <= _MOST_AXES or math.prod(shape) > _MOST_RANKS:
            raise ValueError(
                f"plan: mesh must have 1 to {_MOST_AXES} axes and at most {_MOST_RANKS} ranks, got"
                f" {shape}"
            )
        tensors: list[Tensor] = []
        signature((args, kwargs), tensors)
        with self._in_first_modes() if self._modes else contextlib.nullcontext():
            return self._planner().imagine((args, kwargs), tensors, shape)

    def _log(self, level: int, *parts: object) -> None:
        if self._verbosity >= level:
            print(*parts, sep="")

    def debug(
        self, v_level: int = -1, *, ranks: int | Sequence[int] | None = None, **stack_options: Any
    ) -> None:
        """Print at each compilation: 0 its time, 1 the modules, 2 the program, 3 the trace too.

        `ranks` say who prints: by default rank 0, and with -1 all. OneFlow's options about Python
        stacks are only hints, since an error always names the user's line.
        """
        if unknown := stack_options.keys() - _STACK_OPTIONS:
            raise TypeError(f"debug: there is no argument named {min(unknown)!r}")
        printers = as_ints("debug: ranks", 0 if ranks is None else ranks)
        level = v_level - 1 if isinstance(v_level, bool) else as_int("debug: v_level", v_level)
        self._verbosity = level if world.rank() in printers or -1 in printers else -1

    def _stateful(self) -> dict[str, Any]:
        others = {
            "optimizer": self._optimizers,
            "lr_scheduler": self._schedules,
            "grad_scaler": [self._scaler],
        }
        parts: dict[str, Any] = self._modules
        for kind, some in others.items():
            parts.update({f"{kind}.{i}": x for i, x in enumerate(some) if x})
        return parts

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """State dicts by the modules' names, and as "optimizer.0", "lr_scheduler.0" and so on."""
        destination = collections.OrderedDict() if destination is None else destination
        destination.update({name: part.state_dict() for name, part in self._stateful().items()})
        return destination

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Load what `state_dict` gave, at any time. With `strict`, every module must be there."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dict, not {describe(state_dict)}")
        parts, modules = self._stateful(), self._modules
        faults = {
            "missing": modules.keys() - state_dict.keys(),
            "unexpected": state_dict.keys() - parts.keys(),
        }
        for kind, names in faults.items():
            if strict and names:
                listed = ", ".join(sorted(map(str, names)))
                raise RuntimeError(f"load_state_dict: {kind} for {self.name}: {listed}")
        for name in (name for name in parts if name in state_dict):
            parts[name].load_state_dict(state_dict[name], *[strict] * (name in modules))

    def enable_save_runtime_state_dict(self, mode: bool = True) -> None:
        """Does nothing: any graph without an optimizer has a `runtime_state_dict`."""

    def runtime_state_dict(
        self, destination: dict[str, Any] | None = None, with_eager: bool = False
    ) -> dict[str, Any]:
        """A program for each kind of input that is compiled, as text and tensors for `save`.

        It has the modules' parameters and buffers only `with_eager`.
        """
        destination = collections.OrderedDict() if destination is None else destination
        destination.update(_lazy.module(_SAVED_GRAPHS).state_of(self, with_eager))
        return destination

    def load_runtime_state_dict(
        self, state_dict: Mapping[str, Any], *, warmup_with_run: bool = True
    ) -> None:
        """Run these programs in place of `build`, on the tensors of this graph's modules.

        `build` still serves other inputs. `warmup_with_run` compiles the programs now.
        """
        self._check_initialised()
        _lazy.module(_SAVED_GRAPHS).load(self, state_dict, warmup_with_run)

    @staticmethod
    def runtime_state_dict_to(state_dict: Mapping[str, Any], device: Any) -> dict[str, Any]:
        """A runtime state for another device."""
        return _lazy.module(_SAVED_GRAPHS).moved(state_dict, device)

    def __repr__(self) -> str:
        parts = [f"({name}): {module!r}" for name, module in self._modules.items()]
        parts += [str(step.recording.program) for step in list(self._steps.values())[-1:]]
        return f"{self.name}(\n{textwrap.indent(chr(10).join(parts), '  ')}\n)"

    @staticmethod
    def trace(func: Callable[..., Any]) -> Graph:
        """A graph whose `build` is a function.

        >>> nn.Graph.trace(lambda x: x * 2)(flow.ones(1))
        tensor([2.])
        """
        if not callable(func):
            raise TypeError(f"nn.Graph.trace: func must be callable, not {describe(func)}")
        graph = Graph()
        graph.build = func
        return graph

    @staticmethod
    def with_dynamic_input_shape(
        *, size: int = 10, enable_shared: bool = True
    ) -> Callable[[Any], Any]:
        """Decorate `__init__` to keep `size` kinds of input compiled. They always share memory."""
        check_positive("with_dynamic_input_shape: size", size, ValueError)

        def decorate(init: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(init)
            def bounded(self: Graph, *args: Any, **kwargs: Any) -> None:
                init(self, *args, **kwargs)
                vars(self)["_most_steps"] = size

            return bounded

        return decorate


def _missing_build(self: Graph, *args: Any, **kwargs: Any) -> Any:
    """The step, as a function of tensors. Call the graph itself to run it."""
    raise NotImplementedError(f"nn.Graph: {type(self).__name__} defines no build")


Graph.build = _missing_build  # Assigned, so that subclasses may give it any signature.
