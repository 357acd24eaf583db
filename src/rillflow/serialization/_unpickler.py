"""Rebuilding a checkpoint's object, without running code that we were not told to trust."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import pickle
import re
import sys
from collections.abc import Iterable
from typing import Any, Protocol

from rillflow import _lazy, _moved
from rillflow._core.annotations import Device, DType, Layout, MemoryFormat, Spec, Tensor
from rillflow._core.device import META, usable_device
from rillflow._core.spec import make_spec
from rillflow._core.tensor import shape_only
from rillflow._distributed.placement import Placement
from rillflow._tensor.storage import TypedStorage, _whole_memory
from rillflow.serialization import _format, _legacy
from rillflow.serialization._format import Damaged, Placer, Unreadable, check_counts
from rillflow.serialization._input import BoundedUnpickler, Input
from rillflow.serialization._rebuilders import TENSOR_GLOBALS

_OWN_PACKAGES = {
    "torch": "rillflow", "torchvision": "rillflow.vision",
    "oneflow": "rillflow", "flowvision": "rillflow.vision",
}  # fmt: skip
_FRAMEWORKS = {"torchvision": "torch", "flowvision": "oneflow"}
_PLACEMENT_AS_DEVICE = r"\w+\.placement\(type=\"(\w+)\", ranks=(.*)\)"
"""Release 0.1.0 saved a placement as a device with this name."""
_UNALTERABLE = (Tensor, TypedStorage, DType, Device, MemoryFormat, Layout)


def _own_path(path: str) -> str:
    top, dot, rest = path.partition(".")
    return _OWN_PACKAGES.get(top, top) + dot + rest


def _importable_path(path: str) -> str:
    """The aliases know best what a vision package's name means: an installed one runs itself."""
    framework = _FRAMEWORKS.get(path.partition(".")[0], "")
    is_aliased = getattr(sys.modules.get(framework), "__name__", None) == "rillflow"
    return path if is_aliased else _own_path(path)


def _is_at(value: Any, path: str) -> bool:
    """Whether a path leads to this class or function of rillflow's. Nothing is imported."""
    module, _, name = _own_path(path).rpartition(".")
    is_ours = module.partition(".")[0] == "rillflow" and module in sys.modules
    return is_ours and vars(sys.modules[module]).get(name, object()) is value


def _by_name(entries: Iterable[Any]) -> dict[str, Any]:
    pairs = (
        x if isinstance(x, tuple) else (x, f"{x.__module__}.{x.__qualname__}") for x in entries
    )
    return {name: value for value, name in pairs}


def _encoded(text: str, encoding: str) -> bytes:
    """A safe `codecs.encode`, by which protocol 2 stores bytes. The real one imports codecs."""
    if encoding not in ("latin1", "latin-1"):
        raise refusal(f"run the codec {encoding}")
    return str.encode(text, "latin1")


def _text(text: str) -> str:
    """A safe `str`, by which older files store `torch.__version__`. The real one imports codecs."""
    return str.__str__(text)


_PLAIN_GLOBALS = _by_name(
    [collections.OrderedDict, collections.Counter, set, frozenset, bytes, bytearray, complex]
) | {"_codecs.encode": _encoded, "builtins.str": _text, "builtins.unicode": _text}
_allowed: dict[str, Any] = {}
_own: dict[str, Any] = {}


def allow_own(entries: Iterable[Any]) -> None:
    """For an upper layer's tensors, which `clear_safe_globals` must leave loadable."""
    _own.update(_by_name(entries))


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` call these classes and functions, or (object, "module.name") pairs, by default."""
    _allowed.update(_by_name(safe_globals))


def get_safe_globals() -> list[Any]:
    """The classes and functions that `add_safe_globals` has allowed."""
    return list(_allowed.values())


def clear_safe_globals() -> None:
    """Take back all that `add_safe_globals` has allowed."""
    _allowed.clear()


class safe_globals(contextlib.AbstractContextManager[None]):
    """Like `add_safe_globals`, for the length of a `with` block.

    >>> import argparse, io
    >>> flow.save(argparse.Namespace(lr=0.1), file := io.BytesIO())
    >>> with flow.serialization.safe_globals([argparse.Namespace]):
    ...     flow.load(io.BytesIO(file.getvalue()))
    Namespace(lr=0.1)
    """

    def __init__(self, safe_globals: Iterable[Any]) -> None:
        self._entries = _by_name(safe_globals)

    def __enter__(self) -> None:
        self._added = self._entries.keys() - _allowed.keys()
        _allowed.update(self._entries)

    def __exit__(self, *exception: object) -> None:
        for name in self._added:
            _allowed.pop(name, None)


class Refusal(pickle.UnpicklingError):
    """The file asks to run code that we were not told to trust."""


def refusal(deed: str, other_way: str = "") -> Refusal:
    unset = f"unset {_format.FORCE_SAFE} and " * _format.is_set(_format.FORCE_SAFE)
    return Refusal(
        f"load: the file would {deed}. If you trust it, {unset}pass weights_only=False{other_way}"
    )


class Source(Protocol):
    """A checkpoint in some format: the pickle that describes its object, and its storages."""

    description: Input

    def read(self, key: str, spec: Spec) -> Tensor: ...


class GuardedUnpickler(BoundedUnpickler):
    """Resolves only the format's names, plain containers and allowed names, unless `trusted`."""

    def __init__(self, input: Input, names: dict[str, Any], trusted: bool, **options: Any) -> None:
        super().__init__(input, **{"encoding": "utf-8", **options})
        self._known = _own | _allowed | ({} if trusted else _PLAIN_GLOBALS) | names
        self._trusted = trusted

    def find_class(self, module: str, name: str) -> Any:
        if (path := f"{'builtins' if module == '__builtin__' else module}.{name}") in self._known:
            return self._known[path]
        from rillflow.serialization._counterparts import counterpart  # Few files come this far.

        found = counterpart(module, name) or _moved.find(_own_path(module), name)
        if not self._trusted:
            # The file may be in another dialect than the program.
            for value in (_own | _allowed).values():
                if (found is not None and value is found) or _is_at(value, path):
                    return value
            allow = ", or allow that name with rillflow.serialization.add_safe_globals"
            raise refusal(f"run {path}", allow)
        return super().find_class(_importable_path(module), name) if found is None else found

    def load_build(self) -> None:
        target = self.stack[-2]
        shared = callable(target) and type(target) not in (_own | _allowed).values()
        if not self._trusted and (shared or isinstance(target, _UNALTERABLE)):
            raise refusal(f"alter a {type(target).__name__}")
        super().load_build()  # type: ignore[misc]

    def _check_call(self) -> None:
        """Refuse `bytes(n)`, `bytearray(n)` and `Tensor(n)`, which allocate any amount."""
        callee, arguments = self.stack[-2:]
        if self._trusted or not (callee is bytes or callee is bytearray or callee is Tensor):
            return
        if not all(isinstance(x, bytes | str) for x in arguments):
            raise refusal(f"make a {callee.__name__} object of any size")

    def load_reduce(self) -> None:
        self._check_call()
        super().load_reduce()  # type: ignore[misc]

    def load_newobj(self) -> None:
        self._check_call()
        super().load_newobj()  # type: ignore[misc]


class Unpickler(GuardedUnpickler):
    """Reads PyTorch's pickles, whose storages are kept outside them."""

    def __init__(self, source: Source, place: Placer, trusted: bool, **options: Any) -> None:
        names = TENSOR_GLOBALS | {_legacy.EMBEDDED: functools.partial(embedded, place=place)}
        super().__init__(source.description, names, trusted, **options)
        self._source, self._place = source, place
        self._vectors: dict[str, Tensor] = {}

    def load_reduce(self) -> None:
        callee, arguments = self.stack[-2:]
        name = arguments[0] if callee is Device and arguments else None
        if isinstance(name, str) and (match := re.fullmatch(_PLACEMENT_AS_DEVICE, name)):
            self.stack[-2:] = Placement, (match[1], _lazy.module("json").loads(match[2]))
        super().load_reduce()

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # The legacy format keeps a layer's source beside its class.
            return identity[1]
        _, dtype, key, location, count, *view = identity
        if any(view):
            raise Unreadable("it has views of storages, as PyTorch wrote them before 0.4")
        if not isinstance(dtype, DType):
            raise Damaged("a storage has no dtype")
        if key not in self._vectors:
            spec = make_spec(check_counts("the sizes of storages", [count]), dtype)
            is_meta = (device := self._place(location)) is META
            vector = shape_only(spec.on(META)) if is_meta else self._source.read(key, spec)
            self._vectors[key] = vector if vector.device is device else vector.to(device)
        vector = self._vectors[key]
        return TypedStorage._over(vector if vector.dtype is dtype else _whole_memory(vector, dtype))


def embedded(data: bytes, place: Placer = usable_device) -> Any:
    """A storage in a plain pickle, where PyTorch writes it as a legacy checkpoint of its own."""
    return Unpickler(_legacy.Reader(Input(io.BytesIO(data))), place, trusted=False).load()
