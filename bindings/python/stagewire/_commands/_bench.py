"""`stagewire bench`: echo ping-pong through dist.send and dist.recv, beside the other backends."""

import json
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from stagewire import _values
from stagewire._commands import _launch
from stagewire._commands._words import size_text
from stagewire._names import NAME

SECONDS_PER_TURN = 0.05
VALUE_TENSOR_SIZE = 4096
PATTERN_LENGTH = 65_521  # a prime, so that a piece that lands in the wrong place shows


Payload = Tensor | dict[str, Tensor]
Sample = TypeVar("Sample")


@dataclass(frozen=True)
class Contender:
    name: str
    send: Callable[[Any], object]
    receive: Callable[[Any], Any]  # is offered a buffer, and returns what it received
    delivers: bool = True  # False for a local copy that is timed as a lower bound


def run(sizes: list[int], turns: int, device: str | None, as_json: bool) -> None:
    device = _launch.choose_device(device)
    _launch.run_ranks(2, NAME, measure_all, sizes, turns, device, as_json)


# ---- The contenders ----


def partner() -> int:
    """Ranks work in pairs, which the even one leads."""
    return dist.get_rank() ^ 1


def leads() -> bool:
    return dist.get_rank() % 2 == 0


def direct(name: str, group: Any) -> Contender:
    peer = partner()

    def receive(tensor: Tensor) -> Tensor:
        dist.recv(tensor, peer, group)
        return tensor

    return Contender(name, lambda tensor: dist.send(tensor, peer, group), receive)


def gloo_on(device: torch.device, group: Any, sizes: list[int]) -> Contender:
    """Gloo cannot send CUDA tensors, so they go through pinned memory, as its users send them."""
    gloo = direct("gloo", group)
    if device.type == "cpu":
        return gloo
    pinned = torch.empty(max([*sizes, VALUE_TENSOR_SIZE]), dtype=torch.uint8, pin_memory=True)
    return Contender(
        gloo.name,
        lambda tensor: gloo.send(pinned[: len(tensor)].copy_(tensor)),
        lambda tensor: tensor.copy_(gloo.receive(pinned[: len(tensor)])),
    )


def shape_free(group: Any) -> Contender:
    peer = partner()
    return Contender(
        "stagewire.send",
        lambda value: _values.send(value, peer, group),
        lambda _: _values.recv(peer, group),
    )


def with_object_metadata(gloo: Contender, group: Any, device: torch.device) -> Contender:
    """How frameworks send a dict of tensors today: its shapes as an object, then each tensor."""
    peer = partner()

    def send(value: dict[str, Tensor]) -> None:
        dist.send_object_list([{key: (t.shape, t.dtype) for key, t in value.items()}], peer, group)
        for tensor in value.values():
            gloo.send(tensor)

    def receive(_: object) -> dict[str, Tensor]:
        metadata: list[Any] = [None]
        dist.recv_object_list(metadata, peer, group)
        return {
            key: gloo.receive(torch.empty(shape, dtype=dtype, device=device))
            for key, (shape, dtype) in metadata[0].items()
        }

    return Contender("gloo with metadata", send, receive)


# ---- Measuring ----


def take_turns(work: Mapping[str, Callable[[], Sample]], turns: int) -> dict[str, list[Sample]]:
    """The order changes from round to round, and is the same on every rank."""
    samples: dict[str, list[Sample]] = {name: [] for name in work}
    for turn in range(turns):
        for name in random.Random(turn).sample(list(work), len(work)):
            samples[name].append(work[name]())
    return samples


def count_per_turn(
    seconds_for: Callable[[int], float], seconds: float = SECONDS_PER_TURN, least: int = 2
) -> int:
    """How many repeats of some work fill a turn. Every rank calls this, and rank 0 decides."""
    seconds_for(1)  # connects, and touches the pages
    count = least
    for _ in range(2):  # the first estimate is mostly the ranks' waking up
        agreed = torch.tensor(count * seconds / seconds_for(count))
        dist.broadcast(agreed, 0)
        count = max(least, int(agreed))
        if count == least:
            break
    return count


def timing(seconds: Sequence[float]) -> dict[str, float]:
    return {
        "latency_us": statistics.median(seconds) * 1e6,
        "fastest_us": min(seconds) * 1e6,
        "slowest_us": max(seconds) * 1e6,
    }


def one_way_seconds(laps: Sequence[float], singly: bool = False) -> float:
    """`laps` are the times at which a turn of echoes began, and at which each round trip ended.

    Trips that can be timed `singly` give their median, so that a long tail flatters no ratio.
    """
    return float((np.median if singly else np.mean)(np.diff(laps))) / 2


def echo_figures(size: int, turns: Sequence[Sequence[float]], singly: bool) -> dict[str, float]:
    figures = timing([one_way_seconds(laps, singly) for laps in turns])
    figures["gigabytes_per_second"] = size / figures["latency_us"] / 1e3
    if singly:
        each_us = np.concatenate([np.diff(laps) for laps in turns]) / 2 * 1e6
        figures["p50_us"] = float(np.median(each_us))
        if len(each_us) >= 100:
            figures["p99_us"] = float(np.percentile(each_us, 99))
    return figures


def tensors_in(payload: Payload) -> list[Tensor]:
    return list(payload.values()) if isinstance(payload, dict) else [payload]


class Echo:
    """Each message leaves from memory that was just written, as a stage's output does."""

    def __init__(
        self, make_payload: Callable[[], Payload], device: torch.device, pair: Any = None
    ) -> None:
        self.device, self.pair = device, pair
        self.buffers = make_payload(), make_payload()
        self.generator = torch.Generator().manual_seed(0)

    def synchronised_time(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def fresh_pattern(self, size: int) -> Tensor:
        noise = torch.randint(
            1, 256, (PATTERN_LENGTH,), dtype=torch.uint8, generator=self.generator
        )
        return noise.to(self.device).repeat(size // PATTERN_LENGTH + 1)[:size]

    def laps(self, contender: Contender, trips: int) -> list[float]:
        first, second = self.buffers
        expected = [self.fresh_pattern(len(tensor)) for tensor in tensors_in(first)]
        for source, target, pattern in zip(
            tensors_in(first), tensors_in(second), expected, strict=True
        ):
            source.copy_(pattern)
            target.zero_()
        send, receive, clock = contender.send, contender.receive, time.perf_counter
        self.synchronised_time()
        dist.barrier(self.pair)
        laps = [clock()]
        if leads():
            for _ in range(trips):
                send(first)
                first, second = receive(second), first
                laps.append(clock())
        else:
            for _ in range(trips):
                second = receive(second)
                send(second)
                laps.append(clock())
        laps[-1] = self.synchronised_time()
        dist.barrier(self.pair)
        arrived = tensors_in(first) + tensors_in(second)
        if contender.delivers and not all(map(torch.equal, arrived, expected * 2)):
            raise RuntimeError(f"{contender.name} delivered wrong data")
        return laps

    def turn_of(self, contender: Contender) -> Callable[[], list[float]]:
        trips = count_per_turn(lambda count: float(np.ptp(self.laps(contender, count))))
        return partial(self.laps, contender, trips)

    def measure(self, contenders: list[Contender], turns: int) -> dict[str, Any]:
        work = {each.name: self.turn_of(each) for each in contenders}
        size = sum(map(len, tensors_in(self.buffers[0])))
        singly = self.device.type == "cpu"  # a GPU's trips end later than the calls that queue them
        samples = take_turns(work, turns).items()
        return {
            "bytes": size,
            "backends": {name: echo_figures(size, laps, singly) for name, laps in samples},
        }


def bytes_on(device: torch.device, size: int) -> Callable[[], Tensor]:
    return partial(torch.empty, size, dtype=torch.uint8, device=device)


def measure_sizes(
    contenders: list[Contender], sizes: list[int], turns: int, device: torch.device
) -> list[dict[str, Any]]:
    progress = tqdm(sizes, unit="size", leave=False, disable=True if dist.get_rank() else None)
    return [Echo(bytes_on(device, size), device).measure(contenders, turns) for size in progress]


def measure_values(
    group: Any, gloo: Contender, gloo_group: Any, turns: int, device: torch.device
) -> dict[str, Any]:
    tensor = bytes_on(device, VALUE_TENSOR_SIZE)
    return {
        "a 4 KiB tensor": Echo(tensor, device).measure(
            [shape_free(group), direct("dist.send", group)], turns
        ),
        "a dict of three": Echo(lambda: {key: tensor() for key in "abc"}, device).measure(
            [shape_free(group), with_object_metadata(gloo, gloo_group, device)], turns
        ),
    }


def measure_all(sizes: list[int], turns: int, device_kind: str, as_json: bool) -> None:
    device = _launch.rank_device(device_kind)
    gloo_group = dist.new_group(backend="gloo")
    gloo = gloo_on(device, gloo_group, sizes)
    backends = [direct(NAME, None), gloo]
    if device.type == "cuda" and torch.cuda.device_count() > 1 and dist.is_nccl_available():
        backends.append(direct("nccl", dist.new_group(backend="nccl")))
    report = {
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "turns": turns,
        "results": measure_sizes(backends, sizes, turns, device),
        "values": measure_values(None, gloo, gloo_group, turns, device),
    }
    if dist.get_rank() == 0:
        print(json.dumps(report, indent=2) if as_json else format_report(report), flush=True)


# ---- Printing ----


def format_sizes(results: Any) -> list[str]:
    ours, *others = names = list(results[0]["backends"])
    header = ["size", *(f"{name} {unit}" for name in names for unit in ("us", "GB/s"))]
    rows = [header + [f"vs {name}" for name in others]]
    for result in results:
        figures = result["backends"]
        row = [size_text(result["bytes"])]
        for name in names:
            row += [f"{figures[name][key]:.2f}" for key in ("latency_us", "gigabytes_per_second")]
        ratios = (figures[name]["latency_us"] / figures[ours]["latency_us"] for name in others)
        rows.append(row + [f"{ratio:.1f}x" for ratio in ratios])
    return ["".join(f"{cell:>15}" for cell in row) for row in rows]


def format_report(report: Any) -> str:
    lines = [
        f"One-way time, median of {report['turns']} turns, data checked "
        f"({report['device']}, torch {report['torch']})",
        *format_sizes(report["results"]),
        "Values whose shapes the receiver does not know",
    ]
    for label, result in report["values"].items():
        (ours, our_time), (other, its_time) = (
            (name, row["latency_us"]) for name, row in result["backends"].items()
        )
        lines.append(
            f"  {label}: {ours} {our_time:.2f} us, {other} {its_time:.2f} us, "
            f"{its_time / our_time:.1f}x as fast"
        )
    return "\n".join(lines)
