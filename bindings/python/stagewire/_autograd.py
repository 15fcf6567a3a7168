"""Autograd across the boundary between two stages."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewire import _dtensors, _shim, _types
from stagewire._exceptions import MismatchError

Gradients = Sequence[Tensor | None]


# ---- The sender's side ----


class _Root(torch.autograd.Function):
    """An empty tensor from which a backward pass gives another the gradient that is in a list."""

    @staticmethod
    def forward(context: Any, gradient: list[Tensor | None], output: Tensor) -> Tensor:
        context.gradient = gradient
        return torch.empty(0, device=output.device)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[None, Tensor | None]:
        return None, context.gradient.pop() if context.gradient else None


def roots_without_gradients(tensors: Iterable[Tensor]) -> list[Tensor]:
    """A backward pass from these reaches the tensors, and adds nothing to their gradients."""
    return [_Root.apply([], each) for each in tensors]


def marked(value: Any, number: int = 0) -> Any:
    """What to send for `value`, so that its receiver learns which tensors require grad."""
    return _shim.load().Marked(
        value, lambda tensor: (_types.DIFFERENTIABLE, tensor.detach(), number)
    )


def _requiring_grad(value: Any) -> list[Tensor]:
    """In the order in which they are sent."""
    if type(value) is Tensor:
        return [value] * value.requires_grad
    found: list[Tensor] = []

    def note(tensor: Tensor) -> tuple[None, None, None]:
        found.append(tensor)
        return None, None, None

    shim = _shim.load()
    shim.hand_over(shim.Marked(value, note), lambda *_: None)
    return found


def _aliased(outputs: list[Tensor]) -> list[int]:
    places: dict[int, list[int]] = {}
    bases = [each if each._base is None else each._base for each in outputs]
    for place, base in enumerate(bases):
        places.setdefault(id(base), []).append(place)
    return [
        place
        for place, base in enumerate(bases)
        if len(places[id(base)]) > 1 or (base.is_leaf and base.requires_grad)
    ]


class SentActivation:
    """The tensors of one sent value that require grad, from the send until their gradients come.

    It keeps their graph but not their data, so a stage's output is freed once it has been sent.
    `aliased` has the places of those that share memory with another of them, or with a weight.
    """

    def __init__(self, value: Any) -> None:
        outputs = _requiring_grad(value)
        meshes = filter(None, (getattr(each, "device_mesh", None) for each in outputs))
        self.meshes = {_dtensors.dimension_names(mesh): mesh for mesh in meshes}
        self._gradients: list[list[Tensor | None]] = [[] for _ in outputs]
        self.roots: list[Tensor] = list(map(_Root.apply, self._gradients, outputs))
        self.aliased = _aliased(outputs)

    def take_gradients(self, gradients: Gradients) -> list[Tensor]:
        """Loads the roots with these gradients. Returns those whose gradient is not None."""
        if len(gradients) != len(self.roots):
            raise MismatchError(f"stagewire: {len(gradients)} gradients came for {len(self.roots)}")
        for slot, gradient in zip(self._gradients, gradients, strict=True):
            slot.append(gradient)
        return [root for root, each in zip(self.roots, gradients, strict=True) if each is not None]


# ---- The receiver's side ----


class InputGradients:
    """The gradients of one received value, as a backward pass gathers them."""

    def __init__(self) -> None:
        self._gradients: list[Tensor | None] = []
        self._is_taken = False
        self.stream: torch.cuda.Stream | None = None

    def attach(self, received: Tensor, anchor: Tensor) -> Tensor:
        """`received` as a result of `anchor`. It is no leaf, so it may be changed in place."""
        self._gradients.append(None)
        place = len(self._gradients) - 1
        attached: Tensor = _RecordGradient.apply(anchor, self, place, [received])
        return attached

    def add(self, place: int, gradient: Tensor | None) -> None:
        if self._is_taken:
            raise RuntimeError(
                "stagewire: this activation's gradients have already gone back. "
                "Add its losses up, and call backward() once"
            )
        if gradient is not None:
            earlier = self._gradients[place]
            self._gradients[place] = gradient if earlier is None else earlier + gradient
            if gradient.is_cuda:
                self.stream = torch.cuda.current_stream(gradient.device)

    def take(self) -> list[Tensor | None]:
        """Copies any that shares memory, as with a weight's .grad, which may change in flight."""
        gradients, self._gradients, self._is_taken = self._gradients, [], True
        owns_memory = _shim.load().owns_memory
        return [each if each is None or owns_memory(each) else each.clone() for each in gradients]


class _RecordGradient(torch.autograd.Function):
    # The tensor comes in a list: an input that is returned would be a view that cannot be changed.
    @staticmethod
    def forward(
        context: Any, anchor: Tensor, pending: InputGradients, place: int, received: list[Tensor]
    ) -> Tensor:
        context.set_materialize_grads(False)
        context.pending, context.place = pending, place
        return received[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, None, None, None]:
        context.pending.add(context.place, gradient)
        return None, None, None, None


class ReceivedActivation:
    """One value for a PipelineStage. `anchors` are the leaves behind its tensors."""

    def __init__(self, find_mesh: _dtensors.MeshFinder) -> None:
        self._find_mesh = find_mesh
        self._tensors: list[tuple[Tensor, int]] = []  # with their versions
        self.anchors: list[Tensor] = []
        self.gradients = InputGradients()

    def make_object(self, name: str, contents: Any, context: Any) -> Any:
        if name != _types.DIFFERENTIABLE:
            return _types.make_object(name, contents, context, self._find_mesh)
        self._tensors.append((contents, contents._version))
        # A training step's message may arrive while an evaluation waits, and is kept.
        with torch.inference_mode(False), torch.enable_grad():
            # On the tensor's device, so that a backward pass orders the caller's stream after it.
            self.anchors.append(torch.empty(0, device=contents.device, requires_grad=True))
            return self.gradients.attach(contents, self.anchors[-1])

    def release(self) -> set[int]:
        """Lets go of the tensors. Returns the places of those that have been changed in place."""
        tensors, self._tensors = self._tensors, []
        return {place for place, (each, old) in enumerate(tensors) if each._version != old}


# ---- For the verbs ----


class _SendGradients(torch.autograd.Function):
    """The anchor of all of a value's tensors, so a backward pass reaches it last."""

    @staticmethod
    def forward(
        context: Any, leaf: Tensor, pending: InputGradients, send: Callable[[Gradients], Any]
    ) -> Tensor:
        context.pending, context.send = pending, send
        return torch.empty_like(leaf)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[None, None, None]:
        with context.pending.stream or contextlib.nullcontext():
            context.send(context.pending.take())
        context.send = None  # or a loss that is kept would keep the pipeline
        return None, None, None


def object_maker(
    send_back: Callable[[Any], Any], find_mesh: _dtensors.MeshFinder
) -> _types.ObjectMaker:
    """For one received activation. A backward pass that reaches it calls `send_back`, once."""
    pending = InputGradients()
    anchors: list[Tensor] = []

    def make_object(name: str, contents: Any, context: Any) -> Any:
        if name != _types.DIFFERENTIABLE:
            return _types.make_object(name, contents, context, find_mesh)
        # The sender awaits gradients, whichever mode the receiver happens to wait in.
        with torch.inference_mode(False), torch.enable_grad():
            if not anchors:
                leaf = torch.empty(0, device="cpu", requires_grad=True)
                anchors.append(
                    _SendGradients.apply(leaf, pending, lambda each: send_back((context, each)))
                )
            return pending.attach(contents, anchors[0])

    return make_object
