"""Write the type stubs of the operators, which are published at run time. `--check` compares."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import rillflow  # noqa: F401
from rillflow._core import annotations
from rillflow._core.dispatch.operator import METHOD, NAMESPACES, PATHS, PROPERTY

PACKAGE = Path(__file__).parents[1] / "src" / "rillflow"
BUILT_IN = re.compile(r"(?<![\w.'\"])(bool|int|float|complex|slice|type|object|range)\b")
IMPORTS = {
    "builtins": "import builtins",
    "np": "import numpy as np",
    **{name: f"from typing import {name}" for name in ("Any", "Literal", "Unpack")},
    **{
        name: f"from collections.abc import {name}"
        for name in ("Callable", "Iterable", "Iterator", "Mapping", "Sequence")
    },
    **{name: f"from rillflow._core.annotations import {name}" for name in annotations.__all__},
}
MODULES = [
    module
    for name, module in sorted(sys.modules.items())
    if name.startswith(("rillflow._core.", "rillflow._ops.", "rillflow._tensor."))
]


class Text(str):
    """Stands in a signature as it is."""

    __repr__ = str.__str__


def import_of(name, function):
    """The import that gives a name in a function's annotations."""
    if name in IMPORTS:
        return IMPORTS[name]
    own = sys.modules[inspect.unwrap(function).__module__]
    home = next(module for module in (own, *MODULES) if name in vars(module))
    origin = getattr(vars(home)[name], "__module__", "")
    if origin == "rillflow":  # A public name hides its home, so take the first module that has it.
        home = next(m for m in (*MODULES, home) if vars(m).get(name) is vars(home)[name])
    return f"from {origin if origin.startswith('rillflow._') else home.__name__} import {name}"


def definition(name, function, imports, is_method):
    def annotation(text):
        if text is inspect.Signature.empty:
            return text
        text = BUILT_IN.sub(r"builtins.\1", text)
        for used in re.findall(r"(?<![\w.'\"])[A-Za-z_]\w*", text):
            if used not in ("None", "tuple", "list", "dict", "str", "bytes", "set"):
                imports.add(import_of(used, function))
        return Text(text)

    def default(value):
        plain = value is None or type(value) in (bool, int, str) or value == ()
        finite = type(value) is float and abs(value) < float("inf")
        return value if plain or finite or value is inspect.Signature.empty else Text("...")

    signature = inspect.signature(function)
    parameters = [
        p.replace(annotation=annotation(p.annotation), default=default(p.default))
        for p in signature.parameters.values()
        if not (p.name == "out" and (is_method or name.endswith("_")))
    ]
    if is_method:
        parameters[0] = inspect.Parameter("self", parameters[0].kind)
    if name in ("__eq__", "__ne__"):
        parameters[1] = parameters[1].replace(annotation=Text("builtins.object"))
    signature = signature.replace(
        parameters=parameters, return_annotation=annotation(signature.return_annotation)
    )
    text = inspect.cleandoc(function.__doc__ or "").replace("\\", "\\\\").replace("\n", "\n    ")
    return f"def {name}{signature}:\n    " + (f'"""{text}"""' if text else "...")


def stub(forms, source):
    """What the source re-exports by hand, with `import x as x`, is kept."""
    imports = {match[0] for match in re.finditer(r"^from \S+ import (\w+) as \1$", source, re.M)}
    definitions, is_class = [], METHOD in forms
    for form in forms:
        for name, function in sorted(NAMESPACES[form].items()):
            text = definition(name, function, imports, is_class)
            definitions.append("@property\n" * (form is PROPERTY) + text)
    body = "\n".join(definitions)
    if is_class:
        body = "class TensorMethods:\n    " + body.replace("\n", "\n    ")
    head = '# Written by `make stubs`.\n# mypy: disable-error-code="override, misc"\n'
    return head + "\n".join(sorted(imports)) + "\n\n" + body + "\n"


def tidied(text, path):
    for command in ["check", "--select=I", "--fix-only", "--quiet"], ["format", "--quiet"]:
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename", str(path), "-"]
        text = subprocess.run(ruff, input=text, capture_output=True, text=True, check=True).stdout
    return text


def main():
    files = {"_core/methods.pyi": [METHOD, PROPERTY]} | {
        f"{path.replace('.', '/') or '_operators'}.pyi": [form]
        for form, path in PATHS.items()
        if path != "Tensor"
    }
    stale = []
    for name, forms in files.items():
        path = PACKAGE / name
        text = tidied(stub(forms, path.with_suffix(".py").read_text()), path)
        if not path.exists() or path.read_text() != text:
            stale.append(name)
            if "--check" not in sys.argv:
                path.write_text(text)
    if stale and "--check" in sys.argv:
        sys.exit(f"out of date: {', '.join(stale)}; run `make stubs`")


if __name__ == "__main__":
    main()
