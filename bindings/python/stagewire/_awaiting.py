"""What asyncio asks of a handle: to be awaited, or to be watched as a future."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Generator, Hashable
from typing import Any

# Handles whose last await was cancelled, by id. A task's traceback keeps such a handle for as long
# as the task lives, so a retry cannot count on its being dropped.
cancelled: dict[int, "weakref.ref[Awaitable]"] = {}


def withdraw_cancelled(route: Hashable) -> None:
    """Before a receive on that route, which takes the place of the cancelled ones."""
    for key, reference in list(cancelled.items()):
        if (handle := reference()) and route in handle._routes and cancelled.pop(key, None):
            handle._exchange.abandon()


class Awaitable:
    """A base of Handle."""

    _exchange: Any
    _routes: tuple[Hashable, ...]  # on which it receives
    _awaiters = 0
    wait: Callable[..., Any]
    is_completed: Callable[..., bool]

    def _call_when_ended(self, callback: Callable[[], None]) -> int:
        """On the running loop. It counts as a wait until end_await() is given the result."""
        loop = asyncio.get_running_loop()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(callback)

        return int(self._exchange.begin_await(notify))

    def __await__(self) -> Generator[Any, None, Any]:
        key = id(self)
        cancelled.pop(key, None)
        if self.is_completed():
            return self.wait()
        done = asyncio.Event()
        ticket = self._call_when_ended(done.set)
        self._awaiters += 1
        try:
            yield from done.wait().__await__()
        except BaseException:
            if self._awaiters == 1:
                self._exchange._give_up(False)
                cancelled[key] = weakref.ref(self, lambda _: cancelled.pop(key, None))
            raise
        finally:
            self._awaiters -= 1
            self._exchange.end_await(ticket)
        return self.wait()

    @property
    def _asyncio_future_blocking(self) -> None:
        """asyncio.isfuture() reads this before it makes a task of the handle.

        A task that is cancelled before its first step never calls __await__().
        """
        self._exchange._abandon_if_dropped()

    # ---- As a future, for asyncio.wait() ----

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._exchange._abandon_if_dropped()  # asyncio.wait() does not say that it timed out
        tickets = vars(self).setdefault("_tickets", {})

        def call() -> None:
            if self.remove_done_callback(callback):
                callback(self)

        if callback not in tickets:
            tickets[callback] = self._call_when_ended(call)

    def remove_done_callback(self, callback: Callable[[Any], object]) -> int:
        ticket = vars(self).get("_tickets", {}).pop(callback, None)
        if ticket is not None:
            self._exchange.end_await(ticket)
        return int(ticket is not None)

    def done(self) -> bool:
        return self.is_completed()

    def cancelled(self) -> bool:
        """False: a receive that was withdrawn has ended with an error."""
        return False

    def result(self) -> Any:
        if not self.done():
            raise asyncio.InvalidStateError("stagewire: the transfer has not ended")
        return self.wait()

    def exception(self) -> BaseException | None:
        try:
            self.result()
        except RuntimeError as error:
            return error
        return None
