"""The one entry of every operator, method and Python operator.

`operator` wraps the functions of `_ops` in it, and `_tensor/protocols.py` wraps `+` and the like.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rillflow._core.dispatch import autocast, keys, overrides
from rillflow._core.dispatch.errors import FAILURES, explain
from rillflow._core.dispatch.keywords import SPECIAL_KEYWORDS, call_with_special_keywords
from rillflow._core.dispatch.overrides import INERT, PLAIN_TENSORS
from rillflow._core.dispatch.plans import Arguments, Keywords, Plans
from rillflow._core.modes import modes


def entry(name: str, function: Callable[..., Any], planned: bool = True) -> Callable[..., Any]:
    """Wrap a composite. Its errors get its name, and the outermost operator's name wins.

    A function that only reads or sets something is not `planned`, which spares it the key.
    """

    def composite(args: Arguments, kwargs: Keywords) -> Any:
        if modes.autocast:
            return autocast.run(name, lambda *x, **named: composite(x, named), args, kwargs, widens)
        if kwargs and not SPECIAL_KEYWORDS.isdisjoint(kwargs):
            return call_with_special_keywords(name, function, args, kwargs)
        return function(*args, **kwargs)

    plans, widens = Plans(name, composite), hasattr(function, "_widens")
    tree, lowers, weights = plans.tree, autocast.lowers(name), autocast.weights

    def with_plans(*args: Any, **kwargs: Any) -> Any:
        if lowers and weights.kept is not None:
            args = autocast.with_kept_weights(args, kwargs)
        plan = keys.find(tree, modes.key, args, kwargs, False)
        if plan is None:
            key = plans.key_for(args, kwargs)
            if key is None and overrides.applies(args, kwargs):
                return overrides.dispatch(public, args, kwargs)
            plan = composite if key is None else functools.partial(plans.miss, key)
        try:
            return plan(args, kwargs)
        except FAILURES as error:
            explain(error, name, function, args, kwargs)
            raise

    def without_plans(*args: Any, **kwargs: Any) -> Any:
        cls = type(args[0]) if len(args) == 1 and not kwargs else None
        is_plain = (cls in PLAIN_TENSORS or cls in INERT) and modes.key is not None
        if not is_plain and overrides.applies(args, kwargs):
            return overrides.dispatch(public, args, kwargs)
        try:
            return function(args[0]) if is_plain else composite(args, kwargs)
        except FAILURES as error:
            explain(error, name, function, args, kwargs)
            raise

    public = functools.wraps(function)(with_plans if planned else without_plans)
    public.__name__ = public.__qualname__ = name
    return public
