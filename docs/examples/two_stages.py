"""Run with: torchrun --nproc-per-node 2 two_stages.py"""

import torch
import torch.distributed as dist

dist.init_process_group("stagewire")

if dist.get_rank() == 0:
    dist.send(torch.ones(4), dst=1, tag=7)  # completes with no receive posted
    dist.send(torch.arange(4.0), dst=1)
else:
    tensor = torch.empty(4)
    dist.recv(tensor, src=0)
    print("rank 1 received", tensor.tolist())
    try:
        dist.recv(torch.empty(4, dtype=torch.float16), src=0, tag=7)
    except dist.DistBackendError as error:
        print(error)

dist.destroy_process_group()
