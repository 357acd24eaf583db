"""Training in which the ranks take different numbers of steps."""

from rillflow._comm.join import Join, Joinable, JoinHook

__all__ = ["Join", "JoinHook", "Joinable"]
