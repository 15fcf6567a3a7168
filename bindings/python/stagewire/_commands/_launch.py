"""Starts the ranks of the demo and the benchmark on this host."""

import contextlib
import logging
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from stagewire import _shim
from stagewire._errors import CommandError
from stagewire._names import NAME


def choose_device(asked: str | None) -> str:
    if asked == "cuda" and not torch.cuda.is_available():
        raise CommandError("--device cuda: PyTorch finds no GPU")
    return asked or ("cuda" if torch.cuda.is_available() else "cpu")


def rank_device(kind: str) -> torch.device:
    """Ranks take the GPUs in turn, and share them if there are too few."""
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def run_rank(
    rank: int, size: int, backend: str, store_path: str, job: Callable[..., None], *arguments: Any
) -> None:
    # All the ranks are on this host, so none needs to listen on a network.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        store=dist.FileStore(store_path, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(minutes=5),
    )
    job(*arguments)
    dist.destroy_process_group()


def run_ranks(size: int, backend: str, job: Callable[..., None], *arguments: Any) -> None:
    """Call `job(*arguments)` in each of `size` processes, inside a process group."""
    if NAME in backend:
        _shim.build()
    # After a failure it logs a line for each rank that it ends, which would bury the cause.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    # The ranks are forked from one process that has done the slow imports.
    multiprocessing.set_forkserver_preload([job.__module__])
    with tempfile.TemporaryDirectory(prefix="stagewire-") as directory:
        ranks: Any = torch.multiprocessing.start_processes(
            run_rank,
            (size, backend, os.path.join(directory, "store"), job, *arguments),
            nprocs=size,
            join=False,
            start_method="forkserver",
        )
        try:
            while not ranks.join():
                pass
        except torch.multiprocessing.ProcessRaisedException as error:
            cause = str(error).strip().splitlines()[-1]
            raise CommandError(f"rank {error.error_index} failed: {cause}") from None
        except torch.multiprocessing.ProcessExitedException as error:
            raise CommandError(str(error)) from None
        finally:
            for process in ranks.processes:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
