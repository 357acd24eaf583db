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
READ_ONLY = "of a quantized layer cannot be written; change the float model, and quantize it again"


class FloatView(Tensor):
    """A read-only tensor whose values are worked out each time that an operator takes it.

    Models often ask a weight only for its dtype or device, which must not cost a conversion.
    """

    _values: Callable[[], Tensor]

    @classmethod
    def of(cls, spec: Spec, values: Callable[[], Tensor], offset: int = 0) -> Tensor:
        """`values` gives a tensor of this spec and offset."""
        view = assemble(spec, None, offset, [0], cls)  # type: ignore[arg-type]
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
        if name == "requires_grad_" and (*args, *kwargs.values())[1:] == (False,):
            return args[0]
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        writes = writes or kwargs.get("inplace", False)
        target = (*args, *kwargs.values())[0] if writes else kwargs.get("out")
        if isinstance(target, cls):
            raise RuntimeError(f"the weight {READ_ONLY}, or work on a clone()")
        values: list[Tensor] = []

        def plain(x: Any) -> Any:
            if not isinstance(x, cls):
                return x
            values.append(x._values())
            return values[-1]

        def guarded(x: Any) -> Any:
            """A write to a view of the values would be lost as well."""
            is_view = isinstance(x, Tensor) and any(x._storage is one._storage for one in values)
            return cls.of(x._spec, lambda: x, x._offset) if is_view and not x._spec.kind else x

        result = func(*tree_map(plain, args), **tree_map(plain, kwargs))
        return tree_map(guarded, result) if isinstance(result, Tensor | tuple) else result
