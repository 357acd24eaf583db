"""`save` and `load`, where OneFlow defines them."""

from typing import Any

from rillflow import distributed, env
from rillflow.serialization import load, save

__all__ = ["load", "save"]


def _broadcast_py_object(obj: Any, src: int = 0) -> Any:
    """The object that rank `src` gives. LiBai imports this."""
    box = [obj]
    if env.get_world_size() > 1:
        distributed.broadcast_object_list(box, src)
    return box[0]
