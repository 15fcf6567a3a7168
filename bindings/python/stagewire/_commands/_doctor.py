"""`stagewire doctor`: the ranks' versions, and a checked transfer between each pair of neighbours.

Findings reach rank 0 through the store, so that a broken path does not hide its own diagnosis.
"""

import contextlib
import json
import multiprocessing
import os
import platform
import socket
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stagewire import _groups, _register
from stagewire._commands import _gpu_checks, _gpu_doctor, _launch
from stagewire._commands._words import ranks_text
from stagewire._errors import BuildError, CommandError
from stagewire._names import NAME

JOIN_TIMEOUT = timedelta(minutes=3)  # another host may be compiling the shim
REPLY_TIMEOUT = timedelta(minutes=1)  # longer than it takes to notice a vanished host
SIZES = 8, 4 << 20  # bytes: in one frame, and in many
NONE = "none"


class Check(NamedTuple):
    """What `rank` received from `peer`."""

    rank: int
    peer: int
    device: str
    path: str
    error: str


# ---- One rank's part ----


def describe_setup() -> dict[str, str]:
    has_nccl = dist.is_nccl_available()
    return {
        "Host": socket.gethostname(),
        "Stagewire": version("stagewire"),
        "torch": torch.__version__,
        "Python": platform.python_version(),
        "CUDA": torch.version.cuda or NONE,
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else NONE,
        "Kernel": platform.release(),
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else NONE,
    }


def pattern(sender: int, size: int) -> torch.Tensor:
    return torch.arange(size // 8, dtype=torch.int64) * 0x9E3779B1 + sender


def swap(peer: int, device: str) -> str:
    """Return what went wrong, if anything. Wrong data does not raise, since the peer goes on."""
    error = ""
    for size in SIZES:
        values = pattern(dist.get_rank(), size).to(device)
        sent, received = torch.full_like(values, -2), torch.full_like(values, -1)
        if device == "cuda":  # delay the copy, so that a send that does not wait sends -2
            _gpu_checks.keep_busy(0.02)
        sent.copy_(values)
        # As a batch, since the first transfer on an NCCL lane blocks until the other end posts.
        batch = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
        for work in dist.batch_isend_irecv(batch):
            work.wait(REPLY_TIMEOUT)
        if not torch.equal(received.cpu(), pattern(peer, size)):
            error = f"{size} bytes from rank {peer} arrived with the wrong contents"
        if device == "cuda":  # wait for the choice of path, so that the next size takes it
            _gpu_checks.settled_path(peer)
    return error


def error_text(error: Exception) -> str:
    return str(error).strip().removeprefix("stagewire: ")


def check_path(peer: int, device: str) -> Check:
    try:
        error = swap(peer, device)
    except RuntimeError as failure:
        error = error_text(failure)
    path = "unknown"
    with contextlib.suppress(RuntimeError):  # the group has failed
        path = _groups.find(None).backend.describe_path(peer, device == "cuda")
    return Check(dist.get_rank(), peer, device, path, error)


def check_neighbours(store: dist.Store) -> Iterator[Check]:
    rank, size = dist.get_rank(), dist.get_world_size()
    ring = [(first, (first + 1) % size) for first in range(size if size > 2 else size - 1)]
    # Even pairs first, so that all are done in a few rounds and not one after another.
    for pair in ring[::2] + ring[1::2]:
        if rank in pair:
            peer = sum(pair) - rank
            yield check_path(peer, "cpu")
            setups = fetch(store, "setup", pair) if torch.cuda.is_available() else {}
            if sum(setup["GPU"] != NONE for setup in setups.values()) == 2:
                yield check_path(peer, "cuda")


# ---- Gathering ----


def fetch(store: dist.Store, what: str, ranks: Iterable[int], rounds: int = 1) -> dict[int, Any]:
    """Leaves out the ranks that have not answered after `rounds` times REPLY_TIMEOUT."""
    deadline = time.monotonic() + rounds * REPLY_TIMEOUT.total_seconds()
    found = {}
    for rank in ranks:
        key = f"{what}/{rank}"
        while not (present := store.check([key])) and time.monotonic() < deadline:
            time.sleep(0.02)
        if present:
            found[rank] = json.loads(store.get(key))
    return found


def examine() -> bool:
    """Every rank of the world calls this, and learns whether all is well. Rank 0 prints why."""
    rank = dist.get_rank()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"doctor-{attempt}", dist.distributed_c10d._get_default_store())
    store.set(f"setup/{rank}", json.dumps(describe_setup()))
    store.set(f"checks/{rank}", json.dumps(list(check_neighbours(store))))
    if rank == 0:
        ranks = range(dist.get_world_size())
        answers = fetch(store, "checks", ranks, rounds=2)  # each has two neighbours to wait for
        checks = [Check(*fields) for answer in answers.values() for fields in answer]
        silent = set(ranks) - answers.keys()
        print(*report_setups(fetch(store, "setup", answers)), sep="\n", end="\n\n")
        print(*report_checks(checks, silent), sep="\n", flush=True)
        store.set("healthy/0", json.dumps(not silent and not any(each.error for each in checks)))
    # Nobody leaves before this: torchrun ends all its ranks when one fails.
    healthy = bool(fetch(store, "healthy", [0], rounds=4).get(0))
    store.set(f"done/{rank}", "true")
    if rank == 0:  # the store may end with this process
        fetch(store, "done", answers)
    return healthy


# ---- The report ----


def report_setups(setups: dict[int, dict[str, str]]) -> Iterator[str]:
    for subject in setups[0]:
        holders: dict[str, list[int]] = {}
        for rank, setup in setups.items():
            holders.setdefault(setup.get(subject, "unknown"), []).append(rank)
        text = "; ".join(f"{value} on {ranks_text(ranks)}" for value, ranks in holders.items())
        if len(holders) == 1:
            text = setups[0][subject]
        elif subject != "Host":
            text = f"DIFFERS: {text}"
        yield f"{subject:<10} {text}"


def report_checks(checks: list[Check], silent: set[int]) -> Iterator[str]:
    last = dist.get_world_size() - 1
    if last == 0:
        yield "The job has one rank, so there is no path to check."
        return
    width = len(f"rank {last} with {last}")
    for check in sorted(checks, key=lambda check: sorted((check.rank, check.peer))):
        ends = f"rank {check.rank} with {check.peer}"
        verdict = "FAILED" if check.error else "ok"
        yield f"{ends:<{width}}  {check.device.upper():<4}  {verdict:<6}  {check.path}"
        yield from (f"    {line}" for line in check.error.splitlines())
    yield ""
    if silent:
        yield f"No findings came from {ranks_text(silent)}."
    passed = sum(not check.error for check in checks)
    yield (
        f"{passed} of {len(checks)} checks passed. "
        f"Each sent and received {SIZES[0]} B and {SIZES[1] >> 20} MiB."
    )


# ---- The command ----


def examine_into(healthy: Any) -> None:
    healthy[dist.get_rank()] = examine()


def examine_two_local_ranks() -> bool:
    healthy = multiprocessing.RawArray("b", 2)
    _launch.run_ranks(len(healthy), NAME, examine_into, healthy)
    gpus_are_healthy = not torch.cuda.is_available() or _gpu_doctor.examine()
    return all(healthy) and gpus_are_healthy


def examine_this_job() -> bool:
    _register.register()  # torch's autoloading may be off
    try:
        dist.init_process_group(NAME, timeout=JOIN_TIMEOUT)
        healthy = examine()
        dist.destroy_process_group()
    except BuildError:
        raise
    except (RuntimeError, ValueError) as error:
        raise CommandError(error_text(error)) from None
    return healthy


def run() -> None:
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if not (examine_this_job() if launched else examine_two_local_ranks()):
        raise CommandError("a check failed; rank 0 prints the report")
