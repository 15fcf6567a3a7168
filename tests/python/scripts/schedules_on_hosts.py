"""schedules.py for two hosts of two ranks, with replicas on different hosts. Prints the paths."""

import json
import runpy
from pathlib import Path
from unittest import mock

import stagewire
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

with mock.patch.object(dist, "destroy_process_group"):
    schedules = runpy.run_path(str(Path(__file__).with_name("schedules.py")))

rank = dist.get_rank()
paths = {
    peer: list(stagewire.counters(peer).bytes_received_by_path)
    for peer in (rank - 1, rank + 1)
    if 0 <= peer < dist.get_world_size()
}

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
replicas = mesh["dp"]
wrappers = {
    "DDP": lambda layer: DistributedDataParallel(layer, process_group=replicas.get_group()),
    "FSDP2": lambda layer: fully_shard(layer, mesh=replicas),
}
for name, wrap in wrappers.items():
    schedules["check"]("1F1B", mesh["pp"], replicas, wrap)
    schedules["passed"](name)

everyone = [None] * dist.get_world_size()
dist.all_gather_object(everyone, paths)
if rank == 0:
    print("paths", json.dumps(everyone), flush=True)
dist.destroy_process_group()
