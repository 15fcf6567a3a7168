"""Sending and receiving values whose shapes the receiver need not know."""

from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from stagewire import _awaiting, _groups, _shim, _types
from stagewire._compiling import not_compiled
from stagewire._handles import Handle, Timeout, as_seconds, finish


def _post_send(value: Any, dst: int, group: _groups.Group, tag: int) -> Any:
    return _shim.load().send(group.backend, value, group.group_rank(dst, "dst"), tag)


def _post_receive(src: int | None, group: _groups.Group, tag: int, out: Any) -> Any:
    if _awaiting.cancelled:
        _awaiting.withdraw_cancelled((group.backend, src, tag))
    source = None if src is None else group.group_rank(src, "src")
    return _shim.load().receive(group.backend, source, tag, out, torch.cuda.is_initialized())


@not_compiled
def isend(value: Any, dst: int, group: ProcessGroup | None = None, tag: int = 0) -> Handle:
    """Start sending `value` to the global rank `dst`. Leave its tensors unchanged until wait()."""
    found = _groups.find(group)
    return Handle(_post_send(value, dst, found, tag), found)


@not_compiled
def irecv(
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    *,
    out: Any = None,
    mesh: DeviceMesh | None = None,
) -> Handle:
    """Start receiving a value from the global rank `src`, or from any rank.

    With `out`, its tensors are filled instead of new ones. They must sit where the value's do.
    Its DTensors are put on `mesh`.
    """
    found, make_object = _groups.find(group), _types.object_maker(mesh)
    exchange = _post_receive(src, found, tag, out)
    return Handle(exchange, found, lambda: make_object, ((found.backend, src, tag),))


@not_compiled
def send(
    value: Any,
    dst: int,
    group: ProcessGroup | None = None,
    tag: int = 0,
    *,
    timeout: Timeout = None,
) -> None:
    """isend(), and wait. After a timeout the value is still on its way."""
    finish(as_seconds(timeout), _post_send(value, dst, _groups.find(group), tag))


@not_compiled
def recv(
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    *,
    out: Any = None,
    mesh: DeviceMesh | None = None,
    timeout: Timeout = None,
) -> Any:
    """irecv(), and wait for the value. After a timeout or Ctrl-C it goes to the next receive."""
    make_object, seconds = _types.object_maker(mesh), as_seconds(timeout)
    return finish(seconds, _post_receive(src, _groups.find(group), tag, out), make_object)
