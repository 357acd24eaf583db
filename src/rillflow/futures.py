"""Values that will be there later, such as the results of collectives in the background."""

import itertools
from collections.abc import Sequence
from typing import Any

from rillflow._comm.futures import Future

__all__ = ["Future", "collect_all", "wait_all"]


def collect_all(futures: Sequence[Future[Any]]) -> Future[list[Future[Any]]]:
    """A future of the list of some futures, done when all are. It has their first error."""
    members, finished = list(futures), itertools.count(1)
    collected: Future[list[Future[Any]]] = Future()

    def outcome() -> list[Future[Any]]:
        wait_all(members)
        return members

    def count(_: Future[Any]) -> None:
        if next(finished) == len(members):
            collected._settle_by(outcome)

    for member in members:
        member.add_done_callback(count)
    if not members:
        collected.set_result(members)
    return collected


def wait_all(futures: Sequence[Future[Any]]) -> list[Any]:
    """The values of some futures, once all are done."""
    return [future.wait() for future in futures]
