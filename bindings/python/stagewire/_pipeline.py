"""Stages: where they sit, and the verbs between neighbours."""

import functools
import itertools
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from stagewire import _autograd, _awaiting, _dtensors, _groups, _shim, _types
from stagewire._compiling import not_compiled
from stagewire._exceptions import MismatchError
from stagewire._handles import Handle, Timeout, as_seconds, finish


class Placement:
    """Which of `ranks` ranks holds which stage. It needs no process group."""

    def __init__(
        self, ranks: int, stages_per_rank: int = 1, placement: str = "loop", ring: bool = False
    ) -> None:
        if placement not in ("loop", "v"):
            raise ValueError(f'stagewire: placement is {placement!r}, but must be "loop" or "v"')
        self._placement = _shim.load().Placement(ranks, stages_per_rank, placement == "v", ring)
        self.num_stages = ranks * stages_per_rank
        self.final_rank: int = self._placement.final_rank()
        self.finish_order: list[int] = self._placement.finish_order()

    def rank_of(self, stage: int) -> int:
        return int(self._placement.rank(stage))

    def stages_of(self, rank: int) -> list[int]:
        return list(self._placement.stages(rank))

    def link_owner(self, stage: int, other_stage: int) -> int:
        """The stage that owns the link between two neighbours. Raises for any other pair."""
        return int(self._placement.link(stage, other_stage))

    def grid_rank(self, stage: int, replica: int, replicas: int) -> int:
        """The stage's global rank in a pipeline x data grid with `replicas` copies of each rank."""
        return int(self._placement.grid_rank(stage, replica, replicas))


class Pipeline(Placement):
    """A placement over a group's ranks, with this rank's `stages` and queues of its own.

    The ranks' pipelines belong together if they have the same `name`, or else by the order in which
    those with none are made in the group. Making one waits for no rank.

    With `autograd`, gradients go back by themselves; see Stage.backward(). DTensors that the stages
    receive are put on `mesh`.
    """

    @not_compiled
    def __init__(
        self,
        group: ProcessGroup | DeviceMesh | None = None,
        stages_per_rank: int = 1,
        placement: str = "loop",
        ring: bool = False,
        *,
        name: str | None = None,
        autograd: bool = False,
        mesh: DeviceMesh | None = None,
    ) -> None:
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(
                    f"stagewire: the mesh has {group.ndim} dimensions; "
                    'pass the pipeline\'s alone, such as mesh["pp"]'
                )
            group = group.get_group()
        _groups.check_name(name)
        found, find_mesh = _groups.find(group), _dtensors.finder_of(mesh)
        super().__init__(len(found.job_ranks), stages_per_rank, placement, ring)
        self._job_ranks = found.job_ranks
        queues = self._placement.open(found.backend, name)
        stage_class = _AutogradStage if autograd else Stage
        self.stages = tuple(
            stage_class(found, queues, self._placement, index, self.num_stages, find_mesh)
            for index in self.stages_of(found.backend.rank())
        )

    def global_rank(self, stage: int) -> int:
        return self._job_ranks[self.rank_of(stage)]


class Stage:
    """One of this rank's stages. Forward leads to the next stage, and backward to the previous.

    A verb returns what it received, or with `async_op=True` a Handle. Past the ends of a line a
    send does nothing and a receive gives None. `out` and `timeout` are as for stagewire.recv().
    """

    def __init__(
        self,
        group: _groups.Group,
        queues: int,
        placement: Any,
        index: int,
        count: int,
        find_mesh: _dtensors.MeshFinder,
    ) -> None:
        self._group = group
        self._queues = queues
        self._placement = placement
        self._find_mesh = find_mesh
        self._make_object = functools.partial(_types.make_object, find_mesh=find_mesh)
        self.index = index
        self.is_first = index == 0
        self.is_last = index == count - 1

    def __repr__(self) -> str:
        return f"Stage({self.index})"

    def _routes(self, transfers: dict[str, Any]) -> tuple[tuple["Stage", str], ...]:
        return tuple((self, verb) for verb in transfers if verb.startswith("recv"))

    def _post(self, transfers: dict[str, Any]) -> Any:
        for route in self._routes(transfers) if _awaiting.cancelled else ():
            _awaiting.withdraw_cancelled(route)
        return _shim.load().exchange(
            self._group.backend,
            self._queues,
            self._placement,
            self.index,
            transfers,
            torch.cuda.is_initialized(),
        )

    def _object_maker(self) -> _types.ObjectMaker:
        return self._make_object

    def _exchange(self, async_op: bool, timeout: Timeout, **transfers: Any) -> Any:
        if async_op and timeout is not None:
            raise ValueError(
                "stagewire: with async_op=True, give the timeout to the handle's wait()"
            )
        seconds = as_seconds(timeout)
        if async_op:
            exchange = self._post(transfers)
            return Handle(exchange, self._group, self._object_maker, self._routes(transfers))
        return finish(seconds, self._post(transfers), self._object_maker())

    def backward(self, *, timeout: Timeout = None) -> None:
        """With autograd=True: wait for the next gradients to come back, and backpropagate them.

        Call it once for each send_forward(). It returns at once if nothing sent awaits a gradient.
        """
        raise RuntimeError("stagewire: backward() needs a Pipeline made with autograd=True")

    @not_compiled
    def send_forward(self, value: Any, *, async_op: bool = False, timeout: Timeout = None) -> Any:
        return self._exchange(async_op, timeout, send_forward=value)

    @not_compiled
    def recv_forward(
        self, *, out: Any = None, async_op: bool = False, timeout: Timeout = None
    ) -> Any:
        return self._exchange(async_op, timeout, recv_forward=out)

    @not_compiled
    def send_backward(self, value: Any, *, async_op: bool = False, timeout: Timeout = None) -> Any:
        return self._exchange(async_op, timeout, send_backward=value)

    @not_compiled
    def recv_backward(
        self, *, out: Any = None, async_op: bool = False, timeout: Timeout = None
    ) -> Any:
        return self._exchange(async_op, timeout, recv_backward=out)

    @not_compiled
    def send_forward_recv_backward(
        self, value: Any, *, out: Any = None, async_op: bool = False, timeout: Timeout = None
    ) -> Any:
        return self._exchange(async_op, timeout, send_forward=value, recv_backward=out)

    @not_compiled
    def send_backward_recv_forward(
        self, value: Any, *, out: Any = None, async_op: bool = False, timeout: Timeout = None
    ) -> Any:
        return self._exchange(async_op, timeout, send_backward=value, recv_forward=out)

    @not_compiled
    def send_forward_recv_forward(
        self, value: Any, *, out: Any = None, async_op: bool = False, timeout: Timeout = None
    ) -> Any:
        return self._exchange(async_op, timeout, send_forward=value, recv_forward=out)

    @not_compiled
    def send_backward_recv_backward(
        self, value: Any, *, out: Any = None, async_op: bool = False, timeout: Timeout = None
    ) -> Any:
        return self._exchange(async_op, timeout, send_backward=value, recv_backward=out)

    @not_compiled
    def send_forward_backward_recv_forward_backward(
        self,
        forward: Any,
        backward: Any,
        *,
        out: tuple[Any, Any] = (None, None),
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """All four at once. Receives the pair (from the previous stage, from the next)."""
        from_previous, from_next = out
        return self._exchange(
            async_op,
            timeout,
            send_forward=forward,
            send_backward=backward,
            recv_forward=from_previous,
            recv_backward=from_next,
        )


class _AutogradStage(Stage):
    """Gradients bring back their activation's number, so backward passes may come in any order."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._numbers = itertools.count()
        self._awaited: dict[int, _autograd.SentActivation] = {}

    def _post(self, transfers: dict[str, Any]) -> Any:
        post = super()._post
        if transfers.keys() & {"send_backward", "recv_backward"}:
            raise ValueError(
                "stagewire: with autograd=True the way back is for gradients, which backward() "
                "moves. Send other values through another Pipeline"
            )
        sends = "send_forward" in transfers and (self._placement.ring or not self.is_last)
        if not sends or not torch.is_grad_enabled():
            return post(transfers)
        value = transfers["send_forward"]
        number, sent = next(self._numbers), _autograd.SentActivation(value)
        exchange = post(transfers | {"send_forward": _autograd.marked(value, number)})
        if sent.roots:
            self._awaited[number] = sent
        return exchange

    def _gradient_mesh(self, names: tuple[str, ...]) -> Any:
        """A DTensor's gradient belongs on the mesh that the DTensor left."""
        return next(filter(None, (sent.meshes.get(names) for sent in self._awaited.values())), None)

    def _object_maker(self) -> _types.ObjectMaker:
        post = super()._post
        # Not waited for, since the previous stage may be busy sending to this one.
        return _autograd.object_maker(lambda value: post({"send_backward": value}), self._find_mesh)

    @not_compiled
    def backward(self, *, timeout: Timeout = None) -> None:
        if not self._awaited:
            return
        make_object = functools.partial(_types.make_object, find_mesh=self._gradient_mesh)
        seconds = as_seconds(timeout)
        number, gradients = finish(seconds, super()._post({"recv_backward": None}), make_object)
        sent = self._awaited.pop(number, None)
        if sent is None:
            raise MismatchError("stagewire: gradients came for an activation that awaits none")
        sent.take_gradients(gradients)
        # From every root: the stage before awaits an answer, even if all of it is None.
        torch.autograd.backward(sent.roots, list(map(torch.empty_like, sent.roots)))
