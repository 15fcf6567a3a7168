"""The errors that transfers raise. The shim makes them."""

import weakref

from torch.distributed import DistBackendError

# Their tracebacks may keep the handles that were waited for; see _retries.py.
timeouts: weakref.WeakSet[BaseException] = weakref.WeakSet()


class TimeoutError(DistBackendError):
    """A wait outlasted its timeout."""

    __module__ = "stagewire"

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        timeouts.add(self)


class MismatchError(DistBackendError):
    """A message does not fit its receive, or the ranks disagree on a pipeline."""

    __module__ = "stagewire"


class PeerError(DistBackendError):
    """A rank has died or left. `rank` is the global rank that was lost first."""

    __module__ = "stagewire"

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank
