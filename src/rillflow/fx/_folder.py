"""Writes a graph module as a package."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from rillflow._core import dialect
from rillflow.fx._names import Namespace, is_identifier, location
from rillflow.fx.graph import Graph, PythonCode
from rillflow.nn.modules.module import Module
from rillflow.serialization import save

_MODULE = """\
{imports}


def {load}(name):
    import pathlib

    import {package}

    return {package}.load(pathlib.Path(__file__).with_name(name), weights_only=False)

{constants}

{function}


class {name}({alias}.nn.Module):
    def __init__(self):
        super().__init__()
        vars(self).update({load}("members.pt"))

    forward = forward
"""


def write(module: Module, code: PythonCode, folder: str | os.PathLike[str], name: str) -> None:
    """`module.py` has the code, `members.pt` the state, and `constants.pt` the other objects."""
    if not is_identifier(name) or name in code.globals or name in ("forward", "super", "vars"):
        raise ValueError(f"to_folder: module_name must be a free identifier, got {name!r}")
    package, names = dialect.current().package, Namespace()
    names.used |= {name, *code.globals}
    root = sys.modules["rillflow"]
    alias = next((key for key, x in code.globals.items() if x is root), None)
    alias = alias or names.create_name(package, root)
    imports = [f"import {package}" + f" as {alias}" * (alias != package)]
    constants: dict[str, Any] = {}
    for key, value in code.globals.items():
        if found := location(value):
            imports.append(f"from {found[0]} import {found[1]} as {key}")
        elif value is not root:
            constants[key] = value
    load = names.create_name("_load")
    source = _MODULE.format(
        imports="\n".join(imports),
        constants=f'\nglobals().update({load}("constants.pt"))\n' * bool(constants),
        function=code.src.strip(),
        load=load,
        package=package,
        alias=alias,
        name=name,
    )
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    state = {key: x for key, x in vars(module).items() if key not in ("_code", "meta")}
    save({key: x for key, x in state.items() if not isinstance(x, Graph)}, folder / "members.pt")
    if constants:
        save(constants, folder / "constants.pt")
    (folder / "module.py").write_text(source, encoding="utf-8")
    (folder / "__init__.py").write_text(f"from .module import {name}\n", encoding="utf-8")
