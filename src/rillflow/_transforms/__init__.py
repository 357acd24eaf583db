"""The handlers of dispatch, one in each module. See `_core/dispatch/call.py`."""

from rillflow._transforms import sharding, sparse

__all__ = ["sharding", "sparse"]
