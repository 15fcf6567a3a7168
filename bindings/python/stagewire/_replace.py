"""STAGEWIRE_REPLACE: builds Stagewire groups for a script that asks for "nccl" or "gloo"."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import BackendConfig, _world

from stagewire._groups import backend_for
from stagewire._names import NAME, REPLACE_VARIABLE
from stagewire._ring_exchange import enable_ring_exchange

_REPLACEABLE = ("nccl", "gloo")


@functools.cache
def _replaced_names() -> list[str]:
    value = os.environ.get(REPLACE_VARIABLE, "")
    names = {name.strip() for name in value.lower().split(",")} if value.strip() else set()
    if not names.issubset(_REPLACEABLE):
        raise ValueError(f"{REPLACE_VARIABLE} is {value!r}, but must be nccl, gloo or nccl,gloo")
    return [name for name in _REPLACEABLE if name in names]


@functools.cache
def _start(announce: bool) -> None:
    enable_ring_exchange()
    if announce:
        names = " or ".join(f'"{name}"' for name in _replaced_names())
        # One write, so that another rank's output cannot land inside the line.
        sys.stderr.write(
            f"stagewire: {REPLACE_VARIABLE} is set, so groups that ask for {names} "
            "run on Stagewire\n"
        )


def make_group(make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Wraps `make`, which is torch's _new_process_group_helper."""
    call = inspect.signature(make).bind(*arguments, **keywords)
    if not _replaced_names():
        return make(*arguments, **keywords)
    if not dist.is_initialized():
        _start(call.arguments["group_rank"] == 0)

    asked = call.arguments["backend"]
    config = BackendConfig(asked)
    by_device = config.get_device_backend_map()
    built = {
        device: NAME if name in _replaced_names() else name for device, name in by_device.items()
    }
    if built == by_device:
        return make(*arguments, **keywords)

    pairs = ",".join(f"{device}:{name}" for device, name in built.items())
    call.arguments["backend"] = NAME if set(built.values()) == {NAME} else pairs
    group, store = make(*call.args, **call.kwargs)
    # Otherwise this rank is no member, or torch has found an older group by its tag.
    if _world.pg_names.get(group) == call.arguments["group_name"]:
        _world.pg_map[group] = asked, store
        _world.pg_backend_config[group] = str(config)
        _restore_type(group, by_device, built)
        _name_profiler_events(group, by_device, built)
    return group, store


def _name_profiler_events(group: Any, asked: dict[str, Any], built: dict[str, Any]) -> None:
    names = [asked.get(device) or next(iter(asked.values())) for device in ("cpu", "cuda")]
    for device in group._device_types:
        if built.get(device.type, NAME) == NAME:
            backend_for(group, device).set_aliases(*names)


def _restore_type(group: Any, asked: dict[str, Any], built: dict[str, Any]) -> None:
    """Libraries in C++ ask whether a group's type is NCCL, and torch checks its casts to that.

    Its cast to Gloo has no check, so a replaced "gloo" stays a plugin there. See _backend_name.py.
    """
    if "nccl" not in asked.values():
        return
    nccl = dist.ProcessGroup.BackendType.NCCL
    if "nccl" in _replaced_names():
        # One type for all our devices: a split makes one child for each type.
        for device in group._device_types:
            if built.get(device.type, NAME) == NAME:
                group._register_backend(device, nccl, group._get_backend(device))
    group._set_default_backend(nccl)
