"""OLMo-core's PipelineSchedule, with each of its schedules in that schedule's own placement."""

import torch.distributed as dist
from common import (
    MICROBATCHES,
    STEPS,
    check,
    device,
    loss_of,
    make_layers,
    make_optimizer,
    whole_batch,
)
from olmo_core.distributed.parallel import (
    PipelineParallelConfig,
    PipelineSchedule,
    PipelineScheduleType,
)
from olmo_core.distributed.utils import init_distributed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage


def train(name):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("pp",))
    config = PipelineParallelConfig(degree=mesh.size(), schedule=name)
    count = mesh.size() * (1 if name.is_single_stage else 2)
    layers = make_layers(count)
    mine = config.stage_ids_this_rank(mesh.get_local_rank(), count)
    parts = [layers[index] for index in mine]
    schedule = PipelineSchedule(
        model_parts=parts,
        stages=[
            PipelineStage(layers[index], index, count, device, group=mesh.get_group())
            for index in mine
        ],
        pp_mesh=mesh,
        schedule_name=name,
        loss_fn=loss_of,
        num_microbatches=MICROBATCHES,
    )
    optimizer, losses = make_optimizer(nn.ModuleList(parts).parameters()), []
    for step in range(STEPS):
        optimizer.zero_grad()
        tokens, labels = whole_batch(step)
        _, each = schedule.step(*[tokens] * schedule.has_first_stage, target=labels)
        optimizer.step()
        losses += [] if each is None else [each.detach().mean()]
    check(f"{name.value}/{config.infer_style().value}", losses, make_layers(count))


init_distributed(backend="stagewire")
for name in PipelineScheduleType:
    train(name)
dist.destroy_process_group()
