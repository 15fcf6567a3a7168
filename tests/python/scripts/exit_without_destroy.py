"""Ranks 0 and 2 reach the end of the script with work in flight."""

import atexit
import contextlib
import sys
import threading
import time

import torch
import torch.distributed as dist

atexit.register(lambda: dist.get_rank() == 0 and dist.send(torch.ones(1), 1, tag=3))
dist.init_process_group("stagewire")
device = sys.argv[1]
dist.all_reduce(torch.ones(1))


def wait_for_nothing():
    with contextlib.suppress(RuntimeError):
        dist.recv(torch.empty(1), 1, tag=9)


if dist.get_rank() == 0:
    for seed in range(3):
        dist.isend(torch.arange(seed, seed + 10**6, device=device), 1)
elif dist.get_rank() == 2:
    threading.Thread(target=wait_for_nothing, daemon=True).start()
    dist.irecv(torch.empty(1), 1).get_future().then(lambda _: None)
    time.sleep(0.1)
else:
    time.sleep(1.5)
    for seed in range(3):
        tensor = torch.empty(10**6, dtype=torch.int64, device=device)
        assert dist.recv(tensor) == 0
        assert torch.equal(tensor, torch.arange(seed, seed + 10**6, device=device))
    dist.recv(torch.ones(1), 0, tag=3)
    print("received everything")
