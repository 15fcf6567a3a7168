"""stagewire.PipelineStage beside torch's: on padded text, fixed shapes and stages that sleep."""

import ctypes
import gc
import re
import runpy
import statistics
import time
from functools import partial
from pathlib import Path

import comparison
import jobs
import stagewire
import tables
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_ranks
from stagewire._commands import _bench, _demo, _model, _schedules
from torch import nn
from torch.distributed import pipelining

LONGEST, SEQUENCES, STEPS, MICROBATCHES = 512, 16, 8, 4
IGNORED = -100  # cross_entropy's default
OURS, STOCK, ON_GLOO = "Stagewire's stage", "Torch's on Stagewire", "Torch's on Gloo"
SLEEPING = "1F1B", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"


def trainer(name, groups, part, loss):
    """A function that trains on one batch, and gives its losses."""
    make = stagewire.PipelineStage if name == OURS else pipelining.PipelineStage
    group = groups["gloo" if name == ON_GLOO else "stagewire"]
    stage = make(part, dist.get_rank(), 2, torch.device("cpu"), group=group)
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss_fn=loss)
    optimizer = torch.optim.SGD(part.parameters(), lr=1e-5)

    def step(inputs, targets):
        losses = []
        optimizer.zero_grad()
        arguments = [inputs] * stage.is_first
        schedule.step(*arguments, target=targets, losses=losses, return_outputs=False)
        optimizer.step()
        return [each.item() for each in losses]

    return step


# ---- Paragraphs ----


class Embedding(nn.Module):
    """The demo's, for any length up to LONGEST."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(_model.VOCABULARY, _model.WIDTH)
        self.positions = nn.Parameter(torch.randn(LONGEST, _model.WIDTH) / 10)

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions[: tokens.shape[1]]


def gpt():
    parts = _model.make_parts(2)
    parts[0][0] = Embedding()
    return parts[dist.get_rank()]


def summed_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def as_batch(paragraphs, length):
    targets = torch.full((len(paragraphs), length), IGNORED)
    for row, text in zip(targets, paragraphs, strict=True):
        row[: len(text)] = torch.tensor(list(text))
    return F.pad(targets[:, :-1], (1, 0)).clamp(min=0), targets


def on_paragraphs(groups, turns):
    """A turn is STEPS batches, taken at even intervals from all of them in order of length."""
    pieces = (piece.strip(b"\n")[:LONGEST] for piece in _demo.read_text(None).split(b"\n\n"))
    text = sorted(filter(None, pieces), key=len)
    starts = [(2 * step + 1) * len(text) // (2 * STEPS) - SEQUENCES // 2 for step in range(STEPS)]
    chosen = [text[start : start + SEQUENCES] for start in starts]
    tokens = sum(len(paragraph) for batch in chosen for paragraph in batch)
    losses = {name: [] for name in (OURS, STOCK, ON_GLOO)}

    def turn_of(name):
        step = trainer(name, groups, gpt(), summed_loss)
        batches = [as_batch(each, len(each[-1]) if name == OURS else LONGEST) for each in chosen]
        step(*batches[-1])
        steps = partial(jobs.seconds_for, lambda: [step(*each) for each in batches], losses[name])
        return lambda: steps(1) / tokens

    samples = _bench.take_turns({name: turn_of(name) for name in losses}, turns)
    for name in (STOCK, ON_GLOO):
        torch.testing.assert_close(losses[OURS], losses[name], rtol=1e-3, atol=0)
    return {
        "paragraphs": {name: _bench.timing(times) for name, times in samples.items()},
        "mean_length": {
            "timed": tokens / (STEPS * SEQUENCES),
            "all": statistics.mean(map(len, text)),
        },
    }


# ---- Fixed shapes. Each job gives this rank's module, the loss and a batch. ----


def small_gpt():
    batch = torch.randint(_model.VOCABULARY, (2, SEQUENCES, _model.CONTEXT))
    return gpt(), _model.loss, batch


def large_activations():
    def loss(outputs, targets):
        return outputs.flatten().dot(targets.flatten())

    return jobs.Shift(4096), loss, torch.randn(2, MICROBATCHES, 1024, 4096)


def tiny_layers():
    """A step is then nearly all the stage's own work."""
    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))
    return layers, F.mse_loss, torch.randn(2, MICROBATCHES, 8)


FIXED = {"The demo's GPT": small_gpt, "16 MiB activations": large_activations}


def private_bytes(field):
    status = Path("/proc/self/status").read_text()
    total, *shared = (
        int(re.search(rf"{name}:\s*(\d+)", status)[1]) << 10
        for name in (field, "RssFile", "RssShmem")
    )
    return total - sum(shared)


def peak_memory(name, groups, job):
    """Both ranks' peaks in a second step, over what each held before it made its stage."""
    part, loss, batch = job()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    time.sleep(0.7)  # and Stagewire's recycled buffers expire, or they would count as held before
    before = private_bytes("VmRSS")
    step = trainer(name, groups, part, loss)
    step(*batch)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    step(*batch)
    peak = torch.tensor(private_bytes("VmHWM") - before)
    dist.all_reduce(peak)
    return peak.item()


def memory_of(groups, job, turns):
    work = {name: partial(peak_memory, name, groups, job) for name in (OURS, STOCK)}
    peaks = {name: statistics.median(each) for name, each in _bench.take_turns(work, turns).items()}
    return peaks | {"ratio": peaks[OURS] / peaks[STOCK]}


def time_of(groups, job, turns):
    def turn_of(name):
        part, loss, batch = job()
        steps = partial(jobs.seconds_for, partial(trainer(name, groups, part, loss), *batch), [])
        steps(3)
        return lambda: steps(2) / 2

    samples = _bench.take_turns({name: turn_of(name) for name in (OURS, STOCK)}, 7 * turns)
    return comparison.against(samples[STOCK], samples[OURS]) | {
        STOCK: _bench.timing(samples[STOCK])
    }


# ---- Stages that sleep, so that a step's time is its schedule's ----


def sleeping_on_ranks(turns):
    """Seconds a step. A rank has the same work under each schedule, in one stage or in two."""
    group, rank, size = torch_ranks.new_group("stagewire"), dist.get_rank(), dist.get_world_size()
    batch = torch.ones(2 * size, 8)
    script = Path(__file__).parents[1] / "python" / "scripts" / "sleeping_pipeline.py"
    layer = runpy.run_path(str(script))["Layer"]

    def turn_of(make, name):
        mine = _schedules.stages_of_rank(name, rank, size)
        stages = [
            make(layer(0.02 / len(mine)), index, size * len(mine), batch.device, group=group)
            for index in mine
        ]
        schedule = pipelining.schedules.get_schedule_class(name)(
            stages if len(stages) > 1 else stages[0], len(batch), loss_fn=F.mse_loss
        )
        inputs = [batch.clone().requires_grad_()] * stages[0].is_first
        steps = partial(jobs.seconds_for, partial(schedule.step, *inputs, target=batch), [])
        steps(1)
        return lambda: steps(1)

    makers = {OURS: stagewire.PipelineStage, STOCK: pipelining.PipelineStage}
    work = {(who, name): turn_of(makers[who], name) for name in SLEEPING for who in makers}
    times = {key: statistics.median(each) for key, each in _bench.take_turns(work, turns).items()}
    return {"sleeping": {name: {who: times[who, name] for who in makers} for name in SLEEPING}}


def new_groups():
    return {name: torch_ranks.new_group(name) for name in ("stagewire", "gloo")}


def times_on_ranks(turns):
    groups = new_groups()
    result = on_paragraphs(groups, turns)
    jobs.keep_freed_memory()
    times = {name: time_of(groups, job, turns) for name, job in FIXED.items()}
    return result | {"time": times, "tiny": time_of(groups, tiny_layers, 10 * turns)}


def memory_on_ranks(turns):
    mmap_threshold = -3  # from malloc.h. Fixing it makes the resident size follow the tensors.
    ctypes.CDLL(None).mallopt(mmap_threshold, 16 << 10)
    groups = new_groups()
    return {"memory": {name: memory_of(groups, job, turns) for name, job in FIXED.items()}}


def measure(options):
    times, memory = (
        torch_ranks.run(2, each, options.turns) for each in (times_on_ranks, memory_on_ranks)
    )
    return times | memory | torch_ranks.run(4, sleeping_on_ranks, options.turns)


def tabulate(result):
    rates, lengths = result["paragraphs"], result["mean_length"]
    yield tables.table(
        f"Paragraphs of {lengths['timed']:.0f} bytes on average "
        f"({lengths['all']:.0f} in the whole text):",
        ["Stage", "Padded to", "Thousands of real tokens a second", "Ours is"],
        [
            [
                name,
                "the batch's longest" if name == OURS else str(LONGEST),
                tables.rate_cell(figures, 1e3),
                f"{tables.speed_up(rates, name):.2f}x" if name != OURS else "",
            ]
            for name, figures in rates.items()
        ],
    )
    yield tables.table(
        "With fixed shapes, both on Stagewire:",
        ["Job", "Torch's step", "Ours (quartiles)", "Torch's peak memory", "Ours"],
        [
            [
                job,
                tables.time_cell(times[STOCK]),
                tables.cost_cell(times),
                *(f"{result['memory'][job][name] / (1 << 20):.1f} MiB" for name in (STOCK, OURS)),
            ]
            for job, times in result["time"].items()
        ],
    )
    yield f"With tiny layers, ours takes {tables.cost_cell(result['tiny'])} the time."
    sleeping = result["sleeping"]
    yield tables.table(
        "Four ranks that sleep. A step's time, and how far it is ahead of 1F1B's:",
        ["Schedule", STOCK, OURS],
        [
            [
                name,
                *(
                    f"{times[who] * 1e3:.0f} ms, {sleeping['1F1B'][who] / times[who]:.3f}x"
                    for who in (STOCK, OURS)
                ),
            ]
            for name, times in sleeping.items()
        ],
    )
