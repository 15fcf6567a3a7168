"""Makes the name "stagewire" known to torch.distributed.

This runs inside every ``import torch``, where an exception would break the import. So it loads
nothing else until a group is made.
"""

from typing import Any

NAME = "stagewire"


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, NAME.upper()):
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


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
