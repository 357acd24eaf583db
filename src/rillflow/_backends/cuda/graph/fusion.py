"""Fusion on a GPU: chains of pointwise nodes and casts in all real dtypes, and norms with those."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rillflow._backends import fusion
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.graph.chains import Chain, Key, Registers, Step, Steps
from rillflow._backends.cuda.graph.norms import CORES
from rillflow._backends.cuda.kernels import batch_norm
from rillflow._backends.cuda.kernels.elementwise import typed_formula
from rillflow._backends.cuda.mapping import assign
from rillflow._backends.cuda.registry import builder, inline
from rillflow._backends.elements import REAL_DTYPES
from rillflow._backends.formulas import Attrs, Formula
from rillflow._backends.fusion import fused_p
from rillflow._core.dispatch.call import spec_of
from rillflow._core.dtype import DType, float64
from rillflow._core.spec import Spec
from rillflow._graph.ir import Node, Phase, Program, Section, Value
from rillflow._graph.windows import update_p
from rillflow._ops.nn.normalization import batch_norm_input_grad_p, batch_norm_p
from rillflow._ops.shape.conversion import copy_p

_MOST_DIMENSIONS = 6
"""With more, the strides of a long chain might not fit in a kernel's parameters."""
_MOST_ARRAYS = 5
"""Of the full size, that a norm's kernel reads. Each takes registers."""


class _Form(NamedTuple):
    """A node as a step."""

    formula: Formula | None
    operands: Sequence[Any]
    attrs: Attrs = ()
    numbers: DType | None = None
    vectors: Sequence[int] = ()
    """The operands that have an element for each channel."""


def _cast(m: Any, x: Any) -> Any:
    return x


def _fits(node: Node) -> bool:
    specs, device = [x.spec for x in (*node.values, *node.results)], node.results[0].spec.device
    return all(
        x.numel and x.dtype in REAL_DTYPES and x.device is device and x.ndim <= _MOST_DIMENSIONS
        for x in specs
    )


def _pointwise_form(node: Node) -> _Form | None:
    primitive, operands, attrs = node.primitive, node.operands, node.attrs
    if not _fits(node):
        return None
    if primitive is copy_p:
        return _Form(_cast, operands)
    if primitive is batch_norm_p:
        return _Form(batch_norm.normalized, [*operands, attrs["eps"]], (), float64, range(1, 5))
    if primitive is batch_norm_input_grad_p:
        operands = [*operands, attrs["eps"], 1 / attrs["count"]]
        return _Form(batch_norm.input_grad, operands, (), float64, range(2, 7))
    if primitive.formula is None:
        return None
    specs: Any = [x.spec if type(x) is Value else spec_of(x) for x in operands]
    typed: Any = typed_formula(primitive, specs, node.results[0].spec.dtype, tuple(attrs.items()))
    return typed and _Form(typed, operands, tuple(attrs.items()), typed.numbers)


def _form(node: Node) -> _Form:
    if (core := CORES.get(node.primitive)) is not None:
        return _Form(None, node.operands, tuple(node.attrs.items()), None, core.vectors)
    form = _pointwise_form(node)
    assert form is not None
    return form


def _fused(nodes: list[Node], results: list[Value]) -> Node:
    """A number is an operand once for each use, since each step converts it for itself."""
    forms, made = list(map(_form, nodes)), [x for node in nodes for x in node.results]
    given = [x for form in forms for x in form.operands]
    operands = [x for x in given if type(x) is not Value]
    others = iter(range(len(operands)))
    operands += {x: None for x in given if type(x) is Value and x not in made}
    registers = {x: i for i, x in enumerate([*operands, *made]) if type(x) is Value}

    def step(node: Node, form: _Form) -> Step:
        places = [registers[x] if type(x) is Value else next(others) for x in form.operands]
        keys = tuple(~place if i in form.vectors else place for i, place in enumerate(places))
        made = tuple(registers[x] for x in node.results)
        dtypes = tuple(x.spec.dtype for x in node.results)
        return Step(node.primitive, form.formula, form.attrs, form.numbers, keys, made, dtypes)

    orders = (x.attrs["order"] for x in reversed(nodes) if x.primitive is copy_p)
    chain = Chain(
        tuple(map(step, nodes, forms)),
        tuple(registers[x] for x in results),
        tuple(x.spec for x in made),
        next(filter(None, orders), None),
    )
    specs = tuple(x.spec for x in results)
    return nodes[-1].derive(fused_p, operands, results, expression=chain, results=specs)


def as_chain(node: Node) -> Node | None:
    """A fused node with the same results, if it is pointwise or fused."""
    if node.primitive is fused_p:
        return node
    return _pointwise_form(node) and _fused([node], node.results)


def _may_join(earlier: Section, later: Section) -> bool:
    """A gradient's last steps may join its update, which `update_early` moves up to them."""
    is_update = later.phase is Phase.UPDATE
    return earlier == later or (is_update and earlier == later._replace(phase=Phase.BACKWARD))


def _join_norms(program: Program, groups: dict[Node, list[Node]]) -> None:
    """Join each norm with the group that makes its first operand, and the first that uses it.

    A group runs where its last node was, so no other node before that may use its results. Results
    that may be written in place stay out, since a norm's kernel can read an element twice.
    """
    position, producers = {node: i for i, node in enumerate(program.nodes)}, program.producers()
    last_of = {member: last for last, group in groups.items() for member in group}
    users = collections.defaultdict(list)
    for node in program.nodes:
        for x in node.values:
            users[x].append(node)
    written = {*program.updates.values()}
    written.update(x.operands[0] for x in program.nodes if x.primitive is update_p)

    def first_user(members: list[Node]) -> Any:
        found = (x for node in members for result in node.results for x in users[result])
        outside = (last_of.get(x, x) for x in found if x not in members)
        return min(outside, key=position.__getitem__, default=None)

    def group_at(last: Any, norm: Node, members: list[Node]) -> list[Node]:
        group, shape = groups.get(last, []), norm.operands[0].spec.shape
        made = {x for node in group + members for x in node.results}
        read = {x for node in group + members for x in node.values if x not in made}
        if not group or any(node.primitive in CORES for node in group):
            return []
        fits = (last.section, last.results[0].spec.shape) == (norm.section, shape)
        is_narrow = sum(x.spec.shape == shape for x in read) <= _MOST_ARRAYS
        is_free = written.isdisjoint(x for node in group for x in node.results)
        return group if fits and is_narrow and is_free else []

    for norm in program.nodes:
        if norm.primitive not in CORES or not _fits(norm) or norm.results[0] in written:
            continue
        if norm.operands[0].spec.ndim < 2:
            continue
        members = [norm]
        if CORES[norm.primitive].takes_earlier_steps:
            earlier = group_at(last_of.get(producers.get(norm.operands[0])), norm, members)  # type: ignore[arg-type]
            if earlier and first_user(earlier) is norm:
                members = groups.pop(earlier[-1]) + members
        later = group_at(first_user(members), norm, members)
        if later and _may_follow(norm, later):
            members += later
        if len(members) > 1:
            groups[members[-1]] = members
            last_of.update(dict.fromkeys(members, members[-1]))


def _may_follow(norm: Node, later: list[Node]) -> bool:
    """Whether pointwise nodes use a norm's results, and only as its kernel has them."""
    over_channels = bool(CORES[norm.primitive].vectors)
    held = norm.results[: 2 if over_channels else 1]
    uses = [
        x in held and (i in form.vectors) == over_channels
        for form in map(_form, later)
        for i, x in enumerate(form.operands)
        if any(x is result for result in norm.results)
    ]
    spoiled = norm.values[1:] if norm.primitive.writes_in_place else []
    return bool(uses) and all(uses) and not any(x in spoiled for node in later for x in node.values)


def fuse(program: Program) -> None:
    groups = fusion.groups_of(program, _pointwise_form, _may_join)
    _join_norms(program, groups)
    fusion.replace(program, groups, _fused)


@contextlib.contextmanager
def _attempt(registers: Registers) -> Iterator[None]:
    """A block that is undone if it is unsupported."""
    held, commands = registers.held.copy(), registers.commands.commands
    start = len(commands)
    try:
        yield
    except Unsupported:
        registers.held, commands[start:] = held, []


def _arguments(steps: Steps) -> list[Key]:
    return [key for step in steps for key in step.arguments]


def _add_norm(registers: Registers, before: Steps, core: Step, after: Steps) -> None:
    """As one kernel, or with the later steps apart, or as three."""
    build = CORES[core.primitive].build
    with _attempt(registers):
        return build(registers, before, core, after)
    if before and after:
        with _attempt(registers):
            build(registers, before, core, ())
            return registers.launch(after)
    registers.launch(before, _arguments((core, *after)))
    operands = [registers.held[max(key, ~key)] for key in core.arguments]
    targets = [registers.held.get(x) for x in core.results]
    attrs: dict[str, Any] = dict(core.attrs)
    if any(targets) and core.primitive.writes_in_place:
        registers.allocate(core.results, [])
        attrs["into"] = targets = [registers.held[x] for x in core.results]
    made = inline(registers.commands, core.primitive, *operands, **attrs)
    for register, target, x in zip(
        core.results, targets, [made] if type(made) is Buffer else made, strict=True
    ):
        registers.held[register] = (
            x if target in (None, x) else assign(registers.commands, target, x)
        )
    return registers.launch(after)


@builder(fused_p)
def _build(
    commands: CommandList,
    out: Any,
    *operands: Any,
    expression: Chain,
    results: tuple[Spec, ...],
    into: Sequence[Buffer] = (),
) -> Any:
    registers, steps = Registers(commands, expression, operands, into), expression.steps
    core = next((i for i, step in enumerate(steps) if step.formula is None), None)
    if core is None:
        registers.launch(steps)
    else:
        _add_norm(registers, steps[:core], steps[core], steps[core + 1 :])
    made = [registers[x] for x in expression.outputs]
    return made if len(made) > 1 else made[0]
