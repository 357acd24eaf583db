"""A file's table of tensors, which its modules and programs refer to by number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.dtype import BY_NAME, Kind, uint8
from rillflow._core.spec import Spec, make_spec
from rillflow._core.tensor import Tensor
from rillflow.export._capture.tracer import place_of
from rillflow.export._saved.data import Unsavable, entry, expect, item
from rillflow.nn.parameter import Parameter
from rillflow.serialization._format import Damaged, Placer, check_counts


class Writing:
    def __init__(self) -> None:
        self.members: dict[str, Tensor] = {}
        """The parameters and buffers that a program may name."""
        self.tensors: list[Tensor] = []
        self._numbers: dict[Any, int] = {}

    def add(self, x: Tensor) -> int:
        if x._spec.kind or x.is_meta:
            raise Unsavable("a saved program cannot hold a sparse, global or meta tensor")
        if (key := (place_of(x), isinstance(x, Parameter))) not in self._numbers:
            self._numbers[key] = len(self.tensors)
            self.tensors.append(x)
        return self._numbers[key]

    def table(self) -> list[dict[str, Any]]:
        return [
            {
                "dtype": x.dtype._name,
                "shape": list(x.shape),
                "device": str(x.device),
                "parameter": isinstance(x, Parameter),
                "requires_grad": isinstance(x, Parameter) and x.requires_grad,
            }
            for x in self.tensors
        ]


def packed(x: Tensor) -> Tensor:
    """The elements in row-major order, as the whole of a storage."""
    x = x.detach()
    is_whole = x.is_contiguous() and x._storage.nbytes == x.numel() * x.itemsize
    return x if is_whole else x.new_empty(x.shape).copy_(x)


class Reading:
    def __init__(
        self, table: Any, read: Callable[[int, Spec], Tensor], place: Placer, version: int
    ) -> None:
        """`read` gives a tensor's elements, and refuses a spec of another size than it has."""
        self.place, self.version, self.members = place, version, dict[str, Tensor]()
        self._tensors = []
        for number, stored in enumerate(expect(table, list, "the table of tensors")):
            dtype = entry(BY_NAME, stored["dtype"], "dtype")
            x = read(number, make_spec(check_counts("a tensor's sizes", stored["shape"]), dtype))
            if dtype._kind is Kind.BOOL and x.numel() and x.view(uint8).cpu().numpy().max() > 1:
                raise Damaged(f"tensor {number} has booleans other than 0 and 1")
            x = x.to(place(expect(stored["device"], str, "a device")))
            if expect(stored["parameter"], bool, "a flag"):
                x = Parameter(x, expect(stored["requires_grad"], bool, "a flag"))
            self._tensors.append(x)

    def tensor(self, number: Any) -> Tensor:
        return item(self._tensors, number, "tensor")
