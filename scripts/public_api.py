"""Find the public names, and write their snapshot, `tests/public_api.txt`.

A module is public if no part of its path starts with an underscore. Its public names are those in
`__all__` or, without one, all that have no leading underscore.
"""

import ast
import enum
import functools
import importlib
import inspect
import math
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

import rillflow

SNAPSHOT = Path(__file__).parents[1] / "tests" / "public_api.txt"
Parameter = inspect.Parameter


class Entry(NamedTuple):
    owner: str
    """The module or class that holds it."""
    name: str
    value: Any
    is_member: bool = False

    @property
    def path(self):
        return f"{self.owner}.{self.name}"


def modules():
    root = Path(rillflow.__file__).parent
    paths = (file.relative_to(root.parent).with_suffix("").parts for file in root.rglob("*.py"))
    names = (".".join(parts).removesuffix(".__init__") for parts in paths)
    public = sorted((x for x in names if "._" not in x), key=lambda x: (x.count("."), x))
    return [importlib.import_module(name) for name in public]


def names_in(module):
    names = vars(module).get("__all__")
    if names is None:
        names = [name for name in vars(module) if not name.startswith("_")]
    if loader := vars(module).get("__getattr__"):
        names = [*names, *inspect.getclosurevars(loader).nonlocals.get("homes", ())]
    return sorted(set(names))


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "rillflow"


@functools.cache
def exports():
    """What the modules publish, those nearest the top first."""
    return [
        Entry(module.__name__, name, getattr(module, name))
        for module in modules()
        for name in names_in(module)
    ]


@functools.cache
def homes():
    """The main entry of each class and function: the one nearest the top, under its own name."""
    found = {}
    for entry in sorted(exports(), key=lambda x: x.name != getattr(x.value, "__name__", None)):
        if inspect.isclass(entry.value) or inspect.isroutine(entry.value):
            found.setdefault(id(entry.value), entry)
    return found


def public_bases(cls):
    """The nearest public classes that a class derives from."""
    bases = [base for base in cls.__mro__[1:] if id(base) in homes()]
    return [x for x in bases if not any(x in other.__mro__[1:] for other in bases)]


def members(entry):
    """A class's public attributes, but for those that it just inherits from a public class."""
    cls = entry.value
    if not inspect.isclass(cls) or homes()[id(cls)] is not entry:
        return []
    inherited = {x for base in public_bases(cls) for x in base.__mro__}
    owners = [x for x in cls.__mro__ if is_ours(x) and x not in inherited]
    names = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
    return [Entry(entry.path, name, member(cls, name), True) for name in sorted(names)]


def member(cls, name):
    return getattr(cls, name) if hasattr(cls, name) else inspect.getattr_static(cls, name)


def entries():
    return [x for entry in exports() for x in (entry, *members(entry))]


def is_documented_kind(value):
    """Whether a value carries a docstring of its own, as a constant cannot."""
    kinds = type | types.ModuleType | property | functools.cached_property | functools.partial
    return isinstance(value, kinds) or inspect.isroutine(value)


def docstring(entry):
    """An entry's docstring. A member without one has that of the member that it overrides."""
    values = [entry.value]
    if entry.is_member:
        owners = filter(is_ours, resolve(entry.owner).__mro__)
        values += [member(owner, entry.name) for owner in owners if entry.name in vars(owner)]
    return inspect.cleandoc(next((x.__doc__ for x in values if x is not None and x.__doc__), ""))


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    if isinstance(value, tuple) and all(_default(x) is x for x in value):
        return value
    is_finite = type(value) is float and math.isfinite(value)
    if is_finite or value is None or value is Parameter.empty or type(value) in (bool, int, str):
        return value
    return _Text(repr(value) if isinstance(value, rillflow.dtype | float) else "...")


def signature(value):
    """A callable's parameters, with no types, and with `...` for defaults that have no literal."""
    if isinstance(value, enum.EnumType) or not (inspect.isclass(value) or inspect.isroutine(value)):
        return ""
    if inspect.isclass(value) and inspect.isfunction(value.__init__):
        value = functools.partial(value.__init__, None)  # Not `__new__`, which may take anything.
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # Built-in, as the constructors of exceptions are.
        return ""
    plain = [x.replace(annotation=x.empty, default=_default(x.default)) for x in parameters]
    return str(inspect.Signature(plain))


def _lines(entry):
    yield f"{entry.path}{signature(entry.value)}"
    if inspect.isclass(entry.value) and homes().get(id(entry.value)) is entry:
        yield from (f"{entry.path} < {homes()[id(x)].path}" for x in public_bases(entry.value))


def snapshot():
    """A line for each module, name and public base class."""
    lines = {x.__name__ for x in modules()} | {x for entry in entries() for x in _lines(entry)}
    return sorted(lines)


def resolve(path):
    """What a dotted name gives, wherever it is defined by now."""
    owner, _, name = path.rpartition(".")
    holder = sys.modules.get(owner) or (resolve(owner) if owner else None)
    if holder is None or (path in sys.modules and not hasattr(holder, name)):
        return sys.modules[path]
    return member(holder, name) if inspect.isclass(holder) else getattr(holder, name)


def _parameters(text):
    """The positional names; the default of each name; which are keywords; the open ends."""
    found = ast.parse(f"def f{text}: pass").body[0].args
    positional = [x.arg for x in found.posonlyargs + found.args]
    given = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [x.arg for x in found.kwonlyargs]
    defaults = {name: x and ast.unparse(x) for name, x in zip(names, given, strict=True)}
    ends = {stars for stars, x in (("*", found.vararg), ("**", found.kwarg)) if x}
    return positional, defaults, set(names[len(found.posonlyargs) :]), ends


def is_compatible(old, new):
    """Whether every call that fits the signature `old` means the same under `new`."""
    if old == new or not (old and new):
        return old in (new, "")
    positional, defaults, keywords, ends = _parameters(old)
    now_positional, now_defaults, now_keywords, now_ends = _parameters(new)
    return (
        now_positional[: None if "*" in ends else len(positional)] == positional
        and keywords <= now_keywords
        and ends <= now_ends
        and all(default in (None, now_defaults[name]) for name, default in defaults.items())
        and all(default or name in defaults for name, default in now_defaults.items())
    )


def broken_promises(lines):
    """The lines of a snapshot that no longer hold, each with the reason."""
    modules()
    for line in lines:
        path, parenthesis, rest = line.partition("(")
        try:
            value, *base = map(resolve, path.split(" < "))
        except (AttributeError, KeyError):
            yield f"{line} is gone"
            continue
        if base and not issubclass(value, base[0]):
            yield f"{line} no longer holds"
        elif not is_compatible(parenthesis + rest, now := signature(value)):
            yield f"{line} is now {now or 'not callable'}"


if __name__ == "__main__":
    for promise in broken_promises(SNAPSHOT.read_text().splitlines()):
        print(f"dropped: {promise}")
    SNAPSHOT.write_text("\n".join(snapshot()) + "\n")
