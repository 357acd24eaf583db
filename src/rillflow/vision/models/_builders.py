"""The functions that build a model by name, and give it weights."""

from __future__ import annotations

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, TypeVar

from rillflow import nn
from rillflow._core import dialect
from rillflow._core.checks import check_choice
from rillflow.vision.models._checkpoints import state_in
from rillflow.vision.models._hub import read_weights
from rillflow.vision.models._weights import WeightsEnum

__all__ = [
    "WeightsEnum", "get_model", "get_model_builder", "get_model_weights", "get_weight",
    "list_models",
]  # fmt: skip

M = TypeVar("M", bound=nn.Module, covariant=True)
Source = WeightsEnum | str | os.PathLike[str]

_MEMBER = re.compile(r"(\w+_Weights\.)?(DEFAULT|IMAGENET\w*)")
_CLASSES = 1000


class Builder(Protocol[M]):
    def __call__(
        self,
        pretrained: bool = False,
        progress: bool = True,
        *,
        weights: Source | None = None,
        **options: Any,
    ) -> M: ...


@dataclass(frozen=True)
class _Published:
    """The weights that each publisher has for a model."""

    name: str
    torchvision: type[WeightsEnum]
    timm: str | None
    in_flowvision: bool
    """Whether flowvision has the model. Its weights are torchvision's first ones."""

    def default(self, *, newest: bool) -> Source:
        """The weights that "DEFAULT" means if `newest`, and otherwise those of `pretrained`."""
        publisher, first = dialect.current().pretrained_from, self.torchvision["IMAGENET1K_V1"]
        if publisher == "torchvision":
            return self.torchvision["DEFAULT"] if newest else first
        if publisher == "flowvision" and self.in_flowvision:
            return first
        if publisher == "timm" and self.timm:
            return self.timm
        raise ValueError(
            f"{self.name} has no default weights from {publisher}; give weights= a file, or"
            f" {first} for torchvision's"
        )

    def resolve(self, weights: Source) -> Source:
        """Look up the name of published weights. Other strings, such as paths, stay as they are."""
        if weights == "DEFAULT":
            return self.default(newest=True)
        if isinstance(weights, os.PathLike) or (
            isinstance(weights, str) and not _MEMBER.fullmatch(weights)
        ):
            return weights
        return self.torchvision.verify(weights)


_MODELS: dict[str, tuple[Builder[nn.Module], _Published]] = {}


def load_weights(
    model: nn.Module, name: str, weights: Source, progress: bool = True, keep: str | None = None
) -> None:
    """Load all of a model's values, but for those whose names start with `keep`."""
    if name in _MODELS:
        weights = _MODELS[name][1].resolve(weights)
    own = model.state_dict()
    if isinstance(weights, WeightsEnum):
        state = weights.get_state_dict(progress)
    else:
        state = state_in(read_weights(weights), own, weights)
    if keep:
        state = {key: x for key, x in state.items() if not str(key).startswith(keep)}
        state |= {key: x for key, x in own.items() if key.startswith(keep)}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise RuntimeError(f"the weights {weights} are not for {name}: {error}") from None


def builder(
    name: str,
    torchvision: type[WeightsEnum],
    model_class: Callable[..., M],
    /,
    *args: Any,
    timm: str | None = None,
    in_flowvision: bool = False,
    **defaults: Any,
) -> Builder[M]:
    """`timm` is a repository whose weights have this model's names, if there is one."""
    published = _Published(name, torchvision, timm, in_flowvision)

    def build(
        pretrained: bool = False,
        progress: bool = True,
        *,
        weights: Source | None = None,
        **options: Any,
    ) -> M:
        if isinstance(weights, bool):  # torchvision takes it for `pretrained`.
            pretrained, weights = weights, None
        if weights is None and not pretrained:
            return model_class(*args, **defaults | options)
        weights = published.default(newest=False) if weights is None else published.resolve(weights)
        if isinstance(weights, WeightsEnum):
            needed = {"num_classes": _CLASSES}
            if "image_size" in defaults:
                needed["image_size"] = weights.value.crop
            for option, value in needed.items():
                if (given := options.setdefault(option, value)) != value:
                    raise ValueError(f"{name}: {weights} needs {option} {value}, got {given}")
        model = model_class(*args, **defaults | options)
        load_weights(model, name, weights, progress)
        return model

    torchvision.__doc__ = f"torchvision's weights for `{name}`, trained on ImageNet."
    build.__name__ = build.__qualname__ = name
    build.__module__ = model_class.__module__
    default = f"`{timm}`" if timm else "nothing"
    build.__doc__ = f"""Build {name}; `options` go to `{model_class.__name__}`.

    `weights` is one of `{torchvision.__name__}` or its name; or a Hugging Face repository, a folder
    or a file, with torchvision's parameter names. `pretrained` and the weights "DEFAULT" mean what
    they do in torchvision or flowvision to a program that imports those, and else {default}.
    On Hugging Face, the hub's client and not `progress` decides whether to show a bar.
    """

    @functools.wraps(build)
    def taking_weights_first(*positional: Any, **named: Any) -> M:
        """torchvision's first argument is `weights`, unless it is a flag."""
        if positional and isinstance(positional[0], WeightsEnum | str):
            return build(False, *positional[1:], weights=positional[0], **named)
        return build(*positional, **named)

    _MODELS[name] = taking_weights_first, published
    return taking_weights_first


def _entry(name: str) -> tuple[Builder[nn.Module], _Published]:
    check_choice("the model", name.lower(), _MODELS)
    return _MODELS[name.lower()]


def get_model_builder(name: str) -> Builder[nn.Module]:
    """The function that builds a model, by its name in any case."""
    return _entry(name)[0]


def get_model(name: str, **config: Any) -> nn.Module:
    """Build a model by its name; `config` goes to its builder."""
    return get_model_builder(name)(**config)


def get_model_weights(name: str | Callable[..., nn.Module]) -> type[WeightsEnum]:
    """The weights that torchvision has for a model, by its name or its builder.

    >>> list(get_model_weights("resnet50"))
    [ResNet50_Weights.IMAGENET1K_V1, ResNet50_Weights.IMAGENET1K_V2]
    """
    return _entry(name if isinstance(name, str) else name.__name__)[1].torchvision


def get_weight(name: str) -> WeightsEnum:
    """Weights by their full name.

    >>> get_weight("ResNet50_Weights.DEFAULT")
    ResNet50_Weights.IMAGENET1K_V2
    """
    enums = {published.torchvision.__name__: published for _, published in _MODELS.values()}
    kind, _, member = name.partition(".")
    if kind not in enums or not member:
        raise ValueError(f"get_weight: name must be like ResNet50_Weights.DEFAULT, got {name!r}")
    return enums[kind].torchvision.verify(member)


def list_models(
    module: ModuleType | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
) -> list[str]:
    """The names of the models, or of those in a module, that some wildcards admit.

    >>> list_models(include="resnet1*", exclude="*8")
    ['resnet101', 'resnet152']
    """

    def matching(patterns: str | Iterable[str]) -> set[str]:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return {name for pattern in patterns for name in fnmatch.filter(_MODELS, pattern)}

    names = matching(include or "*") - matching(exclude or ())
    return sorted(name for name in names if module is None or hasattr(module, name))
