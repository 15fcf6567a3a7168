"""Forks whenever a thread is being started. Needs slow_thread_start.c preloaded."""

import ctypes
import os
import threading
import time

import torch
import torch.distributed as dist

process = ctypes.CDLL(None)
starting = ctypes.c_int.in_dll(process, "threads_starting")
dist.init_process_group("stagewire", store=dist.HashStore(), rank=0, world_size=1)
world = dist.group.WORLD

# Each callback blocks, so the next needs a new thread.
release, entered = threading.Event(), []
futures = [
    world.recv([torch.ones(1)], 0, 0)
    .get_future()
    .then(lambda _: entered.append(0) or release.wait())
    for _ in range(8)
]
ctypes.c_int.in_dll(process, "slow_thread_start").value = 1
for _ in futures:
    world.send([torch.ones(1)], 0, 0).wait()

forks = caught = 0
deadline = time.monotonic() + 60
while len(entered) < len(futures):
    assert time.monotonic() < deadline
    time.sleep(0.001)
    if starting.value:
        if (child := os.fork()) == 0:
            os._exit(starting.value)
        forks += 1
        caught += os.waitpid(child, 0)[1] != 0
release.set()
torch.futures.wait_all(futures)
dist.destroy_process_group()
print(forks, caught)
