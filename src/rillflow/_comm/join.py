"""Training in which the ranks take different numbers of steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow._comm.buffers import row_major, store
from rillflow._comm.communicator import Communicator, Work
from rillflow._comm.process_group import ProcessGroup, blocking, resolved
from rillflow._ops.creation.factories import full

_EARLY = "Join: a rank has run out of inputs, and throw_on_early_termination is set"


class JoinHook:
    """What a rank does for one `Joinable`, after it has run out of inputs."""

    def main_hook(self) -> None:
        """Match the collectives of one step of the other ranks."""

    def post_hook(self, is_last_joiner: bool) -> None:
        """Called once all have run out. `is_last_joiner` tells if no rank took more steps."""


class Joinable:
    """What takes part in a `Join`. Each step must start with `Join.notify_join_context(self)`."""

    _join: Join | None = None

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """Its hook, given the keywords of `Join`."""
        raise NotImplementedError(f"{type(self).__name__} must define join_hook")

    @property
    def join_device(self) -> Any:
        """The device of its collectives."""
        raise NotImplementedError(f"{type(self).__name__} must define join_device")

    @property
    def join_process_group(self) -> Any:
        """The group of its collectives."""
        raise NotImplementedError(f"{type(self).__name__} must define join_process_group")


class Join:
    """A block in which ranks may take different numbers of steps with some `Joinable`s.

    A rank that reaches its end runs their hooks, in order, for each further step of the others.
    With `throw_on_early_termination`, every rank raises instead. Other keywords go to the hooks.
    """

    def __init__(
        self,
        joinables: Sequence[Joinable],
        enable: bool = True,
        throw_on_early_termination: bool = False,
        **kwargs: Any,
    ) -> None:
        if not joinables:
            raise ValueError("Join: joinables must not be empty")
        self._joinables = list(joinables) if enable else []
        self._hooks = [joinable.join_hook(**kwargs) for joinable in self._joinables]
        self._throws = throw_on_early_termination
        groups = [resolved(joinable.join_process_group) for joinable in joinables]
        if len({group._communicator.ranks for group in groups}) > 1:
            raise ValueError(f"Join: the joinables must have the same ranks, got {groups}")
        self._group: ProcessGroup = groups[0]

    def __enter__(self) -> None:
        for joinable in self._joinables:
            joinable._join = self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None and self._joinables:
                self._follow_the_others()
        finally:
            for joinable in self._joinables:
                joinable._join = None

    def _follow_the_others(self) -> None:
        is_last = True
        while self._count_active(False).result()[0].item():
            is_last = False
            for hook in self._hooks:
                hook.main_hook()
        for hook in self._hooks:
            hook.post_hook(is_last)

    def _count_active(self, is_active: bool) -> Work:
        """Finished work, whose result is the number of ranks that still have inputs."""
        count = full((1,), int(is_active), device="cpu")

        def job(group: Communicator) -> None:
            group.reduce(array := row_major(count), name="Join")
            store(count, array)

        with blocking():
            work = self._group._run(job, async_op=True, filled=[count])
        if work is None:
            raise ValueError("Join: the joinables' group must include this rank")
        work.wait()
        if self._throws and 0 < count.item() < self._group.size():
            raise RuntimeError(_EARLY)
        return work

    @staticmethod
    def notify_join_context(joinable: Joinable) -> Work | None:
        """Tell the other ranks that this one takes another step. Only the first joinable does."""
        join = joinable._join
        if join is None or join._joinables[0] is not joinable:
            return None
        return join._count_active(True)
