"""A ring of ranks under torchrun, in which rank 1 is killed during the first attempt."""

import os
import signal

import torch
import torch.distributed as dist

dist.init_process_group("stagewire")
rank, size = dist.get_rank(), dist.get_world_size()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
token = torch.zeros(1)
for step in range(10):
    if (attempt, rank, step) == (0, 1, 5):
        os.kill(os.getpid(), signal.SIGKILL)
    if rank > 0:
        dist.recv(token, rank - 1)
    dist.send(token + 1, (rank + 1) % size)
    if rank == 0:
        dist.recv(token, size - 1)
if rank == 0:
    print(f"attempt {attempt} counted to {token.item():.0f}")
dist.destroy_process_group()
