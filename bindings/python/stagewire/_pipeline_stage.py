"""A stage for torch.distributed.pipelining whose shapes may change with every microbatch.

Every use of that package's private names is in this file.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from stagewire import _autograd, _dtensors, _groups
from stagewire._microbatches import Microbatches

# The versions on which the tests have passed.
TORCH_VERSIONS = "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"
FORWARD, BACKWARD = False, True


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


class PipelineStage(pipelining.PipelineStage):
    """As torch's, for any of its schedules, but it needs no shapes and infers none.

    A stage may return any value that stagewire.send() takes. `group` must be Stagewire's, and all
    of a pipeline's stages must be of this class. Received DTensors are put on `mesh`, or on
    get_mesh(dimension_names, None). Example tensors, such as `input_args`, are ignored.
    """

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device | str,
        group: dist.ProcessGroup | None = None,
        *,
        mesh: DeviceMesh | None = None,
        get_mesh: Callable[[tuple[str, ...], None], DeviceMesh] | None = None,
        dw_builder: Callable[[], Callable[..., None]] | None = None,
        input_args: Any = None,
        output_args: Any = None,
        input_grads: Any = None,
        output_grads: Any = None,
    ) -> None:
        if ".".join(torch.__version__.split(".")[:2]) not in TORCH_VERSIONS:
            warnings.warn(
                f"stagewire: PipelineStage relies on private methods of torch's, and has been "
                f"tested with torch {TORCH_VERSIONS[0]} to {TORCH_VERSIONS[-1]}, not with "
                f"{torch.__version__}. Upgrade Stagewire, or use torch's own PipelineStage",
                stacklevel=2,
            )
        if isinstance(group, Tensor | tuple):
            raise TypeError("stagewire: the fifth argument is the group; no example is needed")
        found, device = _groups.find(group), torch.device(device)
        super().__init__(
            submodule, stage_index, num_stages, device, group=group, dw_builder=dw_builder
        )
        find_mesh = _dtensors.finder_of(mesh, get_mesh)
        self._microbatches = Microbatches(found, stage_index, device, find_mesh)
        self._backward_passes = 0
        self._runtime_validate = self.p2p_per_edge = False
        self.args_recv_info = {0: ()}

    # ---- Shapes are neither inferred nor checked ----

    _prepare_backward_infra = _validate_fwd_input = _validate_fwd_outputs = _skip
    _pre_metadata_inference_backup = _post_metadata_inference_cleanup = _skip
    _clear_unlaunched_fwd_recv = _clear_unlaunched_bwd_recv = _skip

    def _prepare_forward_infra(self, num_microbatches: int, *_: Any, **__: Any) -> None:
        self.chunks = num_microbatches

    def clear_runtime_states(self) -> None:
        super().clear_runtime_states()
        self._microbatches.reset()
        self.dw_runner.clear()
        self._backward_passes = 0

    # ---- Transfers ----

    def _transfers(self, post: Any, index: int, backward: bool, step: int) -> list[dist.P2POp]:
        rank = self.stage_index_to_group_rank.get(self.stage_index + step)
        if rank is None or (backward and not self.has_backward):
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

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        self._microbatches.hand_over(mb_index, FORWARD, self._as_sent(prev_stage_outputs))

    def get_local_bwd_output(self, mb_index: int) -> Any:
        return self._microbatches[mb_index].outgoing.pop(BACKWARD, None)

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        self._microbatches[mb_index].incoming[BACKWARD] = mb_index, next_stage_bwd_outputs

    # ---- Forward ----

    def _as_sent(self, output: Any) -> Any:
        return _autograd.marked(output) if self.has_backward else output

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> tuple[Any, ...]:
        value = self._microbatches.take(fwd_chunk_id, FORWARD)
        return tuple(value) if type(value) in (tuple, list) else (value,)

    def forward_one_chunk(
        self, fwd_chunk_id: int, args: Any, kwargs: Any = None, save_forward_output: bool = True
    ) -> Any:
        output = super().forward_one_chunk(fwd_chunk_id, args, kwargs, save_forward_output)
        # Torch's record is for a backward pass that we replace. Its name depends on the version.
        vars(self)["fwd_cache" if "fwd_cache" in vars(self) else "_forward_chunk_states"].clear()
        if self.is_last:
            if self.has_backward and save_forward_output:  # the graph would keep the inputs alive
                self.output_chunks[-1] = tree_map_only(Tensor, Tensor.detach, output)
            return output
        microbatch = self._microbatches[fwd_chunk_id]
        if self.has_backward:
            microbatch.sent = _autograd.SentActivation(output)
        if self.stage_index_to_group_rank[self.stage_index + 1] != self.group_rank:
            microbatch.outgoing[FORWARD] = self._as_sent(output)
        return output

    # ---- Backward ----

    def _run_backward(self, kind: str, last: bool, **arguments: Any) -> Any:
        if kind != "input":  # DDP reduces in the last pass that reaches the weights
            self._backward_passes += 1
            last = last or self._backward_passes == self.chunks
        return self.backward_maybe_with_nosync(kind, arguments, last_backward=last)[1]

    def _backpropagate(
        self, root: Tensor, gradient: Any, inputs: list[Tensor], defer: bool, last: bool
    ) -> Callable[[bool], Any]:
        """Gives the inputs their gradients. Returns what is left to do for the weights."""
        run = functools.partial(
            self._run_backward, stage_output=(root,), output_grads=(gradient,), input_values=[]
        )
        if defer and not inputs:
            return functools.partial(run, "full")
        # Torch's split pass finds only the weights that lie on a path from an input.
        if defer and (reached := _autograd.inputs_behind(root, inputs)):
            groups = run("input", False, input_values=reached)
            return functools.partial(
                self._run_backward, "weight", stage_output=(), param_groups=groups
            )
        run("full", last)
        # Before 2.16 a schedule keeps every loss, whose graph would keep the inputs.
        if type(root) is Tensor and not root._is_view():
            root.detach_()
        return _skip

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        if not self.has_backward:
            return
        microbatch = self._microbatches[bwd_chunk_id]
        sent, microbatch.sent = microbatch.sent, None
        inputs, microbatch.inputs = microbatch.inputs, []
        # A split pass goes past DDP's hooks, and cannot take a gradient that is None.
        is_ddp = isinstance(self.submod, nn.parallel.DistributedDataParallel)
        defer = not (full_backward or self.dw_builder or is_ddp)
        root, gradient = loss, None
        if sent:
            sent.take_gradients(self._microbatches.take(bwd_chunk_id, BACKWARD))
            root, gradient = sent.root, sent.root_gradient
            defer = defer and sent.has_all_gradients()
        finish: Callable[[bool], Any] = _skip
        if root is not None and root.requires_grad:
            finish = self._backpropagate(root, gradient, inputs, defer, last_backward)
        microbatch.outgoing[BACKWARD] = [each.grad for each in inputs]
        for each in inputs:
            each.grad = None
        if self.dw_builder:
            weights_pass = self.dw_builder()
            finish = lambda _: weights_pass()  # noqa: E731
        if full_backward:
            finish(last_backward)
        else:
            self.dw_runner[bwd_chunk_id] = finish

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        if self.has_backward:
            self.dw_runner.pop(bwd_chunk_id)(last_backward)
