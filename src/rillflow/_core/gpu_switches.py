"""What programs allow cuDNN to do. `backends.cudnn` and `backends.cuda` set these."""

from typing import NamedTuple

from rillflow._core.modes import caches, flush


class Convolutions(NamedTuple):
    enabled: bool = True
    tf32: bool = True
    deterministic: bool = False
    timed_engines: int | None = None
    """How many engines are timed to find the fastest, where 0 means all."""


class GpuSwitches:
    """Programs change them round single calls, so a change drops plans only if one relies on it."""

    def __init__(self) -> None:
        self.allows_fused_attention = True
        self._convolutions, self._were_read = Convolutions(), False

    def fuses_attention(self) -> bool:
        return self.allows_fused_attention and self._convolutions.enabled

    @property
    def convolutions(self) -> Convolutions:
        """For a key. A kernel that goes by them asks `for_convolutions`."""
        return self._convolutions

    def for_convolutions(self) -> Convolutions:
        self._were_read = True
        return self._convolutions

    def set_for_convolutions(self, wanted: Convolutions) -> None:
        is_outdated = self._were_read and wanted != self._convolutions
        if is_outdated:
            flush("a setting changes")
        self._convolutions = wanted
        if is_outdated:
            self._were_read = False
            caches.clear()


gpu_switches = GpuSwitches()
