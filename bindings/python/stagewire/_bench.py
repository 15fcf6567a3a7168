"""`stagewire bench`: echo ping-pong through dist.send and dist.recv, beside the other backends."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from stagewire import _launch, _register

SECONDS_PER_TURN = 0.05
PATTERN_LENGTH = 65_521  # a prime, so that a piece that lands in the wrong place shows


@dataclass(frozen=True)
class Contender:
    name: str
    send: Callable[[Tensor], object]
    receive: Callable[[Tensor], object]


def run(sizes: list[int], turns: int, device: str | None, as_json: bool) -> None:
    device = _launch.choose_device(device)
    _launch.run_ranks(2, _register.NAME, measure_all, sizes, turns, device, as_json)


def direct(name: str, group: Any) -> Contender:
    peer = 1 - dist.get_rank()
    return Contender(
        name,
        lambda tensor: dist.send(tensor, peer, group),
        lambda tensor: dist.recv(tensor, peer, group),
    )


def through_pinned_memory(contender: Contender, capacity: int) -> Contender:
    """Gloo cannot send CUDA tensors, so this does what its users do."""
    pinned = torch.empty(capacity, dtype=torch.uint8, pin_memory=True)

    def receive(tensor: Tensor) -> None:
        contender.receive(pinned[: len(tensor)])
        tensor.copy_(pinned[: len(tensor)])

    return Contender(
        contender.name, lambda tensor: contender.send(pinned[: len(tensor)].copy_(tensor)), receive
    )


def make_contenders(device: torch.device, largest: int) -> list[Contender]:
    ours, gloo = direct(_register.NAME, None), direct("gloo", dist.new_group(backend="gloo"))
    if device.type == "cpu":
        return [ours, gloo]
    contenders = [ours, through_pinned_memory(gloo, largest)]
    if torch.cuda.device_count() > 1 and dist.is_nccl_available():
        contenders.append(direct("nccl", dist.new_group(backend="nccl")))
    return contenders


class Echo:
    """Each message leaves from memory that was just written, as a stage's output does."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.device = device
        self.buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(2)]
        self.generator = torch.Generator().manual_seed(size)

    def settle(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def one_way_seconds(self, contender: Contender, trips: int) -> float:
        first, second = self.buffers
        noise = torch.randint(
            1, 256, (PATTERN_LENGTH,), dtype=torch.uint8, generator=self.generator
        )
        expected = noise.to(self.device).repeat(len(first) // PATTERN_LENGTH + 1)[: len(first)]
        first.copy_(expected)
        second.zero_()
        send, receive = contender.send, contender.receive
        self.settle()
        dist.barrier()
        start = time.perf_counter()
        if dist.get_rank() == 0:
            for _ in range(trips):
                send(first)
                receive(second)
                first, second = second, first
        else:
            for _ in range(trips):
                receive(second)
                send(second)
        seconds = (self.settle() - start) / (2 * trips)
        dist.barrier()
        if not (torch.equal(first, expected) and torch.equal(second, expected)):
            raise RuntimeError(f"{contender.name} delivered wrong data at {len(first)} bytes")
        return seconds

    def trips_per_turn(self, contender: Contender) -> int:
        self.one_way_seconds(contender, 1)  # connects, and touches the pages
        trips = torch.tensor(SECONDS_PER_TURN / (2 * self.one_way_seconds(contender, 2)))
        dist.broadcast(trips, 0)
        return max(2, int(trips))


def measure(size: int, turns: int, contenders: list[Contender], device: torch.device) -> Any:
    echo = Echo(size, device)
    trips = [echo.trips_per_turn(contender) for contender in contenders]
    samples: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for _ in range(turns):
        for contender, count in zip(contenders, trips, strict=True):
            samples[contender.name].append(echo.one_way_seconds(contender, count))
    return {
        "bytes": size,
        "backends": {
            name: {
                "latency_us": statistics.median(times) * 1e6,
                "fastest_us": min(times) * 1e6,
                "slowest_us": max(times) * 1e6,
                "gigabytes_per_second": size / statistics.median(times) / 1e9,
            }
            for name, times in samples.items()
        },
    }


def measure_all(sizes: list[int], turns: int, device_kind: str, as_json: bool) -> None:
    device = _launch.rank_device(device_kind)
    contenders = make_contenders(device, max(sizes))
    progress = tqdm(sizes, unit="size", leave=False, disable=True if dist.get_rank() else None)
    report = {
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "turns": turns,
        "results": [measure(size, turns, contenders, device) for size in progress],
    }
    if dist.get_rank() == 0:
        print(json.dumps(report, indent=2) if as_json else format_table(report), flush=True)


def format_size(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def format_table(report: Any) -> str:
    ours, *others = names = list(report["results"][0]["backends"])
    header = ["size", *(f"{name} {unit}" for name in names for unit in ("us", "GB/s"))]
    rows = [header + [f"vs {name}" for name in others]]
    for result in report["results"]:
        figures = result["backends"]
        row = [format_size(result["bytes"])]
        for name in names:
            row += [f"{figures[name][key]:.2f}" for key in ("latency_us", "gigabytes_per_second")]
        ratios = (figures[name]["latency_us"] / figures[ours]["latency_us"] for name in others)
        rows.append(row + [f"{ratio:.1f}x" for ratio in ratios])
    title = (
        f"One-way time, median of {report['turns']} turns, data checked "
        f"({report['device']}, torch {report['torch']})"
    )
    return "\n".join([title, *("".join(f"{cell:>15}" for cell in row) for row in rows)])
