"""A step's loss as a mean over its tokens, known to every rank."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagewire import _step_end


class StepLoss:
    """A schedule's `loss_fn` that gives every token of a step the same weight.

    `summed_loss` returns the sum over one microbatch's tokens. `group` is the pipeline's.
    `replicas` is the group over which DDP or FSDP2 averages, whose tokens then count too.
    Leave the schedule's `scale_grads` on.
    """

    def __init__(
        self,
        summed_loss: Callable[..., Tensor],
        group: dist.ProcessGroup | None = None,
        replicas: dist.ProcessGroup | None = None,
    ) -> None:
        self._summed_loss, self._group, self._replicas = summed_loss, group, replicas
        self._tokens: list[int | Tensor] = []
        self._mean_tokens: Tensor | None = None
        self._losses: list[Tensor] = []

    def begin(self, tokens: Iterable[int | Tensor]) -> None:
        """Takes each microbatch's tokens, before a step. Only the last stage needs them."""
        self._tokens, self._mean_tokens, self._losses = list(tokens), None, []

    def _mean(self, values: list[Any], like: Tensor) -> Tensor:
        """Over microbatches and replicas. It stays on the device, so the host does not wait."""
        total = torch.zeros((), dtype=torch.float64, device=like.device)
        total += sum(values)
        if self._replicas is None:
            return total / len(values)
        dist.all_reduce(total, group=self._replicas)
        return total / (len(values) * self._replicas.size())

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        if len(self._losses) == len(self._tokens):
            raise RuntimeError(
                f"stagewire: StepLoss has the tokens of {len(self._tokens)} microbatches, and this "
                "is one more. Give begin() each microbatch's count before every step"
            )
        summed = self._summed_loss(*arguments, **keywords)
        summed = summed.full_tensor() if isinstance(summed, DTensor) else summed
        summed = summed.to(torch.promote_types(summed.dtype, torch.float32))
        if self._mean_tokens is None:
            tokens = self._mean(self._tokens, summed)
            self._mean_tokens = tokens.where(tokens > 0, 1).to(summed.dtype)  # 0 / 0 would be NaN
        loss = summed / self._mean_tokens
        self._losses.append(loss.detach())
        return loss

    def end(self) -> Tensor:
        """Returns the step's loss. Every rank of the pipeline calls it, after step() or eval()."""
        losses, tokens = self._losses, self._tokens
        self.begin(())
        mean = self._mean(losses, losses[0]).to(losses[0].dtype) if losses else None
        ours = (mean, len(losses), len(tokens)) if losses else None
        found = _step_end.fold(
            "StepLoss.end()", ours, lambda first, second: first or second, self._group
        )
        if found is None or found[0] is None:
            raise RuntimeError("stagewire: no rank has computed a loss since begin()")
        if found[1] != found[2]:
            raise RuntimeError(
                f"stagewire: begin() was given the tokens of {found[2]} microbatches, "
                f"but the step had {found[1]}"
            )
        return found[0]
