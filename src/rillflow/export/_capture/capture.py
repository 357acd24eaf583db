"""From a model and example inputs to a `Program` that is right at every size that it accepts."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.modes import modes, switched
from rillflow._core.pytree import tree_flatten
from rillflow._core.tensor import Tensor
from rillflow.compiler._nn_graph import Graph
from rillflow.export._capture import dims
from rillflow.export._capture.decisions import CaptureError, Decisions
from rillflow.export._capture.dims import Dim, DimHint, Marks
from rillflow.export._capture.expressions import Expr, build, substitute
from rillflow.export._capture.interpreter import check_sizes
from rillflow.export._capture.ir import Program, Range
from rillflow.export._capture.small_sizes import admit_small_sizes
from rillflow.export._capture.tracer import Expansions, Tracer
from rillflow.export._capture.tracing import Subject, check_holds_no_tensors, trace
from rillflow.export._capture.verification import verify
from rillflow.nn.modules.module import Module


class _Sizes:
    """The inputs' shapes in terms of named sizes, and those sizes' ranges and examples."""

    def __init__(self, subject: Subject, marks: Sequence[Marks]) -> None:
        self.ranges: dict[str, Range] = {}
        self.examples: dict[str, int] = {}
        self.automatic: set[str] = set()
        self.reasons: dict[str, str] = {}
        self.are_spelled = False
        self.shapes = [
            tuple(self._term(own.get(dim), name, dim, n) for dim, n in enumerate(x._spec.shape))
            for name, x, own in zip(subject.input_names, subject.examples, marks, strict=True)
        ]

    def _term(self, mark: Dim | DimHint | None, input: str, dim: int, size: int) -> Any:
        if isinstance(mark, DimHint):
            if mark.kind == "AUTO" and (not size or (size == 1 and dim)):
                return size  # Such a dimension is there to broadcast, or is one channel.
            self.automatic |= {f"{input}_{dim}"} if mark.kind == "AUTO" else set()
            mark = Dim(f"{input}_{dim}", min=mark.min, max=mark.max)
        if mark is None:
            return size
        name, (value, rest) = mark.root.__name__, divmod(size - mark._offset, mark._factor)
        low, high = self.ranges.get(name, (mark.root.min, mark.root.max))
        low = max(low, mark.root.min, -(mark._offset // mark._factor))
        self.ranges[name] = Range(low, high := min(high, mark.root.max))
        if rest or not low <= value <= high:
            raise ValueError(f"dimension {dim} of {input} is {size}, which {mark} does not allow")
        if self.examples.setdefault(name, value) != value:
            raise ValueError(f"{name} is both {self.examples[name]} and {value} in the examples")
        return build("add", build("mul", mark._factor, Expr("size", name)), mark._offset)

    def fix(self, names: set[str]) -> None:
        values = {name: self.examples.pop(name) for name in names}
        self.ranges = {name: self.ranges[name] for name in self.examples}
        self.shapes = [tuple(substitute(n, values) for n in shape) for shape in self.shapes]

    def hints(self) -> Iterator[dict[str, int]]:
        """The sizes to trace at. Code treats 0 and 1 apart, so larger ones take their place."""
        examples = self.examples
        taken = {*examples.values(), *(n for shape in self.shapes for n in shape)}
        spare = (n for n in itertools.count(3, 2) if n not in taken)
        larger = {1: next(spare), 0: next(spare)}
        hints = {k: int(min(larger.get(n, n), self.ranges[k].high)) for k, n in examples.items()}
        # A mask may be as long as the cache and the new tokens together, under a name of its own.
        for a, b, total in itertools.permutations(examples, 3):
            is_sum = a < b and examples[a] + examples[b] == examples[total]
            if is_sum and hints[total] != hints[a] + hints[b] <= self.ranges[total].high:
                yield hints | {total: hints[a] + hints[b]}
        yield hints


def _traced(subject: Subject, sizes: _Sizes) -> tuple[Program, dict[str, int]]:
    """The program, and the sizes that it was traced at."""
    errors: list[Exception] = []
    for hints in sizes.hints():
        decisions = Decisions(sizes.ranges, hints, sizes.automatic)
        try:
            program = trace(subject, sizes.shapes, decisions)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if hints == sizes.examples:
                raise
            errors.append(error)
            continue
        if decisions.fixed:
            sizes.reasons |= decisions.fixed
            sizes.fix(set(decisions.fixed))
            return _traced(subject, sizes)
        admit_small_sizes(subject, program, hints, sizes.examples)
        try:
            check_sizes(program, sizes.examples)
        except RuntimeError as error:
            errors.insert(0, CaptureError(f"the examples differ from larger inputs: {error}"))
        else:
            program.fixed, sizes.are_spelled = sizes.reasons, decisions.has_spelled
            return program, hints
    small = {name for name, size in sizes.examples.items() if size < 2}
    if small & sizes.automatic:
        sizes.fix(small & sizes.automatic)
        return _traced(subject, sizes)
    if not isinstance(errors[0], CaptureError):
        given = ", ".join(f"{name} = {next(sizes.hints())[name]}" for name in sorted(small))
        errors[0].add_note(f"To see that its sizes can vary, the model was traced at {given}.")
    raise errors[0]


def function_and_modules(
    model: Any, stack: contextlib.ExitStack
) -> tuple[Callable[..., Any], dict[str, Module]]:
    """The function to trace, and its modules by name. A graph's modes last as long as the stack."""
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a module, a graph or a function, not {describe(model)}")
    if not isinstance(model, Graph):
        owner = getattr(model, "__self__", model)
        return model, {"": owner} if isinstance(owner, Module) else {}
    if model.training:
        raise ValueError("a graph with an optimizer cannot be exported; export its module")
    stack.enter_context(model._in_first_modes())
    stack.enter_context(switched(autocast=model.config._autocast))
    return model.build, dict(model._modules)


def signed(model: Any) -> Callable[..., Any]:
    """The function whose parameters name a model's arguments."""
    return model.build if isinstance(model, Graph) else getattr(model, "forward", model)


def capture(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    marks: Sequence[Marks] | None = None,
    expansions: Expansions | None = None,
    target: str = "program",
    verifies: bool = True,
    tracer: Callable[..., Tracer] = Tracer,
) -> Program:
    """Capture a module, an `nn.Graph` or a function, which may be called several times.

    `dynamic_shapes` is as for `torch.export`. In its place, `marks` may give the dimensions that
    vary for each tensor among the arguments. The model can ask for the `target`. What a program
    cannot express raises `CaptureError`, with the user's line.
    """
    if modes.tracer is not None:
        modes.tracer.refuse("a model cannot be exported while another is traced")
    args, kwargs = tuple(args), dict(kwargs or {})
    with contextlib.ExitStack() as stack:
        function, modules = function_and_modules(model, stack)
        leaves, tree = tree_flatten((args, kwargs))
        check_holds_no_tensors("the arguments", leaves)
        if any(isinstance(x, Tensor) and x._spec.kind for x in leaves):
            raise ValueError("the example inputs must be dense, local tensors")
        names = dims.input_names(signed(model), args, kwargs)
        subject = Subject(function, modules, leaves, tree, names, expansions, target, tracer)
        if marks is None:
            marks = dims.parse_dynamic_shapes(signed(model), args, kwargs, dynamic_shapes)
        program, hints = _traced(subject, sizes := _Sizes(subject, marks))
        if verifies:
            verify(subject, program, hints, sizes.examples if sizes.are_spelled else None)
    return program
