"""Builds the NCCL backend that runs a group's CUDA collectives. The shim calls this."""

import contextlib
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d

# torch's type stubs lack parts of these classes.
_c10d: Any = _distributed_c10d
_environment_lock = threading.Lock()


@contextlib.contextmanager
def _without_torchs_error_handling() -> Iterator[None]:
    """The shim watches NCCL in PyTorch's place, which only the environment can tell PyTorch.

    Under torchrun's setting, PyTorch aborts NCCL after an error, which lets streams run on with
    garbage. And its dump ends the ranks that could go on. Its constructor reads both variables.
    """
    handling, dump = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_DUMP_ON_TIMEOUT"
    with _environment_lock:
        before = {name: os.environ[name] for name in (handling, dump) if name in os.environ}
        os.environ.update({handling: "0", dump: before.get(dump, "0")})
        try:
            yield
        finally:
            for name in {handling, dump} - before.keys():
                del os.environ[name]
            os.environ.update(before)


def gpu_identity(device: int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def make_nccl(
    store: dist.Store,
    rank: int,
    job_ranks: list[int],
    timeout: timedelta,
    group_id: int,
    gpu: torch.device,
) -> Any:
    """Return a backend that the caller has yet to connect, or None if this torch has no NCCL."""
    if not dist.is_nccl_available():
        return None
    backend = _c10d.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = timeout
    options.global_ranks_in_group = job_ranks
    options.group_name = f"stagewire-{group_id:x}"
    # A constructor that connects would wait for the other ranks with the environment changed.
    if connects := hasattr(options, "lazy_init"):
        options.lazy_init = True
    # Given no GPU, torch's newer backend guesses one from the rank. The older takes the tensor's.
    device = {"device_id": gpu} if backend is getattr(_c10d, "ProcessGroupNCCL2", None) else {}
    with _without_torchs_error_handling():
        nccl = backend(store, rank, len(job_ranks), options, **device)
    if connects:
        nccl.options.lazy_init = False  # or it would ignore the caller's request to connect
    return nccl
