"""Guards on the modules that a trace runs, and writes for the tensors that they reassign."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from rillflow._core.tensor import Tensor
from rillflow._transforms.tracing import current_tracer, graph_break
from rillflow.compiler._python_state import Snapshot
from rillflow.compiler._recording import Recording
from rillflow.nn.modules.module import Module, register_module_forward_pre_hook

_Entry = tuple[dict[str, Any], str, Any]
_SETTINGS = (numbers.Number, str, np.bool_, type(None))


def unchanged(entries: list[_Entry], tables: Sequence[Sized]) -> Callable[[], bool]:
    """A guard that each entry still has its value, and each table the size that it has now."""
    sizes = list(map(len, tables))

    def guard() -> bool:
        for table, name, value in entries:
            if table.get(name) is not value:
                return False
        return list(map(len, tables)) == sizes

    return guard


class _ModuleState:
    """The modules' attributes and members, from before the trace first called them."""

    def __init__(self, recording: Recording, snapshot: Snapshot) -> None:
        self._tracer, self._snapshot = recording.tracer, snapshot
        self._attributes: dict[Module, dict[str, Any]] = {}
        self._members: list[_Entry] = []
        self._tables: list[Sized] = []

    def add(self, root: Module, args: Any = ()) -> None:
        if root in self._attributes or current_tracer() is not self._tracer:
            return
        for module in (x for x in root.modules() if x not in self._attributes):
            self._attributes[module] = dict(vars(module))
            self._snapshot.take(vars(module), 1)
            self._tables += (tables := (module._parameters, module._buffers, module._modules))
            self._tables += module._forward_pre_hooks, module._forward_hooks
            self._members += [(table, *item) for table in tables for item in table.items()]
            self._tracer.meet([*module._parameters.values(), *module._buffers.values()])

    def _was_read(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x._storage in self._tracer.captured

    def _read_attributes(self) -> list[_Entry]:
        """The tensor attributes that the trace read, without unused aliases of members."""
        members = {x._storage for _, _, x in self._members if isinstance(x, Tensor)}
        return [
            (vars(module), name, old)
            for module, attributes in self._attributes.items()
            for name, old in attributes.items()
            if self._was_read(old)
            and (old._storage not in members or self._tracer.has_snapshot(old))
        ]

    def _filled_attributes(self) -> list[_Entry]:
        """The attributes that the trace changed from None to a tensor, which may flip a branch."""
        return [
            (vars(module), name, None)
            for module, attributes in self._attributes.items()
            for name, new in vars(module).items()
            if isinstance(new, Tensor) and attributes.get(name) is None
        ]

    def reassigned(self) -> list[_Entry]:
        return [
            (table, name, old)
            for table, name, old in self._members + self._read_attributes()
            if self._was_read(old) and isinstance(new := table.get(name), Tensor) and new is not old
        ]

    def write(self, reassigned: list[_Entry]) -> None:
        """Copy the new tensors into the old ones, which no other attribute may alias."""
        entries = self._members + self._read_attributes()
        for table, name, old in reassigned:
            if any(
                isinstance(x, Tensor) and x._storage is old._storage
                for others, key, x in entries
                if others is not table or key != name
            ):
                graph_break(f"{name!r} is assigned anew, so it must not share memory; clone it")
        self._tracer.replace([(old, table[name]) for table, name, old in reassigned])

    def members_guard(self) -> Callable[[], bool]:
        entries = self._members + self._read_attributes() + self._filled_attributes()
        return unchanged(entries, self._tables)

    def settings_guard(self) -> Callable[[], bool]:
        """A guard on the modules' numbers, flags, strings and Nones that tracing left alone."""
        entries = [
            (module, name, value)
            for module, before in self._attributes.items()
            for name, value in (_class_settings(type(module)) | before).items()
            if isinstance(value, _SETTINGS) and name != "training" and name[:2] != "__"
            if getattr(module, name, None) is value
        ]

        def guard() -> bool:
            for module, name, old in entries:
                if (new := getattr(module, name, None)) is not old and (
                    type(new) is not type(old) or new != old
                ):
                    return False
            return True

        return guard


def _class_settings(kind: type) -> dict[str, Any]:
    """The class attributes that a subclass of `Module` adds."""
    subclasses = [x for x in reversed(kind.__mro__) if x not in Module.__mro__]
    return {name: value for x in subclasses for name, value in vars(x).items()}


def _is_same_view(old: Tensor, new: Tensor) -> bool:
    return (old._storage, old._spec, old._offset) == (new._storage, new._spec, new._offset)


@contextlib.contextmanager
def guarding_modules(
    recording: Recording,
    roots: Iterable[Module],
    *,
    snapshot: Snapshot | None = None,
) -> Iterator[None]:
    """Guard a recording against changes to its modules' members and settings.

    A tensor that was read and then assigned anew, as by `self.count = self.count + 1`, is written.
    Unlike in eager mode, that changes the old tensor and drops the new one's history.
    """
    state = _ModuleState(recording, snapshot or Snapshot())
    with register_module_forward_pre_hook(state.add):
        for root in roots:
            state.add(root)
        try:
            yield
            changed = [
                (table, name, old)
                for table, name, old in state.reassigned()
                if not _is_same_view(old, table[name])
            ]
            state.write(changed)
        finally:
            for table, name, old in state.reassigned():
                table[name] = old
    recording.add_guard(state.members_guard())
    recording.add_guard(state.settings_guard())
