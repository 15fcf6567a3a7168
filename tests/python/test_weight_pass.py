"""What the zero-bubble schedules put off on stagewire.PipelineStage, and what they must not."""

import copy
import functools

import pytest
import stagewire
import torch
import torch.nn.functional as F
from stagewire._commands._schedules import stages_of_rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import ScheduleZBVZeroBubble
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

MICROBATCHES, LENGTH, WIDTH = 4, 5, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)])
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))

    def forward(self, hidden):
        parts = self.qkv(self.norms[0](hidden)).unsqueeze(1).chunk(3, -1)
        hidden = hidden + self.out(F.scaled_dot_product_attention(*parts).squeeze(1))
        return hidden + self.mlp(self.norms[1](hidden))


class Part(nn.Module):
    def __init__(self, call=lambda block, hidden: block(hidden)):
        super().__init__()
        self.blocks, self.call = nn.ModuleList([Block(), Block()]), call
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        for block in self.blocks:
            hidden = self.call(block, hidden)
        return self.last(hidden).tanh()


class CountingStage(stagewire.PipelineStage):
    late_flops = 0

    def backward_weight_one_chunk(self, *arguments, **keywords):
        with FlopCounterMode(display=False) as counter:
            super().backward_weight_one_chunk(*arguments, **keywords)
        self.late_flops += counter.get_total_flops()


def train(
    make,
    wrap=None,
    group=None,
    stage_class=stagewire.PipelineStage,
    tolerance=1e-5,
    name="ZBVZeroBubble",
):
    """Compares two steps' gradients with one process's. Replicas get the same batch."""
    torch.manual_seed(0)
    whole = nn.Sequential(*(make() for _ in range(4)))
    mine = stages_of_rank(name, torch.distributed.get_rank(group), 2)
    parts = [copy.deepcopy(whole[index]) for index in mine]
    for part in parts if wrap else ():
        wrap(part)
    stages = [stage_class(part, i, 4, "cpu", group) for i, part in zip(mine, parts, strict=True)]
    schedule = get_schedule_class(name)(stages, MICROBATCHES, lambda x, y: F.mse_loss(x.float(), y))
    for inputs, targets in torch.randn(2, 2, MICROBATCHES, LENGTH, WIDTH):
        F.mse_loss(whole(inputs), targets).backward()
        schedule.step(*[inputs] * (0 in mine), target=targets)
    for index, part in zip(mine, parts, strict=True):
        for weight, expected in zip(part.parameters(), whole[index].parameters(), strict=True):
            found = weight.grad.full_tensor() if isinstance(weight.grad, DTensor) else weight.grad
            assert (found - expected.grad).norm() <= tolerance * expected.grad.norm()
    return stages


def test_a_transformer_under_fsdp2_puts_off_every_product_and_nothing_else(cpu):
    @cpu.ranks(4, limit=200)
    def _(me):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))

        def shard(part, root=True, **options):
            for module in [*part.blocks, part if root else part.last]:
                fully_shard(module, mesh=mesh["dp"], **options)

        group = mesh.get_group("pp")
        matrices = sum(each.numel() for each in Part().parameters() if each.dim() == 2)
        for make in Part, lambda: Part(functools.partial(checkpoint, use_reentrant=False)):
            for stage in train(make, shard, group, CountingStage):
                # The first stage has no gradient to send, and puts off its whole pass.
                assert (
                    stage.is_first or stage.late_flops == 2 * MICROBATCHES * 2 * LENGTH * matrices
                )
        train(Part, functools.partial(shard, root=False), group)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        train(Part, functools.partial(shard, mp_policy=policy), group, tolerance=0.1)


def test_compiled_blocks_autocast_and_offloading(cpu):
    def compile_blocks(part):
        for block in part.blocks:
            block.compile(backend="aot_eager")

    def under_autocast(block, hidden):
        with torch.autocast("cpu"):
            return block(hidden).float()

    def offloaded(block, hidden):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: [each.detach()], list.pop):
            return block(hidden)

    @cpu.ranks(limit=200)
    def _(me):
        train(Part, compile_blocks)
        train(lambda: Part(under_autocast), tolerance=0.1)
        train(lambda: Part(offloaded))  # which gives each tensor back only once


def test_a_gradient_that_a_weights_has_taken_over_is_still_right_later(cpu):
    class Prefixed(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.positions = nn.Parameter(torch.randn(LENGTH * WIDTH))

        def forward(self, hidden):
            # The sum gives both of its operands one gradient, and `positions` keeps a view of it.
            placed = checkpoint(self.place, hidden + self.bias, use_reentrant=True)
            return (super().forward(hidden) + placed).tanh()

        def place(self, hidden):
            return hidden + self.positions.view(1, LENGTH, WIDTH)

    @cpu.ranks()
    def _(me):
        train(Prefixed, name="InterleavedZeroBubble")  # whose second pass precedes the first's rest


def test_a_hook_that_spoils_a_gradient_which_is_still_needed_raises(cpu):
    class Spoiling(nn.Linear):
        def forward(self, hidden):
            other = hidden.sin()
            other.register_hook(lambda gradient: gradient.mul_(2))
            return (super().forward(hidden) + other).tanh()

    @cpu.ranks(1)
    def _(me):
        stages = [stagewire.PipelineStage(Spoiling(2, 2), index, 2, "cpu") for index in range(2)]
        batch = torch.ones(2, 2, requires_grad=True)
        with pytest.raises(RuntimeError, match="changed the gradient of AddmmBackward0 in place"):
            ScheduleZBVZeroBubble(stages, 2, loss_fn=F.mse_loss).step(batch, target=batch.detach())
