"""Clipping by the norm of a whole pipeline's gradients."""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from stagewire import _step_end
from stagewire._dtensors import local
from stagewire._tied_weights import copies_in_use


def _join(norm_type: float, first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return torch.stack([first.to(second.device), second]).norm(norm_type)  # type: ignore[no-any-return]


def _norm(gradients: list[Any], norm_type: float, foreach: bool | None) -> Tensor:
    """Of tensors that are placed alike. Each shard counts once, and so does a replica."""
    first = gradients[0]
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in gradients), torch.float32)
    if isinstance(first, DTensor):
        summed = [Replicate() if each.is_partial() else each for each in first.placements]
        if tuple(summed) != first.placements:
            gradients = [each.redistribute(placements=summed) for each in gradients]
        gradients = list(map(local, gradients))
    filled = [each for each in gradients if each.numel()]  # an empty shard has no infinity norm
    norm = torch.nn.utils.get_total_norm(filled, norm_type, False, foreach)
    norm = norm.to(gradients[0].device, dtype.to_real())
    if not isinstance(first, DTensor):
        return norm
    placements = [each if each.is_replicate() else Shard(0) for each in summed]
    norms = DTensor.from_local(norm[None], first.device_mesh, placements).full_tensor()
    return norms.norm(norm_type)  # type: ignore[no-any-return]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """As torch.nn.utils.clip_grad_norm_, with the norm over all ranks of a pipeline's `group`.

    Every rank calls it with its own stages' parameters, and gets the same norm. A tied weight
    counts once, and a DTensor as the whole tensor.
    """
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"stagewire: norm_type is {norm_type}, but must be positive")
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    alike = collections.defaultdict(list)
    for weight in {id(each): each for each in given if each.grad is not None}.values():
        where = (
            getattr(weight.grad, name, None) for name in ("device", "device_mesh", "placements")
        )
        alike[tuple(where)].append(weight)
    join, ours, is_first = functools.partial(_join, norm_type), None, copies_in_use()
    for weights in alike.values():
        if counted := [each.grad for each in weights if is_first.get(id(each), True)]:
            ours = join(ours, _norm(counted, norm_type, foreach))
    total = _step_end.fold("clip_grad_norm_()", ours, join, group)
    if total is None:
        return torch.tensor(0.0)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"stagewire: the gradients' norm is {total.item()}; none was clipped")
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for weights in alike.values():
        # On the shards, since torch 2.11 scales a partial DTensor wrongly.
        shards = [local(each.grad) for each in weights]
        torch._foreach_mul_(shards, scale.to(shards[0].device))
    return total
