"""Counting the floating-point operations of products, convolutions and attention.

>>> layer = flow.nn.Linear(4, 3)
>>> with flow.utils.flop_counter.FlopCounterMode(display=False) as counter:
...     y = layer(flow.ones(10, 4))
>>> counter.get_total_flops()
240
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from rillflow._core.modes import modes
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module
from rillflow.utils._observer import observing

__all__ = ["FlopCounterMode"]

_ALL = "Global"


def _convolution(features: Tensor, weight: Tensor) -> tuple[str, int]:
    name = "convolution" if modes.backward is None else "convolution_backward"
    return name, features.numel() * math.prod(weight.shape[1:])


def _attention(q: Tensor, k: Tensor, v: Tensor) -> int:
    return math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def _recurrence(x: Tensor, weight: Tensor) -> int:
    return math.prod(x.shape[:2]) * weight.numel()


# By primitive, from its result and operands: PyTorch's name for the work, and its multiplications.
_PRODUCTS: dict[str, Callable[..., tuple[str, int]]] = {
    "matmul": lambda y, a, b: ("mm" if y.ndim == 2 else "bmm", y.numel() * a.shape[-1]),
    "linear": lambda y, x, w, bias: ("mm" if bias is None else "addmm", y.numel() * x.shape[-1]),
    "linear_weight_grad": lambda y, a, b: ("mm", a.numel() * b.shape[-1]),
    "conv": lambda y, x, w: _convolution(y, w),
    "biased_conv": lambda y, x, w, bias: _convolution(y, w),
    "conv_input_grad": lambda y, features, w: _convolution(features, w),
    "biased_conv_input_grad": lambda y, features, w, bias: _convolution(features, w),
    "conv_weight_grad": lambda y, features, x: _convolution(features, y),
    "attention": lambda y, q, k, v, *rest: ("bmm", _attention(q, k, v)),
    "attention_backward": lambda y, g, q, k, v, *rest: ("bmm", 2 * _attention(q, k, v)),
    "recurrent": lambda y, x, w, *rest: ("addmm", _recurrence(x, w)),
    "recurrent_backward": lambda y, x, h, w, *rest: ("mm", _recurrence(x, w)),
}


class FlopCounterMode:
    """Counts this thread's operations in a `with` block, forward and backward, for each module.

    A multiplication and its addition are two. With `display`, the block's end prints a table of the
    modules down to `depth`. `mods` is a hint that does nothing: modules are found as they run.
    """

    def __init__(
        self,
        mods: Module | list[Module] | None = None,
        depth: int = 2,
        display: bool = True,
        custom_mapping: Mapping[Any, Any] | None = None,
    ) -> None:
        if custom_mapping:
            raise NotImplementedError(
                "FlopCounterMode: custom_mapping is for PyTorch's operators, which rillflow lacks"
            )
        self.depth, self.display = depth, display
        self.flop_counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._block = contextlib.ExitStack()
        self._of_node: Sequence[str] = ()  # The modules that recorded the running backward node.
        self._callers: dict[str, Sequence[str]] = {}

    def __enter__(self) -> Self:
        self.flop_counts.clear()
        self._of_node = ()
        self._block.enter_context(observing(self._count))
        return self

    def __exit__(self, *exception: object) -> None:
        self._block.close()
        if self.display:
            print(self.get_table())

    def _count(self, name: str, operands: Sequence[Any], result: Any, paths: Sequence[str]) -> None:
        if modes.backward is None:
            self._callers.update({path: paths[:i] for i, path in enumerate(paths)})
        elif paths:  # A checkpoint runs its modules again, without those around them.
            paths = *self._callers.get(paths[0], ()), *paths
        else:
            paths = self._of_node
        if name not in _PRODUCTS:
            return
        kind, multiplications = _PRODUCTS[name](result, *operands)
        for path in dict.fromkeys((_ALL, *paths)):
            self.flop_counts[path][f"aten.{kind}"] += 2 * multiplications
        if node := tree_leaves(result)[0].grad_fn:
            node.register_prehook(lambda grads: setattr(self, "_of_node", paths))
            node.register_hook(lambda results, grads: setattr(self, "_of_node", ()))

    def get_total_flops(self) -> int:
        """The operations of the whole block."""
        return sum(self.flop_counts.get(_ALL, {}).values())

    def get_flop_counts(self) -> dict[str, dict[Any, int]]:
        """For "Global" and each module's path, the counts by operator, such as "aten.mm"."""
        return {path: dict(counts) for path, counts in self.flop_counts.items()}

    def _rows(self, depth: int | None) -> Iterator[tuple[str, int]]:
        for path in sorted(self.flop_counts, key=lambda path: (path != _ALL, path)):
            level = 0 if path == _ALL else path.count(".") + 1
            if depth is None or level <= depth:
                yield " " * level + path, self.flop_counts[path].total()
                for kind, count in self.flop_counts[path].items():
                    yield f"{' ' * level} - {kind}", count

    def get_table(self, depth: int | None = None) -> str:
        """The counts as text, for modules down to `depth`, or else to the counter's own."""
        total = self.get_total_flops()
        power = min(max(len(str(total)) - 2, 0) // 3, 4)
        unit = " KMBT"[power].strip()
        rows = [("Module", "FLOP", "% Total")] + [
            (name, f"{count / 1000**power:.3f}{unit}", f"{count / (total or 1):.2%}")
            for name, count in self._rows(self.depth if depth is None else depth)
        ]
        left, middle, right = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"{a:{left}}  {b:>{middle}}  {c:>{right}}" for a, b, c in rows)
