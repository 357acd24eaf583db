"""Taking gathered parameters out of an autograd graph, so that their memory is freed.

What a forward pass saved of such a parameter is replaced by a note of its place. Backward then
finds the values in the copy that is gathered for it. Whatever else still refers to the old copy
keeps it alive, and so stays valid.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from rillflow._core.annotations import Spec, Tensor
from rillflow._core.autograd.engine import count_consumers
from rillflow._core.autograd.graph import Node, Packed, overwritten
from rillflow._core.autograd.vjp import PrimitiveNode
from rillflow._core.storage import Storage
from rillflow._core.tensor import assemble
from rillflow.distributed.fsdp._parameter import Gathered


class _Place(NamedTuple):
    parameter: Gathered
    regather: Callable[[], None]
    spec: Spec
    offset: int
    version: int


def _restored(place: _Place) -> Tensor:
    if (version := place.parameter.shards._version) != place.version:
        raise overwritten("a sharded module", place.spec, place.version, version)
    if not place.parameter.is_gathered:
        place.regather()
    return assemble(place.spec, place.parameter.leaf._storage, place.offset, [0])


def forget(
    outputs: Iterable[Node],
    start: int,
    parameters: Mapping[Storage, Gathered],
    regather: Callable[[], None],
) -> None:
    """Go through the nodes behind `outputs` that were recorded since sequence number `start`."""
    for node in count_consumers(outputs, start):
        saved = getattr(node, "_saved", None) if isinstance(node, PrimitiveNode) else None
        for slot, value in saved.items() if saved else ():
            if type(value) is tuple and (parameter := parameters.get(value[1])) is not None:
                note = saved[slot] = object.__new__(Packed)  # type: ignore[index]
                version = parameter.shards._version
                note.packed = _Place(parameter, regather, value[0], value[2], version)
                note.unpack_hook = _restored
