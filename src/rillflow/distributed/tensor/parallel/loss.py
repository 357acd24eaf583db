"""Cross entropy on logits that are sharded by class."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rillflow.distributed.tensor import _vocabulary

__all__ = ["loss_parallel"]


@contextlib.contextmanager
def loss_parallel() -> Iterator[None]:
    """In the block, `cross_entropy` and `nll_loss` take a plain target beside a `DTensor`.

    In `cross_entropy`, logits that are sharded by class stay where they are: the ranks exchange
    three numbers for each example. The loss is replicated.
    """
    settings = _vocabulary.settings
    before, settings.is_loss_parallel = settings.is_loss_parallel, True
    try:
        yield
    finally:
        settings.is_loss_parallel = before
