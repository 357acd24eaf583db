"""NVIDIA's C headers, from the wheels that are installed: constants and functions' parameters."""

import functools
import re
import sys
from pathlib import Path

import pytest


@functools.cache
def _text(name):
    found = (x for folder in sys.path for x in Path(folder).glob(f"nvidia/*/include/{name}"))
    if (path := next(found, None)) is None:
        pytest.skip(f"{name} is not installed; `make test-cuda-headers` installs it")
    return re.sub(r"//.*", "", re.sub(r"(?s)/\*.*?\*/", "", path.read_text(errors="replace")))


def text(*headers):
    return "\n".join(map(_text, headers))


def constant(source, name):
    """The value of an enumerator or a macro that is written as a number."""
    found = re.search(rf"\b{name}(?:_AS_INT)?\s*(?:=|\s)\s*\(?(?:\(void\s*\*\))?(-?\w+)", source)
    assert found, f"{name} is not in the headers"
    return int(found[1].rstrip("uUlL"), 0)


def _letter(source, declaration):
    if "*" in declaration or "[" in declaration:
        return "p"
    kind = " ".join(x for x in declaration.split()[:-1] if x != "const")
    plain = {
        "int": "i", "unsigned int": "u", "unsigned": "u", "int64_t": "q", "long long int": "q",
        "uint64_t": "Q", "size_t": "Q", "unsigned long long": "Q",
    }  # fmt: skip
    if kind in plain:
        return plain[kind]
    if kind.startswith("enum ") or re.search(rf"typedef\s+enum[^;]*\}}\s*{kind}\s*;", source):
        return "i"
    alias = re.search(rf"typedef\s+([^;{{]*[\s*]{kind})\s*;", source)
    assert alias, f"the type {kind} is not in the headers"
    return _letter(source, alias[1])


def signature(source, name):
    """A function's parameters in the letters of `bindings`."""
    found = re.search(rf"\b{name}\s*\(([^()]*)\)\s*;", source)
    assert found, f"{name} is not in the headers"
    return "".join(_letter(source, x) for x in found[1].split(",") if x.strip() not in ("", "void"))


def check_module(module, prefix, *headers):
    """Compare a module's `SIGNATURES`, and its integers whose names have a prefix, with headers."""
    source, signatures = text(*headers), getattr(module, "SIGNATURES", {})
    constants = {name: x for name, x in vars(module).items() if name.startswith(prefix)}
    assert constants or signatures
    assert constants == {name: constant(source, name) for name in constants}
    assert signatures == {name: signature(source, name) for name in signatures}
