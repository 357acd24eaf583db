"""Write the index of the installed PyTorch's modules and names, which the aliases read.

It holds names, the kind of thing that each is, and which of them are one object.
`rillflow/mock_torch/_index.py` describes the format.
"""

import argparse
import ast
import contextlib
import enum
import gzip
import importlib
import inspect
import re
import sys
import typing
import warnings
from collections import defaultdict
from pathlib import Path

from rillflow.mock_torch._index import FILE, Kind

PACKAGES = "torch", "functorch"
# These are read and not imported: they are programs, or change the process that imports them.
NOT_IMPORTED = re.compile(r"\.(testing\._internal|_vendor|examples?|_strobelight|__main__)\b")
OPERATOR_NAMESPACES = "aten", "c10d", "_c10d_functional", "prims", "profiler", "quantized"


def source_files(package):
    root = Path(importlib.import_module(package).__file__).parent
    for file in sorted(root.rglob("*.py")):
        parts = file.relative_to(root.parent).with_suffix("").parts
        if all(part.isidentifier() for part in parts):
            yield ".".join(parts).removesuffix(".__init__"), file


def read_names(statements):
    """The names that a module's source binds, for one that cannot be imported."""
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield node.name, Kind.CLASS
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, Kind.FUNCTION
        elif isinstance(node, ast.ImportFrom) and node.module != "__future__":
            yield from ((x.asname or x.name, Kind.CLASS) for x in node.names if x.name != "*")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((x.id, Kind.VALUE) for x in targets if isinstance(x, ast.Name))
        elif isinstance(node, ast.If | ast.Try):
            yield from read_names(node.body + node.orelse)


def members(owner):
    names = set(dir(owner))
    if is_module(owner):  # `dir` misses what a module makes on demand, such as its settings.
        names.update(dir(type(owner)))
        for listing in "__all__", "_deprecated_attrs", "_config":
            if isinstance(listed := vars(owner).get(listing), list | tuple | dict):
                names.update(name.partition(".")[0] for name in listed if isinstance(name, str))
    for name in sorted(names):
        if name.isidentifier() and (not name.startswith("__") or name == "__version__"):
            with contextlib.suppress(Exception):
                yield name, getattr(owner, name)


def is_module(value):
    return issubclass(type(value), type(sys))


def is_ours(module):
    return isinstance(module, str) and module.partition(".")[0] in PACKAGES


def kind_of(value):
    if value is None or value is False:
        return Kind.NONE if value is None else Kind.FALSE
    if isinstance(value, typing.TypeVar):
        return Kind.TYPE_VARIABLE
    if inspect.isclass(value) and issubclass(value, BaseException):
        return Kind.WARNING if issubclass(value, Warning) else Kind.EXCEPTION
    if inspect.isclass(value) or typing.get_origin(value) or type(value).__module__ == "typing":
        return Kind.CLASS
    return Kind.FUNCTION if callable(value) else Kind.VALUE


def definition(value):
    """The module and the name that a class or function gives as its own."""
    with contextlib.suppress(Exception):
        if isinstance(value.__module__, str) and isinstance(value.__name__, str):
            return value.__module__, value.__name__
    return None, None


def foreign_path(value):
    """Where another library has this, if PyTorch merely imports it."""
    if is_module(value):
        return None if is_ours(value.__name__) else f"{value.__name__}:"
    module, name = definition(value)
    if module and not is_ours(module) and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    return None


def is_enumeration(value):
    return inspect.isclass(value) and (issubclass(value, enum.Enum) or "__entries" in vars(value))


def prominence(place):
    module, name = place
    return "._" in f"{module}.{name}", module.startswith("functorch"), module.count("."), place


def collect():
    """Each namespace's entries, and which of the namespaces are modules."""
    files = {name: file for package in PACKAGES for name, file in source_files(package)}
    for name in files:
        if not NOT_IMPORTED.search(name):
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
    loaded = {name: x for name, x in sys.modules.items() if is_ours(name) and x is not None}
    del loaded["torch.ops"], loaded["torch.classes"]  # They make up any name that is asked for.
    paths = {id(module): name for name, module in loaded.items() if module.__name__ == name}
    modules = {*files, *loaded}
    modules |= {x[:end] for x in modules for end in range(len(x)) if x[end] == "."}
    entries = {name: {} for name in modules}
    for name in files.keys() - loaded.keys():
        with contextlib.suppress(SyntaxError):  # It is for a later Python.
            found = read_names(ast.parse(files[name].read_bytes()).body)
            entries[name] = {x: kind.value for x, kind in found if not x.startswith("__")}

    warnings.simplefilter("ignore")  # Some of those imports have turned them on again.
    torch = loaded["torch"]
    functions = dict.fromkeys(
        ["torch._VF", "torch._C._VariableFunctions"], torch._C._VariableFunctions
    )
    entries["torch._C._VariableFunctions"] = {}
    places, values = defaultdict(list), {}
    for module, owner in (loaded | functions).items():
        for name, value in members(owner):
            if foreign := foreign_path(value):
                entries[module][name] = f"{Kind.FOREIGN.value}{foreign}"
            elif id(value) in paths:
                if paths[id(value)] != f"{module}.{name}":
                    entries[module][name] = f"{Kind.MODULE.value}{paths[id(value)]}"
            elif callable(value) or is_ours(type(value).__module__):
                places[id(value)].append((module, name))
                values[id(value)] = value
            else:
                entries[module][name] = kind_of(value).value

    def is_offered(place):
        namespace = vars(loaded[place[0]]) if place[0] in loaded else {}
        is_package = "__path__" in namespace or place[0] == "torch.nn.functional"
        return is_package or place[1] in (namespace.get("__all__") or ())

    for key, found in places.items():
        value, found = values[key], sorted(found, key=prominence)
        home = definition(value) if definition(value) in found else found[0]
        offers = [x for x in found if x == home or (is_offered(x) and not prominence(x)[0])]
        for module, name in found:
            entries[module][name] = f"{Kind.SAME.value}{'.'.join(home)}"
        listed = ",".join(map(".".join, offers)) if offers != [home] else ""
        entries[home[0]][home[1]] = kind_of(value).value + listed
        if is_enumeration(value) and ".".join(home) not in modules:
            entries[".".join(home)] = dict.fromkeys(value.__members__, Kind.VALUE.value)

    entries["torch.Tensor"] = {name: kind_of(value).value for name, value in members(torch.Tensor)}
    for schema in torch._C._jit_get_all_schemas():
        namespace, _, name = schema.name.partition("::")
        if namespace in OPERATOR_NAMESPACES:
            entries.setdefault(f"torch.ops.{namespace}", {})[name] = Kind.FUNCTION.value
    return torch.__version__.partition("+")[0], entries, modules


def text(version, entries, modules):
    packages = {name.rpartition(".")[0] for name in modules}
    lines = [version]
    for path, names in sorted(entries.items()):
        role = "package" if path in packages else "module" if path in modules else "object"
        lines.append(" ".join([path, role, *(f"{x}={names[x]}" for x in sorted(names))]))
    return "\n".join(lines)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with warnings.catch_warnings(action="ignore"):
        version, entries, modules = collect()
    FILE.write_bytes(gzip.compress(text(version, entries, modules).encode(), mtime=0))
    print(f"{FILE.name}: {len(modules)} modules, {sum(map(len, entries.values()))} names")


if __name__ == "__main__":
    main()
