"""How long a value lives that other workers refer to: indirect reference counting.

A worker has one `Claim` for each value that it knows. Sending a claim makes a *loan*, which keeps
the sender's claim alive until the receiver's dies. Loans form a tree whose root is the owner's
claim, and that holds the value. So no order of messages between workers can free it too soon.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from rillflow._comm.futures import Future

Key: TypeAlias = tuple[int, int]
"""The rank that made a value's name or a loan's, and a number."""
Ticket: TypeAlias = tuple[int, Key, Key]
"""A claim in a message: the owner, the value's key and the loan's."""


class Claim:
    def __init__(self, table: References, owner: int, key: Key) -> None:
        self.table, self.owner, self.key = table, owner, key
        self.outcome: Future[Any] = Future()
        """On the owner: the value, or the `Failure` of the call that was to make it."""
        self.queued: Future[None] = Future()
        """On the owner: done once that call has its place in the queue."""
        self.is_announced = False
        """On the owner: whether that call has arrived."""
        self.creation: Future[None] | None = None
        """On the caller of `remote`: done once that call has ended."""

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("an RRef can be pickled only as a part of an RPC's arguments or result")


class References:
    """`give_back(lender, loan)` must be safe in a finalizer."""

    def __init__(self, rank: int, give_back: Callable[[int, Key], None]) -> None:
        self.rank, self._give_back = rank, give_back
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._claims: weakref.WeakValueDictionary[Key, Claim] = weakref.WeakValueDictionary()
        self._loans: dict[Key, Claim] = {}

    def _new_key(self) -> Key:
        return self.rank, next(self._numbers)

    def _new(self, owner: int, key: Key) -> Claim:
        claim = self._claims[key] = Claim(self, owner, key)
        return claim

    def _give_back_after(self, claim: Claim, lender: int, loan: Key) -> None:
        weakref.finalize(claim, self._give_back, lender, loan).atexit = False

    def own(self, value: Any) -> Claim:
        with self._lock:
            claim = self._new(self.rank, self._new_key())
        claim.is_announced = True
        claim.queued.set_result(None)
        claim.outcome.set_result(value)
        return claim

    def order(self, owner: int) -> Claim:
        """For a value that a call is about to make. The owner's loan will have the value's key."""
        with self._lock:
            claim = self._new(owner, self._new_key())
            if owner == self.rank:
                self._loans[claim.key] = claim
            else:
                self._give_back_after(claim, owner, claim.key)
        return claim

    def _owned(self, key: Key) -> Claim:
        """A third worker may name a value before the call arrives that makes it."""
        if (claim := self._claims.get(key)) is None:
            claim = self._loans[key] = self._new(self.rank, key)
        return claim

    def announce(self, key: Key) -> Claim:
        """The call that makes a value has arrived."""
        with self._lock:
            claim = self._owned(key)
            claim.is_announced = True
            if key[0] == self.rank:
                del self._loans[key]
        return claim

    def lend(self, claim: Claim) -> Ticket:
        self._loans[loan := self._new_key()] = claim
        return claim.owner, claim.key, loan

    def borrow(self, ticket: Ticket) -> Claim:
        owner, key, loan = ticket
        with self._lock:
            claim = self._owned(key) if owner == self.rank else self._claims.get(key)
            if claim is None:
                self._give_back_after(claim := self._new(owner, key), loan[0], loan)
            else:
                self._give_back(loan[0], loan)
        return claim

    def take_back(self, loan: Key) -> None:
        self._loans.pop(loan, None)

    def owned(self) -> list[Claim]:
        with self._lock:
            return [claim for claim in self._claims.values() if claim.owner == self.rank]

    def clear(self) -> None:
        self._loans.clear()
