"""Ends while another thread is inside Stagewire, in the way that the argument names."""

import contextlib
import sys
import threading
import time

import stagewire
import torch
import torch.distributed as dist


def for_ever(call):
    while True:
        with contextlib.suppress(Exception):
            call()


dist.init_process_group("stagewire", store=dist.HashStore(), rank=0, world_size=1)
queue = stagewire.WaitQueue()
for call in {
    "threads": [
        lambda: queue.wait_any(0.05),
        lambda: stagewire.recv(0, tag=1),
        lambda: stagewire.recv(0, tag=2, timeout=0),
        lambda: dist.recv(torch.ones(1), tag=3),
        dist.barrier,
    ],
    "callback": [],
}[sys.argv[1]]:
    threading.Thread(target=for_ever, args=[call], daemon=True).start()
if sys.argv[1] == "callback":
    dist.irecv(torch.ones(1)).get_future().then(lambda _: for_ever(lambda: time.sleep(0.001)))
    dist.group.WORLD.send([torch.ones(1)], 0, 0).wait()
time.sleep(0.2)
