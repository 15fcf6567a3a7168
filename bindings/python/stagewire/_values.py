"""Sending and receiving values whose shapes the receiver need not know."""

from typing import Any

import torch
from torch.distributed import ProcessGroup

from stagewire import _groups, _shim
from stagewire._handles import Handle, Timeout


def isend(value: Any, dst: int, group: ProcessGroup | None = None, tag: int = 0) -> Handle:
    """Start sending `value` to the global rank `dst`. Leave its tensors unchanged until wait()."""
    found = _groups.find(group)
    return Handle(_shim.load().send(found.backend, value, found.group_rank(dst, "dst"), tag), found)


def irecv(
    src: int | None = None, group: ProcessGroup | None = None, tag: int = 0, *, out: Any = None
) -> Handle:
    """Start receiving a value from the global rank `src`, or from any rank.

    With `out`, its tensors are filled instead of new ones. They must sit where the value's do.
    """
    found = _groups.find(group)
    source = None if src is None else found.group_rank(src, "src")
    exchange = _shim.load().receive(found.backend, source, tag, out, torch.cuda.is_initialized())
    return Handle(exchange, found)


def send(
    value: Any,
    dst: int,
    group: ProcessGroup | None = None,
    tag: int = 0,
    *,
    timeout: Timeout = None,
) -> None:
    """isend(), and wait. After a timeout the value is still on its way."""
    isend(value, dst, group, tag)._finish(timeout)


def recv(
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    *,
    out: Any = None,
    timeout: Timeout = None,
) -> Any:
    """irecv(), and wait for the value. After a timeout or Ctrl-C it goes to the next receive."""
    return irecv(src, group, tag, out=out)._finish(timeout)
