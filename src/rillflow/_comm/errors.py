"""The errors of stores and of communication between ranks."""


class DistError(RuntimeError):
    """The base of the errors of stores and of communication between ranks."""


class DistBackendError(DistError):
    """A collective or a message failed, or waited too long."""


class DistNetworkError(DistError):
    """A connection could not be made, or was lost."""


class DistStoreError(DistError):
    """A store failed, or waited too long for a key."""


class QueueEmptyError(DistStoreError):
    """A store's queue had nothing to pop."""


class PeerEndedError(DistBackendError):
    """Another rank ended or gave up. The cause of the job's failure is in that rank."""
