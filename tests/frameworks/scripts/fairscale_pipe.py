"""fairscale's AsyncPipe on its SendRecvTransport, and its process-group helpers."""

import os

import torch
import torch.distributed as dist
from common import (
    MICROBATCHES,
    STEPS,
    check,
    device,
    loss_of,
    make_layers,
    make_optimizer,
    passed,
    whole_batch,
)
from fairscale.internal.parallel import (
    ProcessGroupName,
    get_process_group_cached,
    validate_process_group,
)
from fairscale.nn.model_parallel import initialize_model_parallel
from fairscale.nn.pipe import AsyncPipe
from fairscale.nn.pipe.messages import SendRecvTransport


def train(checkpoint):
    pipe = AsyncPipe(
        make_layers(2 * size),
        balance=[2] * size,
        chunks=MICROBATCHES,
        checkpoint=checkpoint,
        input_device=device,
    )
    assert isinstance(pipe.pipeline.transport, SendRecvTransport)
    optimizer, losses = make_optimizer(pipe.parameters()), []
    for step in range(STEPS):
        optimizer.zero_grad()
        tokens, labels = whole_batch(step)
        output = pipe(tokens)  # before the last stage, this serves the backward pass too
        if pipe.final_stage:
            loss = loss_of(output, labels)
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
    check(checkpoint, losses, make_layers(2 * size))


def check_cached_groups():
    groups = [get_process_group_cached(name) for name in ProcessGroupName]
    assert groups == [get_process_group_cached(name) for name in ProcessGroupName]
    assert groups[0] is not groups[1]
    # They have the same members, yet neither may take the other's message.
    for index, group in enumerate(groups):
        dist.send(torch.tensor(index, device=device), (rank + 1) % size, group)
    for index, group in reversed(list(enumerate(groups))):
        received = torch.tensor(-1, device=device)
        assert dist.recv(received, group=group) == (rank - 1) % size
        assert received == index
    ends = get_process_group_cached(ranks=[size - 1, 0])
    for group in groups + [ends] * (rank in (0, size - 1)):
        before = group._get_sequence_number_for_group()
        validate_process_group(device, group)
        assert group._get_sequence_number_for_group() == before + 1
    passed("groups")


os.environ["OMPI_COMM_WORLD_RANK"] = os.environ["RANK"]  # without it, AsyncPipe picks RPC
dist.init_process_group("stagewire")
rank, size = dist.get_rank(), dist.get_world_size()
initialize_model_parallel(1, pipeline_length=size)
for checkpoint in "never", "except_last", "always":
    train(checkpoint)
check_cached_groups()
dist.destroy_process_group()
