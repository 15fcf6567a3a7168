"""Runs the checks of this machine's GPUs, each in processes of its own, since some must die."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist

from stagewire._commands import _gpu_checks as checks
from stagewire._commands import _launch
from stagewire._names import NAME

LIMIT = 30  # seconds, for one trial
AS_TWO_HOSTS = {"STAGEWIRE_LINK": "tcp", "STAGEWIRE_SOCKET_IFNAME": "lo"}
ON_NCCL = AS_TWO_HOSTS | {"STAGEWIRE_NCCL": "1", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
EIGHT_QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}
KILLED = -signal.SIGKILL


@dataclass(frozen=True)
class Trial:
    title: str
    check: Callable[[], str]
    settings: dict[str, str] = field(default_factory=dict)
    exit_codes: tuple[int, int] = (0, 0)
    remark: str = ""  # shown if the check ends rank 1, which then returns none


_FATAL = (KILLED, os.EX_SOFTWARE), "the receiver ended, with nothing read"
TRIALS = [
    Trial("Late tensor, one host", checks.delayed_producer),
    Trial("Late tensor, host memory", checks.delayed_producer, {"STAGEWIRE_CUDA_IPC": "0"}),
    Trial("Late tensor, TCP", checks.delayed_producer, AS_TWO_HOSTS | {"STAGEWIRE_NCCL": "0"}),
    Trial("Late tensor, NCCL", checks.delayed_producer, ON_NCCL),
    Trial("Late tensor, to itself", checks.send_to_self),
    Trial("CUDA graph, one host", checks.graph_replay),
    Trial("CUDA graph, NCCL", checks.graph_replay, ON_NCCL),
    Trial("Captured batch, 8 queues", checks.captured_batch, ON_NCCL | EIGHT_QUEUES),
    Trial("Captured batch, 1 queue", checks.captured_batch, ON_NCCL | ONE_QUEUE),
    Trial("Captured all-reduce, 8 queues", checks.captured_all_reduce, EIGHT_QUEUES),
    Trial("Captured all-reduce, 1 queue", checks.captured_all_reduce, ONE_QUEUE),
    Trial("Tensor from a dead rank", checks.message_outlives_sender, {}, (KILLED, 0)),
    Trial("Death after wait()", checks.death_after_wait, {}, *_FATAL),
    Trial("Death after wait(), NCCL", checks.death_after_wait, ON_NCCL, *_FATAL),
    Trial("Copies beside compute", checks.overlap),
    Trial("One hardware queue", checks.overlap, ONE_QUEUE),
    Trial("Calls that wait for the GPU", checks.waiting_calls),
]


def _check(trial: Trial, folder: Path) -> None:
    _launch.rank_device("cuda")
    remark = trial.check()
    if dist.get_rank() == 1:
        (folder / "remark").write_text(remark)


def _run_rank(rank: int, trial: Trial, folder: Path) -> None:
    with (folder / "log").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    # NCCL refuses two ranks on one GPU of one host, and would not use the network on one host.
    os.environ.update({"STAGEWIRE_LINK": "auto", **trial.settings}, NCCL_HOSTID=f"doctor-{rank}")
    _launch.run_rank(rank, 2, NAME, str(folder / "store"), _check, trial, folder)


def attempt(trial: Trial) -> tuple[bool, str]:
    """Whether it passed, and its remark or what went wrong."""
    multiprocessing.set_forkserver_preload([__name__])
    context, deadline = multiprocessing.get_context("forkserver"), time.monotonic() + LIMIT
    with tempfile.TemporaryDirectory(prefix="stagewire-") as directory:
        folder = Path(directory)
        (folder / "remark").write_text(trial.remark)
        (folder / "log").touch()
        ranks = [context.Process(target=_run_rank, args=(rank, trial, folder)) for rank in (0, 1)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(max(deadline - time.monotonic(), 0))
            codes = tuple(process.exitcode for process in ranks)
        finally:
            for process in filter(lambda each: each.is_alive(), ranks):
                process.kill()
                process.join()
        if codes == trial.exit_codes:
            return True, (folder / "remark").read_text()
        outcome = f"no end after {LIMIT} s" if None in codes else f"exit codes {codes}"
        lines = (folder / "log").read_text(errors="replace").splitlines()
        causes = [line for line in lines if not line.startswith((" ", "Traceback", "Process "))]
        return False, "\n    ".join([outcome, *causes[:6]])


def examine() -> bool:
    """Prints each result as it comes."""
    has_nccl = dist.is_nccl_available()
    trials = [each for each in TRIALS if has_nccl or each.settings.get("STAGEWIRE_NCCL") != "1"]
    width, passed = max(len(trial.title) for trial in trials), 0
    print()
    for trial in trials:
        worked, remark = attempt(trial)
        passed += worked
        print(f"{trial.title:<{width}}  {'ok' if worked else 'FAILED':<6}  {remark}", flush=True)
    print(f"\n{passed} of {len(trials)} checks of this machine's GPUs passed.", flush=True)
    return passed == len(trials)
