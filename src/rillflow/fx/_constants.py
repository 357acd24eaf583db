"""The function mode of a trace, which keeps writes to tensors that are no proxies right.

Such a tensor is a constant until a node writes to it. From then on its values are unknown, so calls
that read it are recorded too. If nothing but the graph holds it when the trace ends, it was a
temporary, and each run of the graph writes to a copy.
"""

from __future__ import annotations

import gc
import weakref
from typing import TYPE_CHECKING, Any

from rillflow._core import callers
from rillflow._core.dispatch.overrides import DisableTorchFunction
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor, assemble
from rillflow.fx import _attributes
from rillflow.fx._writes import STATEMENT, Writes, destination, name_of
from rillflow.fx.node import Node
from rillflow.fx.proxy import Proxy, TraceError, _find_proxy

if TYPE_CHECKING:
    from rillflow.fx._symbolic_trace import Tracer

_METADATA_NAMES = """
    __hash__ __len__ __repr__ device dim dtype element_size grad grad_fn is_complex is_contiguous
    is_cpu is_cuda is_floating_point is_leaf is_meta is_sparse layout ndim ndimension nelement numel
    requires_grad shape size storage_offset stride
"""
_METADATA = frozenset(_METADATA_NAMES.split())
_NUMBERS = frozenset(("__array__", "__bool__", "__float__", "__index__", "__int__"))


def _tensors(value: Any) -> dict[int, Tensor]:
    """The tensors in some nested values, by the ids of their storages."""
    found = (x for x in tree_leaves(value) if isinstance(x, Tensor))
    return {id(x._storage): x for x in found}


def _alias(x: Tensor) -> Tensor:
    """The same memory, without keeping `x` or its base alive."""
    return assemble(x._spec, x._storage, x._offset, x._versions)


class Constants:
    """Also finds the proxies that dispatch does not look for, as in `table[:, :n]`."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._writes = tracer, Writes((), tracer.root)
        self._last = tracer.graph._root
        held = [list(vars(module).values()) for module in tracer.root.modules()]
        self._members = _tensors(held)  # This and the next three go by the ids of storages.
        self._origins: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._read: dict[int, list[Node]] = {}
        self._written: set[int] = set()
        self._values: dict[Node | str, Tensor] = {}

    def _note(self, value: Any) -> dict[int, Tensor]:
        """`_tensors`, and remember the first that is seen of each storage."""
        found = _tensors(value)
        for key, x in found.items():
            if key not in self._origins:
                self._origins[key] = weakref.ref(x), _alias(x)
        return found

    def _catch_up(self) -> None:
        """Take in the nodes that were added since the last time."""
        root = self._tracer.root
        while (node := self._last.next).op != "root":
            self._last = node
            self._writes.add(node)
            if node.op == "get_attr" and _attributes.exists(root, node.target):
                for key, x in self._note(_attributes.fetch(root, node.target)).items():
                    self._values[node.target] = _alias(x)
                    self._read.setdefault(key, []).append(node)
            places = self._writes.written.get(node, ())
            self._written.update(_tensors([self._values.get(x) for x in places]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (proxy := _find_proxy(args, kwargs)) is not None:
            return proxy.__torch_function__(func, types, args, kwargs)
        is_property = name_of(func) == "__get__"
        name = name_of(func.__self__.fget if is_property else func)
        if name in _METADATA:
            return func(*args, **kwargs)
        self._catch_up()
        given, target = self._note((args, kwargs)), destination(func, args, kwargs)
        is_seen = any(key in self._read or key in self._members for key in _tensors(target))
        if not is_seen and self._written.isdisjoint(given):
            self._note(result := func(*args, **kwargs))
            return result
        if name in _NUMBERS:
            raise TraceError(
                f"{callers.user_line()}: the graph writes to this tensor, so it has no value while"
                " it is traced; move the code to a function under fx.wrap"
            )
        if is_property:
            func, args = getattr, (args[0], name)
        result = Proxy._record(self._tracer, func, args, kwargs)
        return result if target is None else target

    def finish(self) -> None:
        """Mark the writes that are statements, and give each run its own temporaries."""
        self._catch_up()
        for node in self._writes.written:
            if not node.users:
                node.meta[STATEMENT] = True
        tracer, added = self._tracer, set(self._tracer._constants)
        keys = [key for key in self._read if key in self._written]
        keys = [key for key in keys if all(x.target in added for x in self._read[key])]
        paths = {node.target for key in keys for node in self._read[key]}
        tracer.tensor_attrs = {x: k for x, k in tracer.tensor_attrs.items() if k not in paths}
        vars(tracer.root).update({path: self._values[path] for path in paths})
        if any(self._origins[key][0]() is not None for key in keys):
            gc.collect()  # A temporary may be part of a cycle.
        with DisableTorchFunction():
            for key in keys:
                origin, base = self._origins[key]
                if origin() is None:
                    self._copy(base, self._read[key])

    def _copy(self, base: Tensor, nodes: list[Node]) -> None:
        """Make the nodes that fetch `base`, or views of it, read one copy."""
        graph = self._tracer.graph
        with graph.inserting_before(nodes[0]):
            copy = graph.call_method("clone", (self._tracer.create_arg(base),))
        for node in nodes:
            x, view = self._values[node.target], copy
            if (x._spec, x._offset) != (base._spec, base._offset):
                if (
                    x.dtype is not base.dtype
                    or base._offset
                    or base.clone().stride() != base.stride()
                ):
                    raise TraceError(
                        "trace: the code writes to a temporary whose views cannot be rebuilt;"
                        " clone it first"
                    )
                layout = tuple(x.shape), x.stride(), x.storage_offset()
                with graph.inserting_before(node):
                    view = graph.call_method("as_strided", (copy, *layout))
            node.replace_all_uses_with(view)
            graph.erase_node(node)
