"""Makes the name "stagewire" known to torch.distributed.

This runs inside every ``import torch``, where an exception would break the import. So it loads
nothing else until a group is made.
"""

import atexit
import sys
from typing import Any

NAME = "stagewire"
SHIM_MODULE = "_stagewire_shim"


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, NAME.upper()):
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        # This early so that it runs after the program's own handlers, which may still communicate.
        atexit.register(_close_groups)


def _close_groups() -> None:
    # A rank that ends on an uncaught exception has failed, and its peers should hear that at once.
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if shim := sys.modules.get(SHIM_MODULE):
        shim.close_all(not crashed)


def _create(options: Any, _foreign_options: object) -> Any:
    from stagewire import _shim

    subgroup_ranks = options.global_ranks_in_group  # empty for the world
    return _shim.load().create(
        options.store,
        options.group_id if subgroup_ranks else "",
        options.group_rank,
        subgroup_ranks or list(range(options.group_size)),
        options.timeout,
    )
