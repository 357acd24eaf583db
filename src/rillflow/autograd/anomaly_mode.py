"""Finding the forward operation that a failing backward pass goes back to."""

from __future__ import annotations

from rillflow._core.modes import modes

__all__ = [
    "detect_anomaly", "is_anomaly_check_nan_enabled", "is_anomaly_enabled", "set_detect_anomaly",
]  # fmt: skip


class detect_anomaly:
    """In this block and thread, a failing backward warns of where its operation was recorded.

    With `check_nan`, a gradient with NaN in it counts as a failure. Everything runs slowly.
    """

    _mode = True

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan

    def __enter__(self) -> None:
        self._outer = modes.anomaly, modes.anomaly_checks_nan
        modes.anomaly, modes.anomaly_checks_nan = self._mode, self._check_nan
        modes.notes_origins |= self._mode

    def __exit__(self, *exception: object) -> None:
        modes.anomaly, modes.anomaly_checks_nan = self._outer


class set_detect_anomaly(detect_anomaly):
    """Turn `detect_anomaly` on or off: at once when called, and for a block under `with`."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._mode, self._check_nan = bool(mode), check_nan
        super().__enter__()

    def __enter__(self) -> None:
        pass


def is_anomaly_enabled() -> bool:
    """Whether this thread detects anomalies."""
    return modes.anomaly


def is_anomaly_check_nan_enabled() -> bool:
    """Whether anomaly detection, when it is on, looks for NaN."""
    return modes.anomaly_checks_nan
