"""The lists and dicts in a node's arguments. A change in place would miss the record of users."""

from __future__ import annotations

from typing import Any, NoReturn

from rillflow._core import pytree

__all__ = ["immutable_dict", "immutable_list"]


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    """Raise `TypeError`."""
    raise TypeError(
        f"an {type(self).__name__} cannot be changed; assign a changed copy to the node's args or"
        " kwargs, or use update_arg or update_kwarg"
    )


class immutable_list(list[Any]):
    """A list that cannot be changed, and can be hashed."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


class immutable_dict(dict[Any, Any]):
    """A dict that cannot be changed, and can be hashed."""

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


for _cls in immutable_list, immutable_dict:
    if _node := pytree.node_of(_cls):
        pytree.SUPPORTED_NODES[_cls] = _node
