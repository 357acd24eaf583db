"""PyTorch keeps each distribution in a module of its own, and programs import from those."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, ClassVar

from rillflow._core.tensor import Tensor
from rillflow.distributions import _parameters
from rillflow.distributions._base import Distribution
from rillflow.distributions._derived import ExpRelaxedCategorical, LogitRelaxedBernoulli

# Any other class is in the module that has its name in snake case.
_HOMES = {
    "ExponentialFamily": "exp_family",
    "ExpRelaxedCategorical": "relaxed_categorical",
    "FisherSnedecor": "fishersnedecor",
    "LKJCholesky": "lkj_cholesky",
    "LogitRelaxedBernoulli": "relaxed_bernoulli",
    "LowRankMultivariateNormal": "lowrank_multivariate_normal",
    "OneHotCategoricalStraightThrough": "one_hot_categorical",
    "RelaxedOneHotCategorical": "relaxed_categorical",
    "StudentT": "studentT",
}


def publish(package: str, namespace: Mapping[str, Any]) -> dict[str, ModuleType]:
    """Make those modules importable, for the distributions in the package's namespace."""
    classes = [x for x in namespace.values() if isinstance(x, type) and issubclass(x, Distribution)]
    modules: dict[str, ModuleType] = {"utils": _parameters}
    for cls in (*classes, ExpRelaxedCategorical, LogitRelaxedBernoulli):
        home = _HOMES.get(cls.__name__) or re.sub(r"\B([A-Z])", r"_\1", cls.__name__).lower()
        module = importlib.util.module_from_spec(ModuleSpec(f"{package}.{home}", None))
        vars(module).update(Any=Any, ClassVar=ClassVar, Tensor=Tensor)  # For `get_type_hints`.
        setattr(modules.setdefault(home, module), cls.__name__, cls)
    sys.modules.update({f"{package}.{home}": module for home, module in modules.items()})
    return modules
