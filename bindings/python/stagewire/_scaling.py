"""Divides each gradient by the number of microbatches once, whoever else adds to it.

A gradient is a sum over microbatches while backward passes add to it, and a mean afterwards. One
that is added to again, by another stage or in a later step, is first multiplied back.
"""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from stagewire._dtensors import local

# An attribute of the weight, since DDP replaces and reuses the tensors that hold its gradient.
_DIVISOR = "_stagewire_divisor"


def _multiply_back(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        divisor = vars(weight).pop(_DIVISOR, None)
        if divisor and weight.grad is not None:
            weight.grad.mul_(divisor)


class Scaling:
    _divisions = 0  # by all stages, so that a pass can tell that no weight needs a look

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        # Not read during a step, when FSDP2 shows its unsharded copies.
        self._own: dict[int, Tensor] = {id(each): each for each in module.parameters()}
        self._others: dict[int, weakref.ref[Tensor]] = {}  # such as loss_fn's
        self._divisions_seen = -1

    def _weights(self) -> list[Tensor]:
        others = (each() for each in self._others.values())
        return [*self._own.values(), *(each for each in others if each is not None)]

    def start_step(self) -> None:
        self._others.clear()

    def before_backward(self, leaves: Sequence[Tensor] = ()) -> None:
        """`leaves` are those that this backward pass reaches."""
        others = [each for each in leaves if id(each) not in self._own]
        for each in others:
            self._others[id(each)] = weakref.ref(each)
        _multiply_back(others if self._divisions_seen == Scaling._divisions else self._weights())
        self._divisions_seen = Scaling._divisions

    @torch.no_grad()
    def divide(self, divisor: int) -> None:
        Scaling._divisions += 1
        self._own = {id(each): each for each in self._module.parameters()}
        due = [each for each in self._weights() if _DIVISOR not in vars(each)]
        for each in due:
            vars(each)[_DIVISOR] = divisor
        shards = [local(each.grad) for each in due if each.grad is not None]
        if shards:
            torch._foreach_div_(shards, divisor)
        self._others.clear()
