"""How a launcher says that it was stopped."""

import signal

__all__ = ["SignalException"]


class SignalException(Exception):
    """The launcher got the signal `sigval`, and has ended its ranks."""

    def __init__(self, msg: str, sigval: signal.Signals) -> None:
        super().__init__(msg)
        self.sigval = sigval
