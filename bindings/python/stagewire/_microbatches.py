"""One stage's transfers. Each says which step and which microbatch it belongs to."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stagewire import _dtensors, _shim
from stagewire._autograd import ReceivedActivation
from stagewire._exceptions import MismatchError
from stagewire._handles import Handle
from stagewire._stage_sets import Message, StageSet

FORWARD, BACKWARD = False, True


@dataclass
class Arrival:
    """What a schedule waits on for a receive."""

    wait: Callable[[], None]


class Microbatches:
    def __init__(
        self, stages: StageSet, stage: int, device: torch.device, find_mesh: _dtensors.MeshFinder
    ) -> None:
        self._stages, self._stage = stages, stage
        self._inboxes = [stages.inboxes[stage, backward] for backward in (FORWARD, BACKWARD)]
        self.sent_meshes: dict[tuple[str, ...], Any] = {}  # where DTensors' gradients belong
        self._inboxes[FORWARD].find_mesh = find_mesh
        self._inboxes[BACKWARD].find_mesh = self.sent_meshes.get
        self._outgoing: dict[tuple[int, bool], Any] = {}
        self._trains = False
        self._on_device: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if device.type == "cuda":
            torch.cuda.init()  # until then, receives would assume GPU 0
            self._on_device = torch.cuda.device(device)

    def start_step(self, trains: bool) -> None:
        self._trains = trains
        self._outgoing.clear()
        self._stages.start_step(self._stage)
        for inbox in self._inboxes:
            inbox.start(self._stages.step)

    def put(self, index: int, backward: bool, value: Any) -> None:
        """Keeps a value for send(). A neighbour on this rank gets it at once, with no copy."""
        labelled = *self._stages.step, index, self._trains, value
        neighbour = self._stage + (-1 if backward else 1)
        if neighbour in self._stages.started:
            inbox = self._stages.inboxes[neighbour, backward]
            received = ReceivedActivation(inbox.find_mesh)
            inbox.put(_shim.load().hand_over(labelled, received.make_object), received)
        else:
            self._outgoing[index, backward] = labelled

    def send(self, index: int, backward: bool, rank: int) -> Handle:
        group, link = self._stages.group, self._stage - backward
        value = self._outgoing.pop((index, backward))
        exchange = _shim.load().send_microbatch(
            group.backend, value, rank, self._stages.queues, link, backward, index
        )
        return Handle(exchange, group)

    def _post(self, index: int, backward: bool, rank: int) -> None:
        group, link = self._stages.group, self._stage - (not backward)
        inbox, cuda_started = self._inboxes[backward], torch.cuda.is_initialized()
        with self._on_device:
            exchange = _shim.load().receive_microbatch(
                group.backend, rank, self._stages.queues, link, backward, index, cuda_started
            )
        received = ReceivedActivation(inbox.find_mesh)
        inbox.posted.append((Handle(exchange, group, lambda: received.make_object), received))

    def receive(self, index: int, backward: bool, rank: int) -> Arrival:
        if (self._stages.step, index) not in self._inboxes[backward].arrived:
            self._post(index, backward, rank)
        return Arrival(functools.partial(self._wait, index, backward, rank))

    def _wait(self, index: int, backward: bool, rank: int) -> None:
        inbox, step = self._inboxes[backward], self._stages.step
        while (step, index) not in inbox.arrived:
            if inbox.newest > step:
                raise MismatchError(
                    f"stagewire: stage {self._stage} awaits the "
                    f"{'gradients' if backward else 'activations'} of microbatch {index}, but its "
                    "neighbour has gone on to a later step. Has this step failed there?"
                )
            if not inbox.posted:
                self._post(index, backward, rank)
            if inbox.wait_for_oldest() < step:  # a failed step's has taken this one's place
                self._post(index, backward, rank)

    def take(self, index: int, backward: bool, rank: int) -> Message:
        self._wait(index, backward, rank)
        message = self._inboxes[backward].arrived.pop((self._stages.step, index))
        if message.trains != self._trains:
            raise MismatchError(
                f"stagewire: stage {self._stage} is in {'step()' if self._trains else 'eval()'}, "
                "and its neighbour is not"
            )
        return message
