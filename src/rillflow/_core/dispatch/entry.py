"""The one entry of every operator, method and Python operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rillflow._core.dispatch import autocast, keys, overrides
from rillflow._core.dispatch.errors import FAILURES, explain
from rillflow._core.dispatch.keys import ATOMS, OPAQUE
from rillflow._core.dispatch.keywords import SPECIAL_KEYWORDS, call_with_special_keywords
from rillflow._core.dispatch.overrides import PLAIN_TENSORS
from rillflow._core.dispatch.plans import Arguments, Keywords, Plans
from rillflow._core.modes import modes


def entry(name: str, function: Callable[..., Any], planned: bool = True) -> Callable[..., Any]:
    """Wrap a composite. Its errors get its name, and the outermost operator's name wins.

    A function that only reads or sets something is not `planned`, which spares it the key.
    """

    def composite(args: Arguments, kwargs: Keywords) -> Any:
        if modes.autocast:
            return autocast.run(name, lambda *x, **named: composite(x, named), args, kwargs)
        if kwargs and not SPECIAL_KEYWORDS.isdisjoint(kwargs):
            return call_with_special_keywords(function, args, kwargs)
        return function(*args, **kwargs)

    def unplanned(*args: Any, **kwargs: Any) -> Any:
        if overrides.applies(args, kwargs):
            return overrides.dispatch(public, args, kwargs)
        try:
            return composite(args, kwargs)
        except FAILURES as error:
            explain(error, name, function, args, kwargs)
            raise

    plans = Plans(name, composite)
    find = plans.get

    def with_plans(*args: Any, **kwargs: Any) -> Any:
        if (mode := modes.key) is None:
            return unplanned(*args, **kwargs)
        parts = [mode]
        for x in args:  # `keys.extend`, with its two usual cases in line.
            if type(x) in PLAIN_TENSORS:
                if x._view is not None:
                    x._view.refresh(x)
                layout = x._storage.layout
                parts += x._spec, x._requires_grad, layout and (layout, x._offset)
            elif type(x) in ATOMS:
                parts.append(x)
            else:
                keys.extend(parts, (x,))
        if kwargs:
            parts += dict, *kwargs, dict
            keys.extend(parts, kwargs.values())
        plan = find(key := tuple(parts))
        if plan is None and OPAQUE in key:
            return unplanned(*args, **kwargs)
        try:
            return plan(args, kwargs) if plan else plans.miss(key, args, kwargs)
        except FAILURES as error:
            explain(error, name, function, args, kwargs)
            raise

    public = functools.wraps(function)(with_plans if planned else unplanned)
    public.__name__ = public.__qualname__ = name
    return public
