"""Makes `import torch` and `import oneflow` give rillflow. `rillflow run` uses it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from rillflow.mock_torch import _settings, _switch, _versions

__all__ = ["disable", "enable"]

_VERSION = re.compile(r"\d[\w.+!-]*")  # It goes into package metadata as it is.


class _Undoable:
    """At the end of a `with` block, brings back the aliases that were on when it was made."""

    def __init__(self) -> None:
        self._before = _switch.current()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch.switch(self._before)


def _check_package(argument: str, name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier() or name == "rillflow":
        raise ValueError(f"enable: {argument} must name other top-level packages, got {name!r}")


class enable(_Undoable):
    """Let later imports of torch, oneflow, torchvision and flowvision give rillflow's modules.

    It acts at once, even where the real packages are imported already, and `with` undoes it.
    Child processes inherit it. Versions and package metadata report PyTorch 2.13.0, or
    `mock_version`. An installed torchvision or flowvision stays the real package, and runs on
    rillflow. With `oneflow_only`, torch stays the real one too, and torchvision runs on that.

    A name of PyTorch's that rillflow lacks gives a placeholder, which fails when used, and which
    `hasattr` does not find. With `lazy`, any missing name gives one, `hasattr` finds it, and
    `verbose` reports it. They default to `ONEFLOW_MOCK_TORCH_LAZY` and
    `ONEFLOW_MOCK_TORCH_VERBOSE`. `extra_dict` maps more top-level packages to the modules that
    replace them. `main_pkg` and `required_dependencies` name packages that may hold the real
    PyTorch already: they are imported afresh while the aliases are on. While
    `ONEFLOW_DISABLE_MOCK_TORCH` is set, it does nothing.

    >>> with flow.mock_torch.enable():
    ...     import torch.nn
    ...     print(torch.nn is flow.nn, torch.__version__)
    True 2.13.0
    """

    def __init__(
        self,
        lazy: bool | None = None,
        verbose: bool | None = None,
        extra_dict: Mapping[str, str] | None = None,
        *,
        main_pkg: str | None = None,
        mock_version: str | None = None,
        required_dependencies: Sequence[str] = (),
        oneflow_only: bool = False,
    ) -> None:
        if not isinstance(extra := {} if extra_dict is None else extra_dict, Mapping):
            raise TypeError(f"enable: extra_dict must be a dict, got {extra_dict!r}")
        for name, target in extra.items():
            _check_package("extra_dict", name)
            if not isinstance(target, str) or target.partition(".")[0] in ("", name):
                raise ValueError(
                    f"enable: extra_dict must map {name!r} to a module outside it, got {target!r}"
                )
        if not isinstance(required_dependencies, list | tuple):
            raise TypeError(
                f"enable: required_dependencies must be a list, got {required_dependencies!r}"
            )
        afresh = (*([] if main_pkg is None else [main_pkg]), *required_dependencies)
        for name in afresh:
            _check_package("main_pkg and required_dependencies", name)
        version = _settings.VERSIONS["torch"] if mock_version is None else mock_version
        if not isinstance(version, str) or not _VERSION.fullmatch(version):
            raise ValueError(f"enable: mock_version must be like '2.13.0', got {mock_version!r}")
        aliases = _settings.default_aliases(oneflow_only)
        known = _settings.Settings(dict(aliases)).own_name
        for name, target in extra.items():
            is_real = _settings.runs_itself(target.partition(".")[0])
            aliases[name] = target if is_real else known(target)
        lazy, verbose = _settings.flag("lazy", lazy), _settings.flag("verbose", verbose)
        super().__init__()
        _switch.turn_on(_settings.Settings(aliases, lazy, verbose, version, afresh))


class disable(_Undoable):
    """Let later imports give the real packages again. It acts at once, and `with` undoes it.

    >>> with flow.mock_torch.enable(), flow.mock_torch.disable():
    ...     hasattr(flow, "_dynamo")
    False
    """

    def __init__(self) -> None:
        super().__init__()
        _switch.switch(None)
