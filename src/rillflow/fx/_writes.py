"""Which nodes write in place, and which share memory, as far as their targets and options tell."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rillflow import nn
from rillflow.fx import _attributes
from rillflow.fx.node import Node, map_arg
from rillflow.fx.operator_schemas import _bound

_VIEW_NAMES = """
    H T __getitem__ adjoint alpha_dropout as_strided atleast_1d atleast_2d atleast_3d bfloat16 bool
    broadcast_to byte char chunk conj contiguous cpu cuda data detach diagonal double dropout
    dropout1d dropout2d dropout3d dsplit expand expand_as flatten float getitem half hsplit imag int
    long mH mT moveaxis movedim narrow permute pos positive ravel real reshape reshape_as select
    short split split_with_sizes squeeze swapaxes swapdims t tensor_split to transpose type type_as
    unbind unflatten unfold unsqueeze view view_as view_as_complex view_as_real vsplit
"""
_VIEWS = frozenset(_VIEW_NAMES.split())
"""The calls that may return the memory of their first argument."""
_VIEW_LAYERS = (
    nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d,
    nn.AlphaDropout, nn.FeatureAlphaDropout,
)  # fmt: skip
_AUGMENTED = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_ASSIGNMENTS = frozenset(("setitem", *(f"i{name}" for name in _AUGMENTED.split())))
_NO_WRITES = (operator.and_, operator.or_, operator.not_, operator.is_, "requires_grad_")
STATEMENT = "is_statement"
"""The key in `meta` that marks a write whose result the traced program did not read."""


def name_of(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def _first(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("input", kwargs.get("tensor"))


def _has_inplace_option(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if isinstance(target, nn.Module):
        return getattr(target, "inplace", False) is True
    if callable(target) and any(x is True for x in args) and (call := _bound(target, args, kwargs)):
        kwargs = call.arguments
    return kwargs.get("inplace") is True


def destination(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The argument that a function, a layer or a method of this name writes to, or None."""
    name = name_of(target)
    if name in _NO_WRITES or any(target is x for x in _NO_WRITES):
        return None
    is_in_place = name.strip("_") in _ASSIGNMENTS or (name[-1:] == "_" and name[-2:] != "__")
    if is_in_place or _has_inplace_option(target, args, kwargs):
        return _first(args, kwargs)
    return kwargs.get("out")


def _nodes(value: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(value, found.append)
    return found


class Writes:
    """The memory that each node reads and writes. `root` has the nodes' layers.

    Memory is named by the node that made it, or by a member's path. Inputs count as distinct.
    """

    def __init__(self, nodes: Iterable[Node], root: nn.Module | None) -> None:
        self._root = root
        self.memory: dict[Node, set[Node | str]] = {}
        self.written: dict[Node, set[Node | str]] = {}
        """Only the nodes that write are keys."""
        self._readers: dict[Node | str, list[Node]] = {}
        for node in nodes:
            self.add(node)

    def _callee(self, node: Node) -> Any:
        is_layer = node.op == "call_module"
        if is_layer and _attributes.exists(self._root, node.target):
            return _attributes.fetch(self._root, node.target)
        return None if is_layer or not node.op.startswith("call_") else node.target

    def memory_of(self, value: Any) -> set[Node | str]:
        """The memory of all the nodes in an argument."""
        return {place for node in _nodes(value) for place in self.memory.get(node, (node,))}

    def add(self, node: Node) -> None:
        """Take in a node that comes after all so far."""
        callee = self._callee(node)
        shared = None if callee is None else destination(callee, node.args, node.kwargs)
        if places := self.memory_of(shared):
            self.written[node] = places
        name = name_of(node.args[1] if callee is getattr else callee)
        if not places and (name in _VIEWS or isinstance(callee, _VIEW_LAYERS)):
            places = self.memory_of(_first(node.args, node.kwargs))
        self.memory[node] = {node.target} if node.op == "get_attr" else places or {node}
        for place in self.memory_of(node.all_input_nodes):
            self._readers.setdefault(place, []).append(node)
        if isinstance(callee, nn.Module):
            for path, _ in (
                *callee.named_parameters(node.target),
                *callee.named_buffers(node.target),
            ):
                self._readers.setdefault(path, []).append(node)

    def readers(self, places: Iterable[Node | str]) -> list[Node]:
        """The nodes that read or write any of this memory."""
        return [node for place in places for node in self._readers.get(place, ())]

    def ordered_pairs(self) -> set[tuple[Node, Node]]:
        """The pairs of nodes that must keep their order, since one writes what the other reads."""
        return {
            (write, node) if write < node else (node, write)
            for write, places in self.written.items()
            for node in self.readers(places)
            if node is not write
        }

    @staticmethod
    def outlives_call(places: set[Node | str]) -> bool:
        """Whether any of this memory is an input's or a member's."""
        return any(isinstance(x, str) or x.op == "placeholder" for x in places)

    def is_seen_after(
        self, write: Node, places: set[Node | str], counts: Callable[[Node], bool] = bool
    ) -> bool:
        """Whether the caller, or a later node that `counts`, can read this memory."""
        if self.outlives_call(places):
            return True
        return any(counts(x) and write < x for x in self.readers(places))

    def is_needed(self, node: Node, was_unused: bool) -> bool:
        """Whether a node without users is a write that something sees.

        The output sees only a write that was made for its effect. Where a graph has been cut short
        to return an inner result, the activation that would next overwrite it must go.
        """
        if node not in self.written:
            return False
        is_activation = _has_inplace_option(self._callee(node), node.args, node.kwargs)
        is_statement = node.meta.get(STATEMENT) or (was_unused and not is_activation)
        return self.is_seen_after(
            node, self.written[node], lambda x: not x._erased and (is_statement or x.op != "output")
        )
