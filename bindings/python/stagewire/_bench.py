"""`stagewire bench`: echo ping-pong through dist.send and dist.recv, beside the other backends."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from stagewire import _launch, _register, _values

SECONDS_PER_TURN = 0.05
VALUE_TENSOR_SIZE = 4096
PATTERN_LENGTH = 65_521  # a prime, so that a piece that lands in the wrong place shows


Payload = Tensor | dict[str, Tensor]


@dataclass(frozen=True)
class Contender:
    name: str
    send: Callable[[Any], object]
    receive: Callable[[Any], Any]  # is offered a buffer, and returns what it received


def run(sizes: list[int], turns: int, device: str | None, as_json: bool) -> None:
    device = _launch.choose_device(device)
    _launch.run_ranks(2, _register.NAME, measure_all, sizes, turns, device, as_json)


# ---- The contenders ----


def direct(name: str, group: Any) -> Contender:
    peer = 1 - dist.get_rank()

    def receive(tensor: Tensor) -> Tensor:
        dist.recv(tensor, peer, group)
        return tensor

    return Contender(name, lambda tensor: dist.send(tensor, peer, group), receive)


def through_pinned_memory(contender: Contender, capacity: int) -> Contender:
    """Gloo cannot send CUDA tensors, so this does what its users do."""
    pinned = torch.empty(capacity, dtype=torch.uint8, pin_memory=True)
    return Contender(
        contender.name,
        lambda tensor: contender.send(pinned[: len(tensor)].copy_(tensor)),
        lambda tensor: tensor.copy_(contender.receive(pinned[: len(tensor)])),
    )


def shape_free() -> Contender:
    peer = 1 - dist.get_rank()
    return Contender(
        "stagewire.send", lambda value: _values.send(value, peer), lambda _: _values.recv(peer)
    )


def with_object_metadata(gloo: Contender, group: Any, device: torch.device) -> Contender:
    """How frameworks send a dict of tensors today: its shapes as an object, then each tensor."""
    peer = 1 - dist.get_rank()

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


def tensors_in(payload: Payload) -> list[Tensor]:
    return list(payload.values()) if isinstance(payload, dict) else [payload]


class Echo:
    """Each message leaves from memory that was just written, as a stage's output does."""

    def __init__(self, make_payload: Callable[[], Payload], device: torch.device) -> None:
        self.device = device
        self.buffers = make_payload(), make_payload()
        self.generator = torch.Generator().manual_seed(0)

    def settle(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def fresh_pattern(self, size: int) -> Tensor:
        noise = torch.randint(
            1, 256, (PATTERN_LENGTH,), dtype=torch.uint8, generator=self.generator
        )
        return noise.to(self.device).repeat(size // PATTERN_LENGTH + 1)[:size]

    def one_way_seconds(self, contender: Contender, trips: int) -> float:
        first, second = self.buffers
        expected = [self.fresh_pattern(len(tensor)) for tensor in tensors_in(first)]
        for source, target, pattern in zip(
            tensors_in(first), tensors_in(second), expected, strict=True
        ):
            source.copy_(pattern)
            target.zero_()
        send, receive = contender.send, contender.receive
        self.settle()
        dist.barrier()
        start = time.perf_counter()
        if dist.get_rank() == 0:
            for _ in range(trips):
                send(first)
                first, second = receive(second), first
        else:
            for _ in range(trips):
                second = receive(second)
                send(second)
        seconds = (self.settle() - start) / (2 * trips)
        dist.barrier()
        if not all(map(torch.equal, tensors_in(first) + tensors_in(second), expected * 2)):
            raise RuntimeError(f"{contender.name} delivered wrong data")
        return seconds

    def trips_per_turn(self, contender: Contender) -> int:
        self.one_way_seconds(contender, 1)  # connects, and touches the pages
        trips = torch.tensor(SECONDS_PER_TURN / (2 * self.one_way_seconds(contender, 2)))
        dist.broadcast(trips, 0)
        return max(2, int(trips))

    def measure(self, contenders: list[Contender], turns: int) -> dict[str, Any]:
        trips = [self.trips_per_turn(contender) for contender in contenders]
        samples: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        for _ in range(turns):
            for contender, count in zip(contenders, trips, strict=True):
                samples[contender.name].append(self.one_way_seconds(contender, count))
        size = sum(map(len, tensors_in(self.buffers[0])))
        figures = {
            name: {
                "latency_us": statistics.median(times) * 1e6,
                "fastest_us": min(times) * 1e6,
                "slowest_us": max(times) * 1e6,
                "gigabytes_per_second": size / statistics.median(times) / 1e9,
            }
            for name, times in samples.items()
        }
        return {"bytes": size, "backends": figures}


def measure_all(sizes: list[int], turns: int, device_kind: str, as_json: bool) -> None:
    device = _launch.rank_device(device_kind)
    gloo_group = dist.new_group(backend="gloo")
    gloo = direct("gloo", gloo_group)
    if device.type == "cuda":
        gloo = through_pinned_memory(gloo, max(*sizes, VALUE_TENSOR_SIZE))
    backends = [direct(_register.NAME, None), gloo]
    if device.type == "cuda" and torch.cuda.device_count() > 1 and dist.is_nccl_available():
        backends.append(direct("nccl", dist.new_group(backend="nccl")))

    def tensor(size: int = VALUE_TENSOR_SIZE) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    progress = tqdm(sizes, unit="size", leave=False, disable=True if dist.get_rank() else None)
    report = {
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "turns": turns,
        "results": [
            Echo(partial(tensor, size), device).measure(backends, turns) for size in progress
        ],
        "values": {
            "a 4 KiB tensor": Echo(tensor, device).measure(
                [shape_free(), direct("dist.send", None)], turns
            ),
            "a dict of three": Echo(lambda: {key: tensor() for key in "abc"}, device).measure(
                [shape_free(), with_object_metadata(gloo, gloo_group, device)], turns
            ),
        },
    }
    if dist.get_rank() == 0:
        print(json.dumps(report, indent=2) if as_json else format_report(report), flush=True)


# ---- Printing ----


def format_size(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def format_sizes(results: Any) -> list[str]:
    ours, *others = names = list(results[0]["backends"])
    header = ["size", *(f"{name} {unit}" for name in names for unit in ("us", "GB/s"))]
    rows = [header + [f"vs {name}" for name in others]]
    for result in results:
        figures = result["backends"]
        row = [format_size(result["bytes"])]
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
