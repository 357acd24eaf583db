"""Saving and loading traced and scripted modules."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from types import FunctionType
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.dispatch.errors import named
from rillflow.export._saved import archive, methods
from rillflow.export._saved.archive import File
from rillflow.export._saved.calls import Calls
from rillflow.export._saved.data import Unsavable
from rillflow.export._saved.exported import holder
from rillflow.export._saved.tensors import Writing
from rillflow.export._saved.wrapping import Wrapper
from rillflow.jit._freezing import FrozenModule
from rillflow.jit._script import ScriptModule
from rillflow.jit._symbolic import scripted_methods
from rillflow.jit._trace import ScriptFunction, TopLevelTracedModule


class LoadedModule(Wrapper, ScriptModule):
    """What `load` gives."""


def _contents(m: Any, writing: Writing) -> dict[str, Any]:
    if isinstance(m, FrozenModule | ScriptFunction):
        return _contents(m._frozen if isinstance(m, FrozenModule) else m._module, writing)
    if isinstance(m, TopLevelTracedModule):
        return methods.encode(m._inner, m._for_saving(), writing)
    if isinstance(m, LoadedModule):
        bodies = (x for method in m._methods.values() for x in method.bodies.values())
        return methods.encode(m._inner, m._methods, writing, Calls in map(type, bodies))
    if isinstance(m, ScriptModule | FunctionType):
        return methods.encode(holder(m), scripted_methods(m), writing, with_attributes=True)
    raise TypeError(
        f"jit.save: needs what jit.trace or jit.script gave, not {describe(m)}. An ExportedProgram"
        " is saved by export.save, and a state dict by save"
    )


def save(m: Any, f: File, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
    """Write a traced or scripted module or function to a path or a binary file.

    A failure leaves an old file whole. What the file could not compute rightly, such as a branch
    on a value, is an error that names its line.
    """
    try:
        contents = _contents(m, writing := Writing())
    except Unsavable as error:
        raise named(error, "jit.save") from None
    archive.write("jit.save", f, contents, writing, _extra_files)


def load(
    f: File, map_location: Any = None, _extra_files: MutableMapping[str, Any] | None = None
) -> ScriptModule:
    """Read what `jit.save` or `export.save` wrote. It runs no code from the file.

    `map_location` is as for `flow.load`. Each key of `_extra_files` gets that file's bytes.

    >>> import io
    >>> flow.jit.save(flow.jit.trace(flow.relu, flow.ones(2)), file := io.BytesIO())
    >>> flow.jit.load(io.BytesIO(file.getvalue()))(flow.tensor([-1.0, 0.0, 2.0]))
    tensor([0., 0., 2.])
    """
    extra: dict[str, bytes] = {}
    root, found = archive.read(
        "jit.load", f, map_location, methods.decode, extra if _extra_files else None
    )
    if _extra_files:
        _extra_files.update({name: extra[name] for name in _extra_files if name in extra})
    return LoadedModule(root, found)
