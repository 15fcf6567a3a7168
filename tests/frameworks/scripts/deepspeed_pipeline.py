"""DeepSpeed's PipelineModule: two stages, replicated over whatever ranks remain."""

import itertools

import deepspeed
import torch.distributed as dist
from common import (
    MICROBATCHES,
    ROWS,
    STEPS,
    check,
    loss_of,
    make_layers,
    make_optimizer,
    microbatches,
    passed,
)
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe import p2p
from torch import nn

STAGES, LAYERS = 2, 4


def as_head(embedding, hidden):
    return nn.functional.linear(hidden, embedding.weight)


def specs(tied):
    embedding, *blocks, head = make_layers(LAYERS, tied)
    if not tied:
        return [embedding, *blocks, head]

    class Shared(nn.Embedding):
        def __init__(self):
            super().__init__(*embedding.weight.shape, _weight=embedding.weight.detach())

    tie = "embedding", Shared
    return [TiedLayerSpec(*tie), *blocks, TiedLayerSpec(*tie, forward_fn=as_head)]


def train(name, tied=False, zero=0):
    replicas = dist.get_world_size() // STAGES
    module = PipelineModule(specs(tied), STAGES, loss_fn=loss_of, partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": MICROBATCHES // replicas,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 10_000},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(
        model=module, optimizer=make_optimizer(module.parameters()), config=config
    )
    replica = engine.grid.get_data_parallel_id()
    losses = [
        engine.train_batch(itertools.islice(microbatches(step), replica, None, replicas))
        for step in range(STEPS)
    ]
    check(name, losses, make_layers(LAYERS, tied))


def exchange_objects():
    def message(rank):
        return {"from": rank, "shape": [2, 3], "text": "é" * 100_000}

    rank = dist.get_rank()
    p2p.send_obj(message(rank), rank ^ 1)
    assert p2p.recv_obj(rank ^ 1) == message(rank ^ 1)
    passed("objects")


deepspeed.init_distributed(dist_backend="stagewire")
train("plain")
train("tied", tied=True)
train("zero1", zero=1)
train("tied_zero1", tied=True, zero=1)
exchange_objects()
dist.destroy_process_group()
