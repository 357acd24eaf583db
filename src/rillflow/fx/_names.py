"""Names for nodes and variables, and the paths by which functions are known."""

from __future__ import annotations

import builtins
import keyword
import re
import sys
import unicodedata
from typing import Any

from rillflow._core import dialect
from rillflow._core.dialect import own_module
from rillflow.fx._patching import unpatched

_RESERVED = frozenset((
    *keyword.kwlist, *vars(builtins), "NoneType", "device", "inf", "nan", *dialect.DIALECTS,
)) - {"_"}  # fmt: skip
_NUMBERED = re.compile(r"(.+)_(\d{1,9})")
_PREFIXED = ("rillflow.fft", "rillflow.linalg", "rillflow.special")
_RENAMED = {"logsigmoid": "log_sigmoid"}


def is_identifier(text: object) -> bool:
    """Whether Python reads this text as one name, and as just that name."""
    return (
        type(text) is str
        and text.isidentifier()
        and not keyword.iskeyword(text)
        and text != "__debug__"
        and unicodedata.is_normalized("NFKC", text)
    )


class Namespace:
    """Gives out identifiers, each of them once."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self._numbers: dict[str, int] = {}

    def create_name(self, candidate: str, obj: object = None) -> str:
        """A free name like `candidate`. It is a reserved one only if that stands for `obj`."""
        name = re.sub(r"[^0-9A-Za-z_]+", "_", candidate) or "_unnamed"
        name = f"_{name}" if name[0].isdigit() else name
        match = _NUMBERED.fullmatch(name)
        stem, number = (match[1], int(match[2])) if match else (name, 0)
        if name in self.used or (name in _RESERVED and not _stands_for(name, obj)):
            number = self._numbers.get(stem, 0) or 1
            while (name := f"{stem}_{number}") in self.used:
                number += 1
        if number:
            self._numbers[stem] = number
        self.used.add(name)
        return name


def _stands_for(name: str, obj: object) -> bool:
    if obj is None or not is_identifier(name):
        return False
    return vars(builtins).get(name, obj) is obj


def _module_of(target: Any) -> str:
    name = own_module(target) if hasattr(target, "__module__") else None
    return "operator" if name == "_operator" else str(name or "")


def name_for(target: Any) -> str:
    """What a node with this target is called, unless the name is taken."""
    if isinstance(target, str):
        name = target[2:-2] if target.startswith("__") and target.endswith("__") else target
    else:
        name = str(getattr(target, "__name__", type(target).__name__))
        if (module := _module_of(target)) in _PREFIXED:
            name = f"{module.removeprefix('rillflow.')}_{name}"
        elif module == "rillflow.nn.functional":
            name = _RENAMED.get(name, name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def location(target: Any) -> tuple[str, str] | None:
    """The module and the name by which a function or a class can be imported."""
    module, name = _module_of(target), getattr(target, "__name__", None)
    if not all(map(is_identifier, [*module.split("."), name])):
        return None
    found = vars(sys.modules[module]).get(str(name)) if module in sys.modules else None
    return (module, str(name)) if unpatched(found) is target else None


def public_path(target: Any) -> str | None:
    """Where one of the package's own functions or classes is, from the package down."""
    name = getattr(target, "__qualname__", None)
    if not f"{_module_of(target)}.".startswith("rillflow.") or not isinstance(name, str):
        return None
    inner = _module_of(target).split(".")[1:]
    for path in [name], [*inner, name]:
        found: Any = sys.modules["rillflow"]
        for step in path:
            found = getattr(found, step, None)
        if found is target and not any(step.startswith("_") for step in path[:-1]):
            return ".".join(path)
    return None


def qualified_name(target: Any) -> str:
    """A function's or a class's dotted name, as the program would spell it."""
    if path := public_path(target):
        return dialect.qualified(path)
    name = getattr(target, "__name__", type(target).__name__)
    module = _module_of(target)
    if module.startswith("rillflow."):
        return dialect.qualified(name)
    return f"{module}.{name}" if module else str(name)
