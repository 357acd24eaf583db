"""OneFlow's hints on how to batch and schedule collectives. They do nothing here."""

# ruff: noqa: F822

from collections.abc import Callable
from typing import Any

from rillflow._core.checks import as_int, check_not_negative

__all__ = [
    "allow_fuse_all_gather", "allow_fuse_all_reduce", "allow_fuse_broadcast",
    "allow_fuse_mixed_ops", "allow_fuse_reduce", "allow_fuse_reduce_scatter",
    "disable_group_boxing_by_dst_parallel", "enable_all_to_all",
    "enable_use_buffer_to_fuse_all_reduce", "enable_use_compute_stream", "set_fusion_max_ops_num",
    "set_fusion_threshold_mbytes", "set_stream_num",
]  # fmt: skip


def _hint(name: str, module: str = __name__) -> Callable[..., None]:
    def hint(val: Any = True) -> None:
        """A hint for speed, which does nothing."""
        check_not_negative(f"{name}: val", as_int(f"{name}: val", val), ValueError)

    hint.__module__, hint.__name__, hint.__qualname__ = module, name, name
    return hint


globals().update({name: _hint(name) for name in __all__})
