"""Keeps torch 2.11 from splitting a group off a world that runs on another backend.

Under a world with `device_id=`, ranks outside a new group enter a split of the world's backend,
whichever backend the members build. NCCL then waits for the members for ever.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import BackendConfig

from stagewire._names import NAME


def make_group(make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Wraps `make`, which is torch's _new_process_group_helper."""
    world: Any = dist.group.WORLD
    device = world.bound_device_id if world else None
    if device is None:
        return make(*arguments, **keywords)
    asked = inspect.signature(make).bind(*arguments, **keywords).arguments["backend"]
    new_is_ours = BackendConfig(asked).get_device_backend_map().get(device.type) == NAME
    if new_is_ours == (world._get_backend(device).name() == NAME):
        return make(*arguments, **keywords)
    world.bound_device_id = None  # torch splits only from a world that has one
    try:
        return make(*arguments, **keywords)
    finally:
        world.bound_device_id = device
