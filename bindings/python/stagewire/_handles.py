"""Handles of values in flight, and queues that wait for several handles."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from stagewire import _exceptions, _shim, _types
from stagewire._awaiting import Awaitable, cancelled
from stagewire._compiling import not_compiled
from stagewire._groups import Group

Timeout = float | timedelta | None


def as_seconds(timeout: Timeout) -> float | None:
    """Call it before the post, so that a bad timeout loses nothing."""
    if timeout is None:
        return None
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if math.isnan(timeout):
        raise ValueError("stagewire: the timeout is NaN")
    return float(timeout)


def _received(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values) or None


def finish(
    seconds: float | None, exchange: Any, make_object: _types.ObjectMaker | None = None
) -> Any:
    """Handle.wait(), for a blocking call, whose caller gets no handle to wait on again."""
    try:
        return _received(exchange.wait(seconds, make_object))
    except BaseException:
        exchange.abandon()
        raise


class Handle(Awaitable):
    """A send, receive or stage verb in flight.

    Dropping it cancels nothing, unless its last wait timed out or was interrupted or cancelled.
    Then its receives are withdrawn, and their values go to the next.
    """

    def __init__(
        self,
        exchange: Any,
        group: Group,
        object_maker: Callable[[], _types.ObjectMaker] = lambda: _types.make_object,
        routes: tuple[Hashable, ...] = (),
    ) -> None:
        self._exchange = exchange
        self._routes = routes
        self._group = group
        self._object_maker = object_maker  # a wait that is repeated after an error starts afresh
        self._values: list[Any] | None = None

    @not_compiled
    def wait(self, timeout: Timeout = None) -> Any:
        """Return what was received: None for a send, and a pair for a verb that receives twice.

        `timeout` is in seconds, and defaults to the group's. After it expires the transfer is still
        posted. CUDA tensors are ready for work on the current stream.
        """
        if cancelled:
            cancelled.pop(id(self), None)
        make_object = self._object_maker() if self._values is None else None
        try:
            values = self._exchange.wait(as_seconds(timeout), make_object)
        except BaseException:
            del self  # or the traceback would keep a handle that the program has dropped
            raise
        if self._values is None:
            self._values = values
        return _received(self._values)

    @not_compiled
    def cancel(self) -> bool:
        """Withdraw a pending receive, so that its value goes to the next. Says whether it did.

        If not, wait() gives the outcome as ever. A verb's sends go on either way.
        """
        return bool(self._exchange.cancel())

    @not_compiled
    def is_completed(self) -> bool:
        """Whether wait() would return or raise at once."""
        return bool(self._exchange.is_completed())

    @property
    def source(self) -> int | None:
        """The global rank that the value came from, once that is known."""
        rank = self._exchange.source()
        return None if rank < 0 else self._group.job_ranks[rank]


def _request_of(handle: Handle | dist.Work) -> Any:
    return handle._exchange if isinstance(handle, Handle) else handle


class WaitQueue:
    """Handles of stagewire, dist.isend and dist.irecv, given back as they complete."""

    @not_compiled
    def __init__(self) -> None:
        self._last_wait_failed = False
        self._queue = _shim.load().Queue()
        self._handles: dict[int, Handle | dist.Work] = {}
        self._keys = itertools.count()

    def __del__(self) -> None:
        if self._last_wait_failed:
            for handle in self._handles.values():
                _request_of(handle)._abandon_if_dropped()

    def __len__(self) -> int:
        return len(self._handles)

    @not_compiled
    def add(self, handle: Handle | dist.Work) -> None:
        if not isinstance(handle, (Handle, _shim.load().Work)):
            raise TypeError(
                "stagewire: a wait queue takes handles, and only sends and receives that Stagewire "
                f"carries, not {type(handle).__name__}"
            )
        self._insert(next(self._keys), handle)

    def _insert(self, key: int, handle: Handle | dist.Work) -> None:
        self._handles[key] = handle  # first, since another thread may be waiting
        cancelled.pop(id(handle), None)
        try:
            if isinstance(handle, Handle):
                self._queue.add(handle._exchange, key)
            else:
                self._queue.add_work(handle, key)
        except Exception:
            del self._handles[key]
            raise

    def _on_failed_wait(self, error: BaseException) -> None:
        """The oldest receive stands for the queue, so that a retry of them all is noticed."""
        self._last_wait_failed = True
        for request in map(_request_of, list(self._handles.values())):
            if not request._sends():
                request._give_up(isinstance(error, _exceptions.TimeoutError))
                return

    @staticmethod
    def _result(handle: Handle | dist.Work) -> Any:
        try:
            result = handle.wait()
        except RuntimeError as error:
            error.handle = handle  # type: ignore[attr-defined]
            raise
        return result if isinstance(handle, Handle) else None

    @not_compiled
    def wait_any(self, timeout: Timeout = None) -> Any:
        """Take out and return a handle that has completed.

        If it failed, its error is raised instead, with the handle as the error's `handle`.
        """
        seconds = as_seconds(timeout)
        try:
            key, _ = self._queue.wait_any(seconds)
        except BaseException as error:
            self._on_failed_wait(error)
            del self  # or the traceback would keep a queue that the program has dropped
            raise
        self._last_wait_failed, handle = False, self._handles.pop(key)
        self._result(handle)
        return handle

    @not_compiled
    def wait_all(self, timeout: Timeout = None) -> list[Any]:
        """Empty the queue, and return what each handle received, in the order they were added."""
        seconds, start = as_seconds(timeout), time.monotonic()
        taken: dict[int, Handle | dist.Work] = {}
        try:
            while self._handles:
                left = seconds and seconds - (time.monotonic() - start)
                key, failed = self._queue.wait_any(left)
                taken[key] = self._handles.pop(key)
                if failed:
                    self._result(taken[key])
            self._last_wait_failed = False
            # Only now, since a handle that has been waited for can no longer be withdrawn.
            return list(map(self._result, map(taken.__getitem__, sorted(taken))))
        except BaseException as error:
            for key in taken:  # their values must not be lost with the error
                if taken[key] is not getattr(error, "handle", None):
                    self._insert(key, taken[key])
            if not hasattr(error, "handle"):
                self._on_failed_wait(error)
            del self, taken  # as in wait_any()
            raise

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Put this around a select() on fileno(), for hang reports and traces to count it."""
        oldest = [_request_of(handle) for handle in itertools.islice(self._handles.values(), 1)]
        with contextlib.ExitStack() as stack:
            for request in oldest:
                request._begin_wait()
                stack.callback(request._end_wait)
            yield

    def fileno(self) -> int:
        """A descriptor for select or poll, readable while wait_any() would not block."""
        return int(self._queue.fileno())
