"""The settings of the import aliases, as given to `enable`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

ALIASES = {
    "torch": "rillflow",
    "oneflow": "rillflow",
    "torchvision": "rillflow.vision",
    "flowvision": "rillflow.vision",
    "oneflow_onnx": "rillflow.onnx",
}
DIALECTS = {name: "torch" if name.startswith("torch") else "oneflow" for name in ALIASES}
VISION = {"torch": "torchvision", "oneflow": "flowvision"}
VERSIONS = {"torch": "2.13.0", "torchvision": "0.28.0", "oneflow": "1.0.0", "flowvision": "0.2.2"}


def default_aliases(oneflow_only: bool) -> dict[str, str]:
    return {x: own for x, own in ALIASES.items() if DIALECTS[x] == "oneflow" or not oneflow_only}


def runs_itself(package: str) -> bool:
    """Whether this is torchvision or flowvision, and installed: it then runs on the aliases."""
    if package not in VISION.values():
        return False
    finders = [x for x in sys.meta_path if not type(x).__module__.startswith("rillflow.")]
    specs = (finder.find_spec(package, None) for finder in finders)
    return any(spec and spec.origin for spec in specs)  # A mere folder has no origin.


@dataclass(frozen=True)
class Settings:
    aliases: Mapping[str, str] = field(default_factory=ALIASES.copy)
    lazy: bool = False
    verbose: bool = False
    version: str = VERSIONS["torch"]
    afresh: Sequence[str] = ()  # Packages to import again, since they may hold the real PyTorch.

    def own_name(self, name: str) -> str:
        """The name of the module that an import of `name` gives."""
        top, dot, rest = name.partition(".")
        return self.aliases.get(top, top) + dot + rest


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def flag(name: str, given: bool | None) -> bool:
    """`lazy` or `verbose`: as it was given, or else as its environment variable says."""
    return is_set(f"ONEFLOW_MOCK_TORCH_{name.upper()}") if given is None else bool(given)


def is_disabled() -> bool:
    """Whether the environment overrules a program that asks for the aliases."""
    return is_set("ONEFLOW_DISABLE_MOCK_TORCH")


def public_name(own: str, package: str = "torch") -> str:
    """PyTorch's or OneFlow's name for a path in rillflow."""
    top = VISION[package] if f"{own}.".startswith("rillflow.vision.") else package
    return top + own.removeprefix(ALIASES[top])
