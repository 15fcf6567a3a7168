"""Clipping by the norm of a whole pipeline's gradients."""

import collections
import functools
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagewire import _step_end
from stagewire._tied_weights import is_first_copy


def _join(norm_type: float, first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return torch.linalg.vector_norm(torch.stack([first.to(second.device), second]), norm_type)  # type: ignore[no-any-return]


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
    """As torch.nn.utils.clip_grad_norm_, with the norm taken over all ranks of a pipeline's `group`.

    Every rank calls it with its own stages' parameters, and gets the same norm. A tied weight
    counts once, and a DTensor as the whole tensor.
    """
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"stagewire: norm_type is {norm_type}, but must be positive")
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    # Torch's functions take the tensors of one mesh at a time, or those of none.
    by_mesh = collections.defaultdict(list)
    for weight in {id(each): each for each in given if each.grad is not None}.values():
        by_mesh[getattr(weight.grad, "device_mesh", None)].append(weight)
    join, ours = functools.partial(_join, norm_type), None
    for weights in by_mesh.values():
        counted = [each.grad for each in weights if is_first_copy.get(each, True)]
        if counted:
            norm = torch.nn.utils.get_total_norm(counted, norm_type, False, foreach)  # type: ignore[arg-type]
            norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
            ours = join(ours, norm.to(torch.promote_types(norm.dtype, torch.float32)))
    total = _step_end.fold("clip_grad_norm_()", ours, join, group)
    if total is None:
        return torch.tensor(0.0)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"stagewire: the gradients' norm is {total.item()}; none was clipped")
    for weights in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_(weights, max_norm, total, foreach)
    return total
