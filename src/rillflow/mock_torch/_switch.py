"""Turns the aliases on and off, in this process and in those that it starts."""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
import sys
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from rillflow.mock_torch._aliases import Aliaser
from rillflow.mock_torch._settings import Settings, is_disabled

_VARIABLE = "RILLFLOW_MOCK_TORCH"
_SHIMS = str(Path(__file__).with_name("_shims"))
_prepare_child = spawn.get_preparation_data
_aliaser: Aliaser | None = None
_of_script: Aliaser | None = None  # Its dialect outlasts `disable`, for a later `enable`.


def current() -> Aliaser | None:
    return _aliaser


def switch(aliaser: Aliaser | None) -> None:
    """Use these aliases from now on, in place of the present ones."""
    global _aliaser
    sys.path[:] = [folder for folder in sys.path if folder != _SHIMS]
    if aliaser is not _aliaser:
        if _aliaser:
            _aliaser.uninstall()
        if aliaser:
            aliaser.install()
    _aliaser = aliaser
    spawn.get_preparation_data = _prepare_aliased_child if aliaser else _prepare_child
    for name, value in environment(aliaser.settings if aliaser else None).items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def turn_on(settings: Settings) -> None:
    """Turn the aliases on. Equal ones that are on already stay: libraries hold their classes."""
    if is_disabled() or (_aliaser and _aliaser.settings == settings):
        return
    aliaser = Aliaser(settings)
    if former := _aliaser or _of_script:
        aliaser.dialect = former.dialect if former.dialect in settings.aliases else None
        aliaser.serves_script = former.serves_script
    switch(aliaser)


def serve_script() -> None:
    """Let the script's own imports pick the dialect, whatever its libraries import before."""
    global _of_script
    if _aliaser:
        _of_script, _aliaser.serves_script = _aliaser, True


def environment(settings: Settings | None) -> dict[str, str]:
    """The variables that give a new Python process these settings. An empty one is to be unset."""
    path = os.environ.get("PYTHONPATH")
    folders = [folder for folder in path.split(os.pathsep) if folder != _SHIMS] if path else []
    return {
        "PYTHONPATH": os.pathsep.join([_SHIMS, *folders] if settings else folders),
        _VARIABLE: json.dumps(dataclasses.asdict(settings)) if settings else "",
    }


def follow_environment() -> None:
    """Turn the parent's aliases on."""
    if is_disabled():
        switch(None)  # This takes the shims off the path, so the real package is found.
    else:
        fields = json.loads(os.environ.get(_VARIABLE, "{}"))
        turn_on(Settings(**fields | {"afresh": ()}))  # They may be half imported by now.
        serve_script()


def inherit(name: str) -> None:
    """Turn the parent's aliases on, and put one in the place of the shim called `name`."""
    del sys.modules[name]
    follow_environment()
    importlib.import_module(name)


class _Inheritance:
    """Turns the aliases on in whichever process unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        assert _aliaser is not None
        return _follow_parent, (_aliaser.settings, _aliaser.dialect)


def _follow_parent(settings: Settings, dialect: str | None) -> None:
    turn_on(settings)
    serve_script()
    if _aliaser and _aliaser.dialect != dialect:  # A fork server may have picked one long ago.
        _aliaser.pick(dialect)


def _prepare_aliased_child(name: str) -> dict[str, Any]:
    """A spawned child's start-up data, with the aliases. The path that it inherits has no shims."""
    return {**_prepare_child(name), "aliases": _Inheritance()}
