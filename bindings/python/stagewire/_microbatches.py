"""One stage's microbatches in flight: what it has received, and what it has yet to send."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stagewire import _autograd, _dtensors, _groups, _shim, _types
from stagewire._exceptions import MismatchError
from stagewire._handles import Handle


@dataclass
class Microbatch:
    inputs: list[Tensor] = field(default_factory=list)  # those received that require grad
    sent: _autograd.SentActivation | None = None
    # These two are keyed by whether the value goes backward.
    incoming: dict[bool, Any] = field(default_factory=dict)  # a Handle, or (index, value)
    outgoing: dict[bool, Any] = field(default_factory=dict)


class Microbatches(dict[int, Microbatch]):
    def __init__(
        self,
        group: _groups.Group,
        stage_index: int,
        device: torch.device,
        find_mesh: _dtensors.MeshFinder,
    ) -> None:
        self._group = group
        self._stage_index = stage_index
        self._on_device: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self._find_mesh = find_mesh
        placement = _shim.load().Placement(len(group.job_ranks), 1, False, False)
        self._queues = placement.open(group.backend, "PipelineStage")
        if device.type == "cuda":
            torch.cuda.init()  # until then, receives would assume GPU 0
            self._on_device = torch.cuda.device(device)

    def __missing__(self, index: int) -> Microbatch:
        return self.setdefault(index, Microbatch())

    def reset(self) -> None:
        """Withdraws the receives that a failed step has left, which would take the next step's."""
        for microbatch in self.values():
            for incoming in microbatch.incoming.values():
                if isinstance(incoming, Handle):
                    incoming.cancel()
        self.clear()

    def _object_maker(self, index: int, backward: bool) -> _types.ObjectMaker:
        inputs, sent = self[index].inputs, self[index].sent
        find_mesh = sent.find_mesh if backward and sent else self._find_mesh

        def make_object(name: str, contents: Any, context: Any) -> Any:
            if name != _types.DIFFERENTIABLE:
                return _types.make_object(name, contents, context, find_mesh)
            inputs.append(contents.detach().requires_grad_())
            return inputs[-1]

        return make_object

    def send(self, index: int, backward: bool, rank: int) -> Handle:
        value = index, self[index].outgoing.pop(backward)
        link = self._stage_index - backward
        exchange = _shim.load().send_microbatch(
            self._group.backend, value, rank, self._queues, link, backward, index
        )
        return Handle(exchange, self._group)

    def receive(self, index: int, backward: bool, rank: int) -> Handle:
        link = self._stage_index - (not backward)
        backend, cuda_started = self._group.backend, torch.cuda.is_initialized()
        with self._on_device:
            exchange = _shim.load().receive_microbatch(
                backend, rank, self._queues, link, backward, index, cuda_started
            )
        make_object = self._object_maker(index, backward)
        self[index].incoming[backward] = handle = Handle(exchange, self._group, lambda: make_object)
        return handle

    def hand_over(self, index: int, backward: bool, value: Any) -> None:
        """In place of receive(), for a neighbour on this rank. No tensor is copied."""
        make_object = self._object_maker(index, backward)
        self[index].incoming[backward] = index, _shim.load().hand_over(value, make_object)

    def take(self, index: int, backward: bool) -> Any:
        incoming = self[index].incoming.pop(backward)
        sent_index, value = incoming.wait() if isinstance(incoming, Handle) else incoming
        if sent_index != index:
            raise MismatchError(
                f"stagewire: stage {self._stage_index} expected the "
                f"{'gradients' if backward else 'activations'} of microbatch {index}, but got "
                f"those of microbatch {sent_index}. Has a step failed on another rank?"
            )
        return value
