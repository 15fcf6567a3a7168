"""The Python API in one page. Run with: torchrun --nproc-per-node 2 stages.py"""

import asyncio

import stagewire
import torch
import torch.distributed as dist

dist.init_process_group("stagewire")
peer = 1 - dist.get_rank()

# A forward and a backward pass, with no shapes agreed beforehand.
(stage,) = stagewire.Pipeline().stages
batch = stage.recv_forward()  # None on the first stage
if stage.is_first:
    gradient = stage.send_forward_recv_backward(
        {"hidden": torch.ones(2, 3), "mask": None, "step": 3}
    )
    print("the gradient sums to", gradient.sum().item())
else:
    hidden = batch["hidden"].requires_grad_()
    (hidden * batch["step"]).sum().backward()
    stage.send_backward(hidden.grad)

# Values between any two ranks, and a queue that takes torch's handles too.
queue = stagewire.WaitQueue()
queue.add(stagewire.irecv(peer, tag=1))
queue.add(stagewire.isend(["hello", torch.arange(3)], peer, tag=1))
queue.add(dist.isend(torch.ones(4), peer))
queue.add(dist.irecv(torch.empty(4), peer))
(greeting, numbers), *_ = queue.wait_all()


async def swap(value):
    await stagewire.isend(value, peer)
    return await stagewire.irecv(peer)


theirs = asyncio.run(swap(dist.get_rank()))
if stage.is_first:
    print(greeting, numbers.tolist(), "from rank", theirs)
dist.destroy_process_group()
