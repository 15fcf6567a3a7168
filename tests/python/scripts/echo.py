"""Two ranks echo 8 bytes until they have sent as many messages as the argument says."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("stagewire")
rank, tensor = dist.get_rank(), torch.zeros(2)
for message in range(int(sys.argv[1])):
    (dist.send if message % 2 == rank else dist.recv)(tensor, 1 - rank)
dist.destroy_process_group()
