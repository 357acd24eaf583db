"""The handlers of dispatch, one in each module. See `_core/dispatch/call.py`."""

from rillflow._transforms import batching, forward_ad, sharding, sparse

__all__ = ["batching", "forward_ad", "sharding", "sparse"]
