"""Latency, bandwidth and message rate through torch.distributed, beside Gloo and NCCL."""

import dataclasses
import os
import sys
import time
from functools import partial

import builds
import torch
import torch.distributed as dist
import torch_ranks
from c_transfers import BURST, LARGEST_IN_BURSTS
from stagewire import _groups
from stagewire._commands import _bench
from stagewire._errors import CommandError
from torch_ranks import new_group

CPU = torch.device("cpu")
TCP = {"STAGEWIRE_LINK": "tcp"}


# ---- The limits ----


def null_group(directory):
    sys.path.append(str(directory))
    import null_backend

    dist.Backend.register_backend(
        "null",
        lambda _store, rank, size, _timeout: null_backend.create(rank, size),
        devices=["cpu"],
    )
    return new_group("null")


def plain_copy(device, size, other_device):
    """One copy each way, made by the leading rank alone."""
    if not _bench.leads():
        return _bench.Contender("copy", lambda _: None, lambda tensor: tensor, delivers=False)
    there = _bench.bytes_on(other_device, size)()
    return _bench.Contender("copy", there.copy_, lambda tensor: tensor.copy_(there))


# ---- What the ranks run ----


def echoes(contenders, sizes, turns, device, copy_to=None):
    results = []
    for size in sizes:
        limit = [plain_copy(device, size, copy_to)] if copy_to and size >= LARGEST_IN_BURSTS else []
        results += _bench.measure_sizes(contenders + limit, [size], turns, device)
    return results


def burst_seconds(group, slots, delivers, count):
    """The leading rank posts a burst of receives and says so; the other fills them."""
    peer, messages, ready = _bench.partner(), slots.zero_().unbind(), torch.zeros(1)
    dist.barrier()
    start = time.perf_counter()
    for burst in range(count):
        if _bench.leads():
            works = [dist.irecv(message, peer, group) for message in messages]
            dist.send(ready, peer, group)
        else:
            dist.recv(ready, peer, group)
            slots.fill_(1 + burst % 255)
            works = [dist.isend(message, peer, group) for message in messages]
        for work in works:
            work.wait()
    seconds = time.perf_counter() - start
    dist.barrier()
    if delivers and not slots.eq(1 + (count - 1) % 255).all():
        raise RuntimeError("a burst delivered wrong data")
    return seconds


def bursts(groups, size, turns):
    slots = torch.empty(BURST, size, dtype=torch.uint8)

    def turn_of(name):
        seconds_for = partial(burst_seconds, groups[name], slots, name != "null")
        count = _bench.count_per_turn(seconds_for)
        return lambda: seconds_for(count) / (count * BURST)

    samples = _bench.take_turns({name: turn_of(name) for name in groups}, turns).items()
    return {"bytes": size, "backends": {name: _bench.timing(times) for name, times in samples}}


def paths_used(group):
    """What Stagewire says it did, which shows whether a setting took effect."""
    return list(_groups.find(group).backend.bytes_received(_bench.partner()))


def everything(device, groups, sizes, turns):
    named = {name: _bench.direct(name, group) for name, group in groups.items()}
    named["gloo"] = _bench.gloo_on(device, groups["gloo"], sizes)
    if "null" in named:
        named["null"] = dataclasses.replace(named["null"], delivers=False)
    small = [size for size in sizes if size <= LARGEST_IN_BURSTS and device == CPU]
    ours = groups["stagewire"]
    return {
        "echoes": echoes(list(named.values()), sizes, turns, device, copy_to=device),
        "bursts": [bursts(groups, size, turns) for size in small],
        "values": _bench.measure_values(ours, named["gloo"], groups["gloo"], turns, device),
        "paths": paths_used(ours),
    }


def on_cpu(sizes, turns, null_directory):
    groups = {name: new_group(name) for name in ("stagewire", "gloo")}
    if null_directory:
        groups["null"] = null_group(null_directory)
    return everything(CPU, groups, sizes, turns)


def on_one_card(sizes, turns):
    device = torch_ranks.share_one_card()
    groups = {name: new_group(name) for name in ("stagewire", "gloo", *torch_ranks.nccls())}
    return everything(device, groups, sizes, turns)


def on_two_cards(sizes, turns):
    device = torch_ranks.own_card()
    groups = {name: new_group(name) for name in ("stagewire", *torch_ranks.nccls())}
    contenders = [_bench.direct(name, group) for name, group in groups.items()]
    return {
        "echoes": echoes(contenders, sizes, turns, device, torch.device("cuda", _bench.partner())),
        "paths": paths_used(groups["stagewire"]),
    }


def values_between_hosts(sizes, turns):
    os.environ.update(TCP)
    device = torch_ranks.share_one_card()
    ours = new_group("stagewire")
    contenders = [dataclasses.replace(_bench.shape_free(ours), name="stagewire")]
    contenders += [_bench.direct(name, new_group(name)) for name in torch_ranks.nccls()]
    return {"echoes": echoes(contenders, sizes, turns, device), "paths": paths_used(ours)}


def beside(other, settings, choose_device, sizes, turns):
    os.environ.update(settings)
    device = choose_device() if choose_device else CPU
    groups = {name: new_group(name) for name in ("stagewire", other)}
    contenders = [_bench.direct(name, group) for name, group in groups.items()]
    return {
        "echoes": echoes(contenders, sizes, turns, device),
        "paths": paths_used(groups["stagewire"]),
    }


# ---- The suites ----


def measure(options):
    null_directory = None if options.no_peers else builds.null_backend(options.directory / "null")
    return torch_ranks.run(2, on_cpu, options.sizes, options.turns, null_directory)


def measure_beside(other, settings, choose_device, options):
    return torch_ranks.run(2, beside, other, settings, choose_device, options.sizes, options.turns)


def measure_ring(options):
    return measure_beside("gloo", {"STAGEWIRE_SINGLE_COPY": "0"}, None, options)


def measure_tcp(options):
    return measure_beside("gloo", TCP, None, options)


def measure_gpu(options):
    return torch_ranks.run(2, on_one_card, options.sizes, options.turns)


def has_two_cards():
    return torch.cuda.device_count() > 1


def measure_gpu_pair(options):
    """Over NVLink, where the first two GPUs have it."""
    if not has_two_cards():
        raise CommandError("it needs two GPUs")
    return torch_ranks.run(2, on_two_cards, options.sizes, options.turns)


def measure_gpu_values(options):
    return torch_ranks.run(2, values_between_hosts, options.sizes, options.turns)


def measure_gpu_hosts(options):
    return measure_beside("nccl", TCP, torch_ranks.share_one_card, options)


def measure_gpu_lanes(options):
    settings = TCP | {"STAGEWIRE_NCCL": "1"}
    return measure_beside("nccl", settings, torch_ranks.share_one_card, options)


def nccl_can_share_a_card():
    return torch.cuda.is_available() and torch.cuda.nccl.version() >= (2, 30)


def measure_gpu_shared(options):
    """NCCL's other way to run on one card."""
    if not nccl_can_share_a_card():
        raise CommandError("this NCCL has no mode for ranks that share a card")
    settings = {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    return measure_beside("nccl", settings, torch_ranks.first_card, options)
