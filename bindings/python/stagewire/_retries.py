"""Refuses a retry while a traceback may hold the handle that it is to replace."""

import sys
import traceback

from torch.distributed import DistBackendError

from stagewire._exceptions import timeouts


def refuse_behind_traceback(interrupted: bool) -> None:
    """The shim calls this for a post behind a handle whose wait has failed.

    A handle that the program keeps stays first in line. One that only a finished function's frame
    keeps would do so too, and take the retry's message. Ctrl-C's error cannot be tracked, so after
    an interrupted wait any handle may be such a one.
    """
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    if interrupted or any(
        frame not in running and frame.f_globals.get("__package__") != __package__
        for error in list(timeouts)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ):
        raise DistBackendError(
            "stagewire: this may be the retry of an operation whose wait failed, but that one is "
            "still posted, perhaps only because a traceback keeps its handle. Wait for that "
            "handle, cancel() it or drop it, or retry outside the `except` block"
        )
