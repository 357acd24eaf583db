"""The `weight` of a layer in int8, for code that reads it and does not call the layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.dispatch.overrides import DisableTorchFunctionSubclass
from rillflow._core.pytree import tree_map
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor, assemble

_METADATA = frozenset({
    "__len__", "device", "dim", "dtype", "element_size", "grad", "is_complex", "is_cpu", "is_cuda",
    "is_floating_point", "is_meta", "layout", "ndim", "numel", "requires_grad", "shape", "size",
})  # fmt: skip
_ITSELF = frozenset(("data", "detach"))
_WRITES = frozenset(("__set__", "__delete__", "__setitem__"))


class FloatView(Tensor):
    """A read-only tensor whose values are worked out each time that an operator takes it.

    Models often ask a weight only for its dtype or device, which must not cost a conversion.
    """

    _values: Callable[[], Tensor]

    @classmethod
    def of(cls, spec: Spec, values: Callable[[], Tensor]) -> Tensor:
        """`values` gives a fresh tensor of this spec."""
        view = assemble(spec, None, 0, [0], cls)  # type: ignore[arg-type]
        del view._storage
        vars(view)["_values"] = values
        return view

    def __getattr__(self, name: str) -> Any:
        """Constructors such as `Parameter` are no operators, and reach for the memory itself."""
        if name != "_storage":
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self._storage = self._values()._storage
        return self._storage

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__.fget, "__name__", "")
        if name in _METADATA:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _ITSELF and args:
            return args[0]
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        target = (*args, *kwargs.values())[0] if writes else kwargs.get("out")
        if isinstance(target, cls):
            raise RuntimeError(
                "the weight of a quantized layer cannot be written; change the float model, and"
                " quantize it again"
            )

        def plain(x: Any) -> Any:
            return x._values() if isinstance(x, cls) else x

        return func(*tree_map(plain, args), **tree_map(plain, kwargs))
