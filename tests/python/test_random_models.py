"""Random models under every schedule and wrapper, against one process's gradients."""

import collections
import copy
import functools
import os
import random

import pytest
import stagewire
import torch
from stagewire._commands._schedules import ALL, SINGLE, stages_of_rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

MICROBATCHES, LENGTH, WIDTH = 6, 3, 4
SEEDS = int(os.environ.get("STAGEWIRE_TEST_SEEDS", "3"))
hook_calls = collections.Counter()


def bend(name, gradient):
    """Not linear, so it tells a gradient that comes in parts, or twice, from the whole one."""
    is_real = gradient is not None and bool(gradient.any())
    hook_calls[name if is_real else "for nothing"] += 1
    return gradient.tanh() if is_real else None


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, weight):
        context.save_for_backward(hidden, weight)
        return hidden * weight

    @staticmethod
    def backward(context, gradient):
        hidden, weight = context.saved_tensors
        return gradient * weight, (gradient * hidden).sum((0, 1))


class Block(nn.Module):
    KINDS = ("linear", "twice", "norm", "function", "derived", "view", "hook", "node hook", "own")

    def __init__(self, name, rng):
        super().__init__()
        self.name, self.kinds = name, rng.choices(self.KINDS, k=rng.randint(1, 3))
        self.main, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.vector, self.table = (nn.Parameter(torch.randn(n)) for n in (WIDTH, LENGTH * WIDTH))

    def hooked(self, tensor, which):
        if tensor.requires_grad:
            tensor.register_hook(functools.partial(bend, f"{self.name} {which}"))
        return tensor

    def apply_kind(self, kind, hidden):
        if kind == "twice":
            return self.main(self.main(hidden).tanh())
        if kind == "norm":
            return self.norm(hidden)
        if kind == "function":
            return Scale.apply(hidden, self.vector) * self.vector
        if kind == "derived":  # one value from a weight, for two layers
            bias = self.hooked(self.vector.sin(), "bias")
            return self.main(hidden + bias) * bias
        if kind == "view":  # the weight's gradient is then a view of the activation's
            return self.main(hidden) + self.table.view(1, LENGTH, WIDTH)
        if kind == "own":
            return hidden + self.table.view(1, LENGTH, WIDTH)
        product = hidden[0] @ self.main.weight
        if kind == "hook":
            self.hooked(product, "product")
        if kind == "node hook" and product.grad_fn:
            product.grad_fn.register_hook(
                lambda results, _: tuple(None if each is None else each / 2 for each in results)
            )
        return hidden + product

    def forward(self, hidden, bias):
        for kind in self.kinds:
            hidden = self.apply_kind(kind, hidden)
        return hidden.tanh() + bias


def call_block(how, block, *arguments):
    if how == "plain":
        return block(*arguments)
    if how == "selective":
        saved = [torch.ops.aten.mm.default]
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(block, *arguments, use_reentrant=False, context_fn=contexts)
    return checkpoint(block, *arguments, use_reentrant=how == "reentrant")


class Part(nn.Module):
    def __init__(self, index, count, rng, wrapper):
        super().__init__()
        self.is_last = index == count - 1
        self.blocks = nn.ModuleList(Block(f"{index}.{n}", rng) for n in range(rng.randint(1, 3)))
        ways = ["plain", "plain", "checkpoint", "selective", "reentrant"]
        self.calls = rng.choices(ways, k=len(self.blocks))
        self.tied = nn.Parameter(torch.eye(WIDTH))
        self.bias, self.side = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.in_place, self.passes_on = rng.random() < 0.4 and index > 0, rng.random() < 0.5
        self.clones = wrapper == "FSDP2"  # which lets no module change its input in place
        self.uses = [rng.random() < 0.6 for _ in range(3)]

    def forward(self, hidden, *sides):
        if self.in_place:
            hidden = (hidden.clone() if self.clones else hidden).mul_(0.5).sigmoid_()
        hidden = hidden @ self.tied
        for side, is_used in zip(sides, self.uses, strict=False):
            hidden = hidden + side if is_used else hidden
        bias = self.bias.cos()
        for how, block in zip(self.calls, self.blocks, strict=True):
            hidden = call_block(how, block, hidden, bias)
        if self.is_last:
            return hidden
        own = self.blocks[0].hooked(self.side.exp(), "side")  # depends on no input
        return hidden * 1, own, hidden.sin() * self.side, *sides[:1] * self.passes_on


def loss_of(head, output, target):
    return (output * head - target).square().mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Case:
    def __init__(self, seed, name, wrapper, mesh, device):
        self.rng = rng = random.Random(seed)
        self.wrapper, self.replicas, self.device = wrapper, mesh["dp"], device
        self.group = mesh["pp"].get_group()
        self.mine = stages_of_rank(name, self.group.rank(), self.group.size())
        count = self.group.size() * len(self.mine)
        torch.manual_seed(rng.getrandbits(32))
        self.unsplit = nn.ModuleList(Part(i, count, rng, wrapper) for i in range(count)).double()
        self.unsplit_head = nn.Parameter(torch.randn(WIDTH).double())
        sharers = rng.sample(range(count), rng.randint(1, count))
        for index in sharers:
            self.unsplit[index].tied = self.unsplit[sharers[0]].tied
        if wrapper != "FSDP2" and rng.random() < 0.5:  # a rank's stages then share one tensor
            model = copy.deepcopy(self.unsplit).to(device)
            self.parts = [model[index] for index in self.mine]
        else:
            self.parts = [copy.deepcopy(self.unsplit[index]).to(device) for index in self.mine]
        self.head = nn.Parameter(self.unsplit_head.detach().to(device).clone())
        if wrapper != "FSDP2":  # which would call no hook of a sharded weight
            for index, part in [*enumerate(self.unsplit), *zip(self.mine, self.parts, strict=True)]:
                part.side.register_hook(functools.partial(bend, f"{index}.weight"))
        self.finds_unused, self.views_buckets = (rng.random() < 0.5 for _ in range(2))
        self.pads = wrapper != "none"  # both wrappers pass None or zeros through what is unused
        stages = [
            stagewire.PipelineStage(self.wrap(part), index, count, device, self.group)
            for index, part in zip(self.mine, self.parts, strict=True)
        ]
        here = [part.tied for i, part in zip(self.mine, self.parts, strict=True) if i in sharers]
        self.tied = stagewire.TiedWeights({"tied": here}, self.group)
        self.schedule = get_schedule_class(name)(
            stages[0] if name in SINGLE else stages,
            MICROBATCHES,
            loss_fn=functools.partial(loss_of, self.head),
        )

    def wrap(self, part):
        if self.wrapper == "DDP":
            return DistributedDataParallel(
                part,
                process_group=self.replicas.get_group(),
                find_unused_parameters=self.finds_unused,
                gradient_as_bucket_view=self.views_buckets,
            )
        for module in (*part.blocks, part) if self.wrapper == "FSDP2" else ():
            fully_shard(module, mesh=self.replicas)
        return part

    def run_unsplit(self, inputs, targets):
        for x, y in zip(inputs.split(1), targets.split(1), strict=True):
            value = (x,)
            for part in self.unsplit:
                value = part(*value)
            loss_of(self.unsplit_head, value, y).backward()

    def step(self):
        """Returns what the schedule's gradient of the head should gain. No wrapper averages it."""
        batches = torch.randn(self.replicas.size(), 2, MICROBATCHES, LENGTH, WIDTH).double()
        for replica, batch in enumerate(batches):
            hook_calls.clear()
            self.unsplit_head.grad = None
            self.run_unsplit(*batch)
            if replica == self.replicas.get_local_rank():
                expected_calls, head = dict(hook_calls), self.unsplit_head.grad / MICROBATCHES
        inputs, targets = batches[self.replicas.get_local_rank()].to(self.device)
        hook_calls.clear()
        self.schedule.step(*[inputs] * (0 in self.mine), target=targets)
        if self.pads:
            hook_calls.pop("for nothing", None)
        assert hook_calls == {
            name: calls
            for name, calls in expected_calls.items()
            if int(name.partition(".")[0]) in self.mine
        }
        return head

    def check(self):
        set_to_none = self.rng.random() < 0.7
        for module in self.unsplit, *self.parts:
            module.zero_grad(set_to_none)
        self.head.grad = None
        if self.rng.random() < 0.5:
            batch = torch.ones(MICROBATCHES, LENGTH, WIDTH, dtype=torch.float64, device=self.device)
            with torch.no_grad():
                self.schedule.eval(*[batch] * (0 in self.mine), target=batch)
        head = sum(self.step() for _ in range(self.rng.randint(1, 2)))  # they accumulate
        self.tied.sum_gradients()
        for weight in self.unsplit.parameters():
            if weight.grad is not None:
                weight.grad /= MICROBATCHES * self.replicas.size()
        limit, norm_type = self.rng.choice([0.1, 1e3]), self.rng.choice([1, 2, 2, "inf"])
        weights = [each for part in self.parts for each in part.parameters()]
        norms = (
            stagewire.clip_grad_norm_(weights, limit, norm_type, group=self.group),
            nn.utils.clip_grad_norm_(self.unsplit.parameters(), limit, norm_type),
        )
        close = functools.partial(
            torch.testing.assert_close, check_device=False, rtol=1e-9, atol=1e-12
        )
        close(*norms)
        if len(self.unsplit) - 1 in self.mine:
            close(self.head.grad, head)
        for index, part in zip(self.mine, self.parts, strict=True):
            for name, weight in self.unsplit[index].named_parameters():
                found, expected = whole(part.get_parameter(name).grad), weight.grad
                if self.pads and found is not None and expected is None:
                    expected = torch.zeros_like(weight)
                close({f"{index}.{name}": found}, {f"{index}.{name}": expected})


@pytest.mark.parametrize(
    ("wrapper", "stages", "replicas"), [("none", 3, 1), ("DDP", 2, 2), ("FSDP2", 2, 2)]
)
def test_random_models_get_one_processs_gradients(device, wrapper, stages, replicas):
    @device.ranks(stages * replicas, limit=200 * SEEDS)
    def _(me):
        mesh = init_device_mesh(me.device.type, (stages, replicas), mesh_dim_names=("pp", "dp"))
        for number in range(SEEDS // 3 if device.cuda else SEEDS):  # the simulator is slow
            for name in ALL:
                seed = f"{wrapper} {name} {me.device.type} {number}"
                try:
                    case = Case(seed, name, wrapper, mesh, me.device)
                    for _ in range(1 if device.cuda else 2):
                        case.check()
                except Exception as error:
                    raise AssertionError(f"with the seed {seed!r}") from error
