"""A stage for torch.distributed.pipelining whose shapes may change with every microbatch.

Every use of that package's private names is in this file.
"""

import fnmatch
import functools
import inspect
import logging
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from stagewire import _autograd, _dtensors, _groups, _shim, _stage_sets, _weight_pass
from stagewire._exceptions import MismatchError
from stagewire._microbatches import BACKWARD, FORWARD, Microbatches
from stagewire._scaling import Scaling

# The versions on which the tests have passed.
TORCH_VERSIONS = "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"
# On any other, torch's stage must have these methods, with these parameters.
_RELIED_ON = {
    "clear_runtime_states": "",
    "_prepare_forward_infra": "num_microbatches *",
    "_prepare_backward_infra": "*",
    "get_fwd_recv_ops": "fwd_chunk_id",
    "get_fwd_send_ops": "fwd_chunk_id",
    "get_bwd_recv_ops": "bwd_chunk_id",
    "get_bwd_send_ops": "bwd_chunk_id",
    "set_local_fwd_input": "*",
    "get_local_bwd_output": "*",
    "set_local_bwd_input": "*",
    "_retrieve_recv_activations": "fwd_chunk_id",
    "forward_maybe_with_nosync": "args kwargs",
    "forward_one_chunk": "fwd_chunk_id args kwargs save_forward_output",
    "backward_maybe_with_nosync": "backward_type bwd_kwargs last_backward",
    "backward_one_chunk": "bwd_chunk_id loss full_backward last_backward",
    "backward_weight_one_chunk": "bwd_chunk_id last_backward",
    "scale_grads": "grad_scale_factor",
}
_RECORD_NAMES = "_forward_chunk_states", "fwd_cache"  # the second is the older


def _refusal(difference: str) -> RuntimeError:
    return RuntimeError(
        f"stagewire: PipelineStage relies on private parts of torch's, and in torch "
        f"{torch.__version__} {difference}. Upgrade Stagewire, or use torch's own PipelineStage"
    )


@functools.cache
def _check_torch(version: str) -> None:
    if ".".join(version.split(".")[:2]) in TORCH_VERSIONS:
        return
    for name, parameters in _RELIED_ON.items():
        method = getattr(pipelining.PipelineStage, name, None)
        if method is None:
            raise _refusal(f"{name}() is gone")
        found = " ".join(list(inspect.signature(method).parameters)[1:])
        if not fnmatch.fnmatchcase(found, parameters):
            raise _refusal(f"{name}() takes ({found}), and not ({parameters})")
    logging.getLogger("stagewire").warning(
        "stagewire: PipelineStage has not been tested with torch %s, "
        "but the private methods that it relies on are as it expects",
        version,
    )


class _Transfer(dist.P2POp):
    """What a schedule posts and waits for in place of a dist.isend or dist.irecv.

    Torch calls `op` itself, since `group` is no process group that it could coalesce on.
    """

    group_name = "stagewire"

    def __new__(cls, *_: Any) -> "_Transfer":
        return object.__new__(cls)

    def __init__(self, post: Callable[[], Any], rank: int) -> None:
        vars(self).update(op=lambda *_, **__: post(), group=_Transfer, tensor=_NOTHING)
        self.peer, self.group_peer, self.tag = rank, rank, 0


_NOTHING = torch.empty(0, device="cpu")


def _skip(*_: Any, **__: Any) -> None:
    pass


@dataclass
class _Forwarded:
    """A microbatch, from its forward pass until its backward pass."""

    received: _autograd.ReceivedActivation
    sent: _autograd.SentActivation | None
    end: int  # the number of the first autograd node made after it


class PipelineStage(pipelining.PipelineStage):
    """As torch's, for any of its schedules, but it needs no shapes and infers none.

    A stage may return any value that stagewire.send() takes. `group` must be Stagewire's, and all
    of a pipeline's stages must be of this class. Received DTensors are put on `mesh`, or on
    get_mesh(dimension_names, None). Example tensors, such as `input_args`, are ignored.

    Each model's stages have queues of their own. The ranks' stages belong together if they have
    the same `name`, or else by the order in which the models' stages are made.
    """

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device | str,
        group: dist.ProcessGroup | None = None,
        *,
        name: str | None = None,
        mesh: DeviceMesh | None = None,
        get_mesh: Callable[[tuple[str, ...], None], DeviceMesh] | None = None,
        dw_builder: Callable[[], Callable[..., None]] | None = None,
        input_args: Any = None,
        output_args: Any = None,
        input_grads: Any = None,
        output_grads: Any = None,
    ) -> None:
        _check_torch(torch.__version__)
        if isinstance(group, Tensor | tuple):
            raise TypeError("stagewire: the fifth argument is the group; no example is needed")
        _groups.find(group)  # before torch's own complaints
        find_mesh, device = _dtensors.finder_of(mesh, get_mesh), torch.device(device)
        super().__init__(
            submodule, stage_index, num_stages, device, group=group, dw_builder=dw_builder
        )
        # Torch's record of each forward pass is for a backward pass that we replace.
        self._record_name = next(filter(vars(self).__contains__, _RECORD_NAMES), "")
        if not self._record_name:
            raise _refusal(f"{_RECORD_NAMES[0]} is gone")
        self._set = _stage_sets.join(group, name, stage_index, num_stages)
        self._microbatches = Microbatches(self._set, stage_index, device, find_mesh)
        self._scaling = Scaling(submodule)
        self._sharded: list[FSDPModule] = []
        self._forwarded: dict[int, _Forwarded] = {}
        self._activations: tuple[Any, ...] = ()
        self._first_node = self._finished = 0
        self._runtime_validate = self.p2p_per_edge = False
        self.args_recv_info = {0: ()}

    # ---- Steps. Shapes are neither inferred nor checked. ----

    _prepare_backward_infra = _validate_fwd_input = _validate_fwd_outputs = _skip
    _pre_metadata_inference_backup = _post_metadata_inference_cleanup = _skip
    _clear_unlaunched_fwd_recv = _clear_unlaunched_bwd_recv = _skip

    def clear_runtime_states(self) -> None:
        super().clear_runtime_states()
        self._forwarded.clear()
        self.dw_runner.clear()
        self._first_node, self._finished = _shim.load().next_node_number(), 0
        self._scaling.start_step()
        self._microbatches.start_step(self.has_backward)

    def _prepare_forward_infra(self, num_microbatches: int, *_: Any, **__: Any) -> None:
        self.chunks = num_microbatches
        self._sharded = [each for each in self.submod.modules() if isinstance(each, FSDPModule)]
        self._set.start_schedule()
        ranks = self.stage_index_to_group_rank
        here = {stage for stage in ranks if ranks[stage] == self.group_rank}
        if here != self._set.started:
            raise ValueError(
                f"stagewire: this rank's stages {sorted(here)} are in one schedule, but were not "
                "made as one model's. Give them one name=, and each model another"
            )

    def _finish_microbatch(self) -> None:
        self._finished += 1
        if self._finished == self.chunks:
            self._set.unfinished.discard(self.stage_index)

    # ---- Transfers ----

    # Microbatches.put() hands values to a neighbour on this rank, under any schedule.
    set_local_fwd_input = get_local_bwd_output = set_local_bwd_input = _skip  # type: ignore[assignment]

    def _transfers(self, post: Any, index: int, backward: bool, step: int) -> list[dist.P2POp]:
        rank = self.stage_index_to_group_rank.get(self.stage_index + step, self.group_rank)
        if rank == self.group_rank or (backward and not self.has_backward):
            return []
        return [_Transfer(functools.partial(post, index, backward, rank), rank)]

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._transfers(self._microbatches.receive, fwd_chunk_id, FORWARD, -1)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._transfers(self._microbatches.send, fwd_chunk_id, FORWARD, 1)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._transfers(self._microbatches.receive, bwd_chunk_id, BACKWARD, 1)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._transfers(self._microbatches.send, bwd_chunk_id, BACKWARD, -1)

    def _take(self, index: int, backward: bool) -> _stage_sets.Message:
        rank = self.stage_index_to_group_rank[self.stage_index + (1 if backward else -1)]
        return self._microbatches.take(index, backward, rank)

    # ---- Forward ----

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> tuple[Any, ...]:
        activations, self._activations = self._activations, ()
        return activations

    def forward_one_chunk(
        self, fwd_chunk_id: int, args: Any, kwargs: Any = None, save_forward_output: bool = True
    ) -> Any:
        received, aliased = _autograd.ReceivedActivation(_dtensors.no_mesh), ()
        if not self.is_first:
            (value, aliased), received, _ = self._take(fwd_chunk_id, FORWARD)
            self._activations = tuple(value) if type(value) in (tuple, list) else (value,)
        output = super().forward_one_chunk(fwd_chunk_id, args, kwargs, save_forward_output)
        vars(self)[self._record_name].clear()
        if received.release().intersection(aliased):
            raise RuntimeError(
                f"stagewire: stage {self.stage_index} has changed an input in place that, in the "
                "stage before, shares memory with another output or with a weight. Clone it first"
            )
        if not self.has_backward:
            if not self.is_last:
                self._microbatches.put(fwd_chunk_id, FORWARD, (output, ()))
            self._finish_microbatch()
            return output
        end, sent = _shim.load().next_node_number(), None
        if not self.is_last:
            sent = _autograd.SentActivation(output)
            self._microbatches.sent_meshes.update(sent.meshes)
            self._microbatches.put(fwd_chunk_id, FORWARD, (_autograd.marked(output), sent.aliased))
        elif save_forward_output:  # its graph would keep the inputs alive
            self.output_chunks[-1] = tree_map_only(Tensor, Tensor.detach, output)
        self._forwarded[fwd_chunk_id] = _Forwarded(received, sent, end)
        return output

    # ---- Backward ----

    def _check_loss(self, loss: Tensor) -> None:
        """A schedule keeps a failed step's losses, and gives them out in place of the next's."""
        is_new = loss.grad_fn and loss.grad_fn._sequence_nr() >= self._first_node
        if self._set.follows_failure and not is_new:
            raise MismatchError(
                "stagewire: the schedule still holds the losses of a step that failed. "
                "Make a new schedule on every rank; the stages can stay"
            )

    def _run_backward(self, roots: list[Tensor], reduces: bool = False) -> None:
        gradients = [None if each.numel() else torch.empty_like(each) for each in roots]
        arguments = {"stage_output": roots, "output_grads": gradients, "input_values": []}
        self.backward_maybe_with_nosync("full", arguments, last_backward=reduces)

    def _reduce_under_ddp(self) -> None:
        """DDP reduces each weight as a backward pass reaches it. This one does nothing else."""
        weights = [each for each in self.submod.parameters() if each.requires_grad]
        hooks = [(each._backward_hooks, dict(each._backward_hooks or {})) for each in weights]
        try:
            for current, _ in filter(operator.itemgetter(1), hooks):
                current.clear()  # they would be called with None
            self._run_backward(_autograd.roots_without_gradients(weights), reduces=True)
        finally:
            for current, kept in filter(operator.itemgetter(1), hooks):
                current.update(kept)

    def _whole_pass(self, roots: list[Tensor], is_last: bool = False) -> bool:
        """Returns whether DDP has reduced in it, which it can if the pass reaches every weight."""
        leaves = _shim.load().leaves_behind(roots)
        self._scaling.before_backward(leaves)
        reduces = is_last and isinstance(self.submod, DistributedDataParallel)
        if reduces:
            weights = {id(each) for each in self.submod.parameters() if each.requires_grad}
            reduces = weights <= set(map(id, leaves))
        if roots:
            self._run_backward(roots, reduces)
        return reduces

    def _split_pass(self, roots: list[Tensor], forwarded: _Forwarded) -> Callable[[bool], bool]:
        self._scaling.before_backward(_shim.load().leaves_behind(roots))
        rest = _weight_pass.split(
            roots,
            forwarded.received.anchors,
            functools.partial(self._run_backward, roots),
            forwarded.end,
            leaf_hooks_can_wait=isinstance(self.submod, DistributedDataParallel),
        )

        def weights_pass(is_last: bool) -> bool:
            self._scaling.before_backward()
            for module in self._sharded:  # a forward pass since then may have freed their weights
                module.unshard()
            rest()
            return False

        return weights_pass

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        if not self.has_backward:
            return
        forwarded = self._forwarded.pop(bwd_chunk_id)
        if forwarded.sent:
            roots = forwarded.sent.take_gradients(self._take(bwd_chunk_id, BACKWARD).value)
        else:
            self._check_loss(loss)
            roots = [loss] if loss.requires_grad else []
        defers = not (full_backward or self.dw_builder)
        # FSDP2 waits for the step's end only where the stage's module is its root.
        can_split = not self._sharded or isinstance(self.submod, FSDPModule)
        rest: Callable[[bool], bool]
        if defers and not forwarded.received.anchors:
            rest = functools.partial(self._whole_pass, roots)
        else:
            if defers and can_split:
                rest = self._split_pass(roots, forwarded)
            else:
                reduced = self._whole_pass(roots, full_backward and last_backward)
                own_pass = self.dw_builder() if self.dw_builder else _skip
                rest = lambda _: (own_pass(), reduced)[1]  # noqa: E731
            # Before 2.16 a schedule keeps every loss, and so its graph.
            if type(loss) is Tensor and not forwarded.sent and not loss._is_view():
                loss.detach_()
        if not self.is_first:
            self._microbatches.put(bwd_chunk_id, BACKWARD, forwarded.received.gradients.take())
        self.dw_runner[bwd_chunk_id] = rest
        if full_backward:
            self._finish_backward(bwd_chunk_id, last_backward)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        if self.has_backward:
            self._finish_backward(bwd_chunk_id, last_backward)

    def _finish_backward(self, index: int, is_last: bool) -> None:
        reduced = self.dw_runner.pop(index)(is_last)
        if is_last and not reduced and isinstance(self.submod, DistributedDataParallel):
            self._reduce_under_ddp()
        self._finish_microbatch()

    def scale_grads(self, grad_scale_factor: int) -> None:
        if self.has_backward and grad_scale_factor != 1:
            self._scaling.divide(grad_scale_factor)
