"""Autograd across the boundary between two stages."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewire import _dtensors, _shim, _types
from stagewire._exceptions import MismatchError

Gradients = Sequence[Tensor | None]


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: list[Tensor | None], *outputs: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.empty(0, device=outputs[0].device)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = None, *context.gradients
        context.gradients.clear()
        return gradients


def marked(value: Any, number: int = 0) -> Any:
    """What to send for `value`, so that its receiver learns which tensors require grad."""
    return _shim.load().Marked(
        value, lambda tensor: (_types.DIFFERENTIABLE, tensor.detach(), number)
    )


class SentActivation:
    """The tensors of one sent value that require grad, from the send until their gradients come.

    It keeps their graph but not their data, so a stage's output is freed once it has been sent.
    `root` is one empty tensor that depends on all of them, or None if there are none.
    """

    def __init__(self, value: Any) -> None:
        outputs: list[Tensor] = []

        def note(tensor: Tensor) -> tuple[None, None, None]:
            outputs.append(tensor)
            return None, None, None

        shim = _shim.load()
        shim.hand_over(shim.Marked(value, note), lambda *_: None)
        meshes = filter(None, (getattr(each, "device_mesh", None) for each in outputs))
        self._meshes = {_dtensors.dimension_names(mesh): mesh for mesh in meshes}
        self._count = len(outputs)
        self._gradients: list[Tensor | None] = []
        self.root: Tensor | None = _Join.apply(self._gradients, *outputs) if outputs else None
        self.root_gradient = None if self.root is None else torch.empty_like(self.root)

    def find_mesh(self, names: tuple[str, ...]) -> Any:
        """A DTensor's gradient belongs on the mesh that the DTensor left."""
        return self._meshes.get(names)

    def take_gradients(self, gradients: Gradients) -> None:
        """A backward pass from `root` then gives each tensor its gradient, which may be None."""
        if len(gradients) != self._count:
            raise MismatchError(f"stagewire: {len(gradients)} gradients came for {self._count}")
        self._gradients[:] = gradients

    def has_all_gradients(self) -> bool:
        return all(each is not None for each in self._gradients)


def _leaves_behind(start: Any, wanted: set[int]) -> set[int]:
    """Which of the leaves with these ids the node leads to."""
    found: set[int] = set()
    seen, stack = {start}, [start]
    while stack and found != wanted:
        node = stack.pop()
        found |= wanted & {id(getattr(node, "variable", None))}
        following = [each for each, _ in node.next_functions if each and each not in seen]
        seen.update(following)
        stack += following
    return found


def inputs_behind(root: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """The inputs that `root` depends on, or [] if one of the outputs behind it depends on none."""
    node: Any = root.grad_fn
    is_join = getattr(node, "_forward_cls", None) is _Join
    starts = [each for each, _ in node.next_functions] if is_join else [node] * bool(node)
    found = [_leaves_behind(start, set(map(id, inputs))) for start in starts]
    return [each for each in inputs if all(found) and any(id(each) in ids for ids in found)]


# ---- For the verbs ----


class _InputGradients:
    """The gradients of one received value, as a backward pass gathers them."""

    def __init__(self, number: int, send: Callable[[Any], Any]) -> None:
        self.number = number
        self.send: Callable[[Any], Any] | None = send
        self.gradients: list[Tensor | None] = []
        self.stream: torch.cuda.Stream | None = None


class _SendGradients(torch.autograd.Function):
    """An input of all of a value's _RecordGradient nodes, so a backward pass reaches it last."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, pending: _InputGradients) -> Tensor:
        context.pending = pending
        return torch.empty_like(anchor)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[None, None]:
        pending = context.pending
        if pending.send is None:
            raise RuntimeError(
                "stagewire: this activation's gradients have already gone back. "
                "Add its losses up, and call backward() once"
            )
        message = pending.number, pending.gradients
        if pending.stream:
            with pending.stream:
                pending.send(message)
        else:
            pending.send(message)
        pending.send, pending.gradients = None, [None] * len(pending.gradients)
        return None, None


class _RecordGradient(torch.autograd.Function):
    # The tensor comes in a list: an input that is returned would be a view that cannot be changed.
    @staticmethod
    def forward(
        context: Any, sender: Tensor, pending: _InputGradients, received: list[Tensor]
    ) -> Tensor:
        context.set_materialize_grads(False)
        context.pending, context.index = pending, len(pending.gradients)
        pending.gradients.append(None)
        return received[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        context.pending.gradients[context.index] = gradient
        if gradient is not None and gradient.is_cuda:
            context.pending.stream = torch.cuda.current_stream(gradient.device)
        return None, None, None


def object_maker(
    send_back: Callable[[Any], Any], find_mesh: _dtensors.MeshFinder
) -> _types.ObjectMaker:
    """For one received activation. A backward pass that reaches it calls `send_back`, once."""
    opened: list[tuple[Tensor, _InputGradients]] = []

    def make_object(name: str, contents: Any, context: Any) -> Any:
        if name != _types.DIFFERENTIABLE:
            return _types.make_object(name, contents, context, find_mesh)
        # The sender awaits gradients, whichever mode the receiver happens to wait in.
        with torch.inference_mode(False), torch.enable_grad():
            if not opened:
                pending = _InputGradients(context, send_back)
                anchor = torch.empty(0, device="cpu", requires_grad=True)
                opened.append((_SendGradients.apply(anchor, pending), pending))
            return _RecordGradient.apply(*opened[0], [contents])

    return make_object
