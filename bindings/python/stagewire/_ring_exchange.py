"""The torch.distributed.ring_exchange that Megatron's `use_ring_exchange_p2p` calls."""

import torch.distributed as dist
from torch import Tensor

from stagewire._pipeline import Pipeline


def ring_exchange(
    tensor_send_prev: Tensor | None = None,
    tensor_recv_prev: Tensor | None = None,
    tensor_send_next: Tensor | None = None,
    tensor_recv_next: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Exchange with both neighbours in the group's ring, and wait. None skips a transfer.

    Each direction has its own queue, so this is right even when both neighbours are one rank.
    """
    transfers = {
        "send_forward": tensor_send_next,
        "recv_forward": tensor_recv_prev,
        "send_backward": tensor_send_prev,
        "recv_backward": tensor_recv_next,
    }
    (stage,) = Pipeline(group, ring=True).stages
    stage._exchange(
        False, **{verb: tensor for verb, tensor in transfers.items() if tensor is not None}
    )


def enable_ring_exchange() -> None:
    """Add `ring_exchange` to torch.distributed, which lacks it."""
    dist.ring_exchange = ring_exchange  # type: ignore[attr-defined]
