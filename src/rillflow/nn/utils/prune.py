"""Pruning: a parameter becomes `<name>_orig` times a buffer of zeros and ones, `<name>_mask`.

An `amount` is a count if it is an integer, and else a fraction. Pruning a tensor again takes that
amount of what is left. `importance_scores` are ranked in the place of the tensor's own values.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from rillflow._core.checks import canonical_dim, check_choice, check_probability, describe
from rillflow._core.modes import no_grad
from rillflow._core.tensor import Tensor
from rillflow._operators import ones_like, rand_like
from rillflow.nn.modules.module import Module
from rillflow.nn.utils._hooked import tensor_named
from rillflow.nn.utils.convert_parameters import parameters_to_vector

__all__ = [
    "BasePruningMethod", "CustomFromMask", "Identity", "L1Unstructured", "LnStructured",
    "PruningContainer", "RandomStructured", "RandomUnstructured", "custom_from_mask",
    "global_unstructured", "identity", "is_pruned", "l1_unstructured", "ln_structured",
    "random_structured", "random_unstructured", "remove",
]  # fmt: skip

M = TypeVar("M", bound=Module)


def _scores(tensor: Tensor, given: Tensor | None) -> Tensor:
    if given is not None and given.shape != tensor.shape:
        shapes = f"{tuple(tensor.shape)}, got {tuple(given.shape)}"
        raise AssertionError(f"prune: importance_scores must have shape {shapes}")
    return (tensor if given is None else given).detach()


def _hooks(module: Module, name: str | None = None) -> dict[int, BasePruningMethod]:
    """The module's pruning hooks by key: all, or the one for a tensor."""
    return {
        key: hook
        for key, hook in module._forward_pre_hooks.items()
        if isinstance(hook, BasePruningMethod) and name in (None, hook._tensor_name)
    }


class BasePruningMethod:
    """A way to choose a mask, and the hook that applies it. Subclass it for `compute_mask`.

    `PRUNING_TYPE` says what that is shown of a tensor that was pruned before: the remaining
    elements ("unstructured"), the remaining slices along `dim` ("structured") or all ("global").
    """

    PRUNING_TYPE: ClassVar[str] = "global"
    dim: int
    _tensor_name: str

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask`, with more zeros, given the scores `t`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_mask")

    def _narrowed(self, scores: Tensor, mask: Tensor) -> Tensor:
        """`compute_mask`, on the elements that are not pruned yet."""
        kind, left = self.PRUNING_TYPE, mask != 0
        check_choice("prune: PRUNING_TYPE", kind, ("unstructured", "structured", "global"))
        part: Any = ... if kind == "global" else left
        if kind == "structured":
            dim = canonical_dim(self.dim, mask.ndim, "prune: dim")
            part = (*[slice(None)] * dim, left.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1))
        result = mask.clone()
        result[part] = self.compute_mask(scores[part], mask[part]).to(mask.dtype)
        return result

    def prune(
        self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None
    ) -> Tensor:
        """A pruned copy of any tensor."""
        mask = ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores(t, importance_scores), mask)

    @classmethod
    def apply(
        cls,
        module: Module,
        name: str,
        *args: Any,
        importance_scores: Tensor | None = None,
        **kwargs: Any,
    ) -> BasePruningMethod:
        """Prune a module's parameter by `cls(*args, **kwargs)`. Returns the hook."""
        method, tensor = cls(*args, **kwargs), tensor_named("prune", module, name)
        scores, earlier = _scores(tensor, importance_scores), _hooks(module, name)
        if not earlier and name not in module._parameters:
            raise TypeError(f"prune: {name!r} must be a parameter")
        method._tensor_name = name
        with no_grad():
            if earlier:
                mask = method._narrowed(scores, getattr(module, f"{name}_mask"))
            else:
                mask = method.compute_mask(scores, ones_like(scores))
        for key in earlier:
            method = PruningContainer(module._forward_pre_hooks.pop(key), method)
        if not earlier:
            module.register_parameter(f"{name}_orig", module._parameters.pop(name))
        module.register_buffer(f"{name}_mask", mask)
        module.register_forward_pre_hook(method)
        method(module, ())
        return method

    def apply_mask(self, module: Module) -> Tensor:
        """The pruned tensor, from the module's current original and mask."""
        original = getattr(module, f"{self._tensor_name}_orig")
        return original * getattr(module, f"{self._tensor_name}_mask").to(original.dtype)

    def remove(self, module: Module) -> None:
        """Make the pruned tensor a plain parameter. The caller takes this hook off the module."""
        name = self._tensor_name
        original = module._parameters[f"{name}_orig"]
        original.data = self.apply_mask(module)
        setattr(module, name, original)
        for part in "orig", "mask":
            delattr(module, f"{name}_{part}")

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))


class PruningContainer(BasePruningMethod):
    """The methods that pruned one tensor, in order."""

    def __init__(self, *methods: Any) -> None:
        self._methods: list[BasePruningMethod] = []
        for method in methods:
            self._tensor_name = method._tensor_name
            for part in method if isinstance(method, PruningContainer) else [method]:
                self.add_pruning_method(part)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        """Append a method, which must be for the same tensor."""
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"prune: method must be a BasePruningMethod, not {describe(method)}")
        if method._tensor_name != (own := self._tensor_name):
            raise ValueError(f"prune: method must be for {own!r}, got {method._tensor_name!r}")
        self._methods.append(method)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_pruning_methods" in state:  # PyTorch wrote it.
            self._methods = list(vars(self).pop("_pruning_methods"))

    def __len__(self) -> int:
        return len(self._methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._methods)

    def __getitem__(self, index: int) -> BasePruningMethod:
        return self._methods[index]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._methods[-1]._narrowed(t, default_mask)


class Identity(BasePruningMethod):
    """Prunes nothing."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class CustomFromMask(BasePruningMethod):
    """Prunes where a given mask is zero."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != default_mask.shape:
            shapes = f"{tuple(default_mask.shape)}, got {tuple(self.mask.shape)}"
            raise AssertionError(f"prune: the mask must have shape {shapes}")
        return default_mask * self.mask.to(default_mask.dtype)


# Users' own methods call these three by name.
def _validate_pruning_amount_init(amount: Any) -> None:
    if not isinstance(amount, numbers.Real):
        raise TypeError(f"prune: amount must be a number, not {describe(amount)}")
    if amount < 0 or not isinstance(amount, numbers.Integral):
        check_probability("prune: a fractional amount", float(amount), ValueError)


def _validate_pruning_amount(amount: Any, tensor_size: int) -> None:
    if isinstance(amount, numbers.Integral) and int(amount) > tensor_size:
        raise ValueError(f"prune: amount must be at most {tensor_size}, got {amount}")


def _compute_nparams_toprune(amount: Any, tensor_size: int) -> int:
    return int(amount) if isinstance(amount, numbers.Integral) else round(amount * tensor_size)


class _Lowest(BasePruningMethod):
    """Prunes the elements or slices that rank lowest."""

    PRUNING_TYPE = "unstructured"

    def __init__(self, amount: float) -> None:
        _validate_pruning_amount_init(amount)
        self.amount: Any = amount

    def _ranks(self, t: Tensor) -> Tensor:
        """A number for each part, in a shape that broadcasts to the tensor's."""
        raise NotImplementedError

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        ranks = self._ranks(t)
        _validate_pruning_amount(self.amount, ranks.numel())
        count = _compute_nparams_toprune(self.amount, ranks.numel())
        lowest = ranks.flatten().topk(count, largest=False).indices
        kept = default_mask.new_ones(ranks.numel()).index_fill(0, lowest, 0)
        return default_mask * kept.view(ranks.shape)


class RandomUnstructured(_Lowest):
    """Prunes elements at random."""

    def _ranks(self, t: Tensor) -> Tensor:
        return rand_like(t)


class L1Unstructured(_Lowest):
    """Prunes the elements of least magnitude."""

    def _ranks(self, t: Tensor) -> Tensor:
        return t.abs()


class LnStructured(_Lowest):
    """Prunes the slices along `dim` of least `n`-norm."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, n: Any, dim: int = -1) -> None:
        super().__init__(amount)
        self.n, self.dim = n, dim

    def _ranks(self, t: Tensor) -> Tensor:
        if t.ndim < 2:
            raise ValueError(f"prune: slices need 2 or more dimensions, got shape {tuple(t.shape)}")
        dim = canonical_dim(self.dim, t.ndim, "prune: dim")
        return t.norm(self.n, [i for i in range(t.ndim) if i != dim], keepdim=True)


class RandomStructured(LnStructured):
    """Prunes slices along `dim` at random."""

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount, 1, dim)

    def _ranks(self, t: Tensor) -> Tensor:
        return rand_like(super()._ranks(t))


def identity(module: M, name: str) -> M:
    """Give a parameter a mask of ones."""
    Identity.apply(module, name)
    return module


def custom_from_mask(module: M, name: str, mask: Tensor) -> M:
    """Prune a parameter where `mask` is zero."""
    CustomFromMask.apply(module, name, mask)
    return module


def random_unstructured(module: M, name: str, amount: float) -> M:
    """Prune a parameter's elements at random."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(
    module: M, name: str, amount: float, importance_scores: Tensor | None = None
) -> M:
    """Prune a parameter's elements of least magnitude.

    >>> layer = nn.utils.prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.25)
    >>> layer.weight.count_nonzero()
    tensor(6)
    """
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: M, name: str, amount: float, dim: int) -> M:
    """Prune a parameter's slices along `dim` at random."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: M, name: str, amount: float, n: Any, dim: int, importance_scores: Tensor | None = None
) -> M:
    """Prune a parameter's slices along `dim` of least `n`-norm."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: Mapping[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several parameters, each a (module, name), as if they were one vector."""
    method, given = pruning_method(**kwargs), importance_scores or {}
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"prune: the method must be unstructured, not {method.PRUNING_TYPE}")
    places = [(module, name) for module, name in parameters]
    scores = [_scores(tensor_named("prune", *place), given.get(place)) for place in places]
    masks = [
        getattr(module, f"{name}_mask", ones_like(x))
        for (module, name), x in zip(places, scores, strict=True)
    ]
    mask = method._narrowed(parameters_to_vector(scores), parameters_to_vector(masks))
    for place, x, part in zip(places, scores, mask.split([x.numel() for x in scores]), strict=True):
        custom_from_mask(*place, part.view(x.shape))


def remove(module: M, name: str) -> M:
    """Make a pruning final: the parameter is plain again, and keeps its zeros."""
    if not (hooks := _hooks(module, name)):
        raise ValueError(f"prune: {name!r} of {type(module).__name__} is not pruned")
    for key, hook in hooks.items():
        hook.remove(module)
        del module._forward_pre_hooks[key]
    return module


def is_pruned(module: Module) -> bool:
    """Whether this module, or any below it, has a pruned parameter."""
    return any(map(_hooks, module.modules()))
